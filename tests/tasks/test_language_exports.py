"""A keras-hub language model goes to `transformers`, and its adapter goes alone.

keras-hub's reader of that library's folders stands in for it, so that no test needs PyTorch.
"""

import json
import random
import re
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from hvdtrain.errors import InputError
from hvdtrain.tasks.trained.language.peft_adapter import files_for_peft
from hvdtrain.tasks.trained.language.texts import preprocessed_texts
from hvdtrain.tasks.trained.language.whole_model import files_for_transformers
from tests.helpers.command_line import command
from tests.helpers.toy import fit

keras_hub = pytest.importorskip("keras_hub")
from safetensors.numpy import load_file  # noqa: E402
from tokenizers import Tokenizer  # noqa: E402

from tests.helpers import language_models as tiny  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow")]

QUIET = {"verbosity": "quiet", "tensorboard": False}
LATER_GEMMA = {"head_dim": 6, "use_post_ffw_norm": True, "use_post_attention_norm": True}


def written(files, folder):
    folder.mkdir()
    for name, write in files.items():
        write(folder / name)
    return folder


def assert_same_logits(model, expected):
    np.testing.assert_allclose(model(tiny.TOKENS), expected(tiny.TOKENS), atol=2e-5)


def read_back(folder):
    return keras_hub.models.CausalLM.from_preset(str(folder), preprocessor=None)


def ids_of(text, folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return (tokenizer if hasattr(tokenizer, "encode") else tokenizer.compile()).encode(text).ids


def loaded_as_its_readme_says(model, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    exec(code, {"model": model, "numpy": np})
    return model


def fitted(model, run, x=None, y=None):
    hvdtrain.fit(model, tf.constant(tiny.TEXTS) if x is None else x, y, 4, verbose=0, run_dir=run, **QUIET)
    return model


@pytest.fixture(scope="module")
def tuned(tensorflow, tmp_path_factory):
    """Returns the folder and the model of a GPT-2 that a fit has tuned with LoRA."""
    random.seed(0)  # Keras takes the seeds of the adapter and of dropout from it.
    run, model = tmp_path_factory.mktemp("tuned") / "run", tiny.gpt_2()
    model.backbone.enable_lora(2)
    return run, fitted(tiny.compiled(model), run, tf.constant(tiny.TEXTS * 3))


def test_a_tuned_gpt_2_is_written_with_its_adapter_merged_and_its_tokenizer(tuned, own_signals):
    run, model = tuned
    command("export", run, "--format", "transformers")
    folder = run / "export/transformers"
    assert np.abs(model(tiny.TOKENS) - tiny.gpt_2()(tiny.TOKENS)).max() > 0.1
    assert_same_logits(read_back(folder), model)
    config = json.loads((folder / "config.json").read_text())
    assert (config["architectures"], config["bos_token_id"]) == (["GPT2LMHeadModel"], 0)
    pieces = ["<|endoftext|>", "the", "ĊĊ", "a", "ĠĠ", "Ġis", "Ġ", "1234"]
    assert ids_of("the\n\na   is 1234", folder) == list(map(model.preprocessor.tokenizer.token_to_id, pieces))


def test_its_saved_model_takes_texts(tuned, tmp_path):
    run, model = tuned
    served = tf.saved_model.load(hvdtrain.export(run, tmp_path / "served")[0])
    expected = model(tf.function(lambda: preprocessed_texts(model, tf.constant(tiny.TEXTS)))())
    np.testing.assert_allclose(served.serve(tiny.TEXTS), expected, atol=2e-5)


def test_its_adapter_keeps_the_biases_that_lora_has_trained(tuned, tmp_path, monkeypatch):
    run, model = tuned
    (folder,) = hvdtrain.export(run, tmp_path / "adapter", format="adapter")
    assert not (folder / "adapter.lora.h5").exists()
    assert [path.split("/", 2)[2] for path in np.load(folder / "rest.npz")] == ["query/bias", "value/bias"]
    assert json.loads((folder / "adapter_config.json").read_text())["bias"] == "lora_only"
    assert_same_logits(loaded_as_its_readme_says(tiny.gpt_2(), folder, monkeypatch), model)


def test_an_export_replaces_only_an_earlier_one(tuned, tmp_path):
    run, _ = tuned
    hvdtrain.export(run, tmp_path, format="adapter")
    (tmp_path / "notes.txt").write_text("mine")
    hvdtrain.export(run, tmp_path, format="transformers", bare=True)
    assert {file.name for file in tmp_path.iterdir()} == {"config.json", "model.safetensors", "notes.txt"}
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match=r"holds config\.json, which is not known as hvdtrain's own"):
        hvdtrain.export(run, tmp_path, format="transformers")
    assert (tmp_path / "config.json").read_text() == "{}"


def gemma_with_lora():
    model = tiny.language_model("Gemma", head_dim=6)
    model.backbone.enable_lora(2)
    return model


def test_a_configs_run_of_gemma_goes_to_both(tmp_path):
    data = {f"x.{name}": values for name, values in tiny.TOKENS.items()} | {"y": tiny.TOKENS["token_ids"] + 1}
    loss = {"name": "SparseCategoricalCrossentropy", "from_logits": True}
    _, model = fit(
        tmp_path, gemma_with_lora, {"train": data}, loss=loss, batch_size=2, schedule={"value": 0.1}
    )
    (whole,), (adapter,) = (hvdtrain.export(tmp_path, format=own) for own in ("transformers", "adapter"))
    assert_same_logits(read_back(whole), model)
    base = tiny.language_model("Gemma", head_dim=6)
    assert np.abs(base(tiny.TOKENS) - model(tiny.TOKENS)).max() > 0.1
    base.backbone.load_lora_weights(adapter / "adapter.lora.h5")
    assert_same_logits(base, model)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_tokenizer_gives_the_same_ids(tmp_path, kind):
    tokenizer = keras_hub.models.MistralTokenizer(
        tiny.sentence_pieces(model_type=kind, user_defined_symbols=["\n\n"])
    )
    folder = written(
        files_for_transformers(tiny.language_model("Mistral", tokenizer), False), tmp_path / "out"
    )
    for text in (*tiny.TEXTS, "there é"):
        assert ids_of(text, folder) == [1, *np.asarray(tokenizer(text)).tolist()]


def test_a_sentencepiece_tokenizer_outlasts_the_seeding_of_a_run(tmp_path):
    tokenizer = keras_hub.models.MistralTokenizer(tiny.sentence_pieces())
    ids = np.asarray(tokenizer(tiny.TEXTS[0]))
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    fit(tmp_path, model, {"x": np.ones((4, 2), "float32"), "y": np.ones((4, 1), "float32")})
    np.testing.assert_array_equal(tokenizer(tiny.TEXTS[0]), ids)


def test_a_llama_with_tied_embeddings_and_tokens_of_its_own_opens_again(tmp_path):
    ends = {"bos_token": "<s>", "eos_token": "</s>", "misc_special_tokens": {"<turn>"}}
    tokenizer = keras_hub.models.Llama3Tokenizer(**tiny.byte_pairs("<s>", "</s>", "<turn>"), **ends)
    model = fitted(tiny.language_model("Llama3", tokenizer, tie_word_embeddings=True), tmp_path)
    (folder,) = hvdtrain.export(tmp_path, format="transformers")
    assert_same_logits(read_back(folder), model)
    assert ids_of("<turn></s>", folder) == [0, 2, 1]
    with pytest.raises(InputError, match="it has no LoRA adapter"):
        hvdtrain.export(tmp_path, format="adapter")
    with pytest.raises(InputError, match="keras-hub could not load this Llama3Tokenizer"):
        hvdtrain.export(tmp_path, tmp_path / "model.keras")


def test_an_adapter_keeps_its_scale_its_targets_and_what_an_earlier_fit_has_trained(tmp_path, monkeypatch):
    def classifier():
        return keras_hub.models.BertTextClassifier(backbone=base(), num_classes=2, preprocessor=None)

    def base():
        backbone = keras_hub.models.BertBackbone(30, 1, 2, 8, 16, max_sequence_length=12)
        backbone.set_weights(
            [np.sin(np.arange(own.size)).reshape(own.shape) for own in backbone.get_weights()]
        )
        return backbone

    x, y = tiny.TOKENS | {"segment_ids": np.zeros((2, 12), "int32")}, np.array([0, 1])
    model, run = classifier(), tmp_path / "run"
    for layer in model.backbone.layers:
        layer.trainable = layer.name == "pooled_dense"
    fitted(tiny.compiled(model), run, x, y)
    model.backbone.pooled_dense.trainable = False
    dense = model.backbone.transformer_layers[0]._feedforward_output_dense
    dense.enable_lora(2, lora_alpha=8)
    model.backbone.transformer_layers[0].trainable = True
    fitted(tiny.compiled(model), tmp_path / "second", x, y)
    shutil.move(tmp_path / "second", run / "fit-2")
    (folder,) = hvdtrain.export(run, format="adapter")
    again = loaded_as_its_readme_says(classifier(), folder, monkeypatch)
    np.testing.assert_allclose(again(x), model(x), atol=1e-5)
    with pytest.raises(InputError, match="a BertTextClassifier cannot be written for transformers"):
        hvdtrain.export(run, format="transformers")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Qwen3", {"head_dim": 6, "rope_max_wavelength": 300, "layer_norm_epsilon": 1e-5}),
        ("Qwen", {"tie_word_embeddings": False, "layer_norm_epsilon": 0.01}),
        ("Gemma", LATER_GEMMA | {"use_sliding_window_attention": True, "sliding_window_size": 5}),
    ],
)
def test_other_families_give_the_same_logits(tmp_path, family, settings):
    model = tiny.with_moved_adapter(tiny.language_model(family, **settings), "query", "attention_output")
    assert_same_logits(read_back(written(files_for_transformers(model, False), tmp_path / "out")), model)


@pytest.mark.parametrize(("family", "settings"), [("GPT2", {}), ("Gemma", {"head_dim": 6})])
def test_the_factors_for_peft_are_what_merging_adds(tmp_path, family, settings):
    model = tiny.language_model(family, **settings)
    before = load_file(written(files_for_transformers(model, False), tmp_path / "a") / "model.safetensors")
    tiny.with_moved_adapter(model, "query", "value", "attention_output")
    after = load_file(written(files_for_transformers(model, False), tmp_path / "b") / "model.safetensors")
    folder = written(files_for_peft(model, set()), tmp_path / "peft")
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors = load_file(folder / "adapter_model.safetensors")
    changed = [name for name in after if name.endswith("weight") and (after[name] != before[name]).any()]
    assert [f"{module}.weight" for module in config["target_modules"]] == sorted(changed)
    for module in config["target_modules"]:
        first, second = (tensors[f"base_model.model.{module}.lora_{own}.weight"] for own in "AB")
        added = second @ first * config["lora_alpha"] / config["r"]
        difference = after[f"{module}.weight"] - before[f"{module}.weight"]
        np.testing.assert_allclose(added.T if config["fan_in_fan_out"] else added, difference, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "settings", "refusal"),
    [
        ("Gemma", {"head_dim": 4, "final_logit_soft_cap": 3.0}, "GemmaBackbone's final_logit_soft_cap"),
        ("Gemma", {"head_dim": 4, "layer_norm_epsilon": 0.01}, "only some of its norms"),
        ("Llama", {"rope_position_scaling_factor": 2.0}, "LlamaBackbone's rope_position_scaling_factor"),
    ],
)
def test_a_setting_without_a_counterpart_is_refused(family, settings, refusal):
    with pytest.raises(InputError, match=refusal):
        files_for_transformers(tiny.language_model(family, **settings), False)


def test_a_preprocessor_that_does_more_than_its_tokenizer_is_refused():
    class InLowerCase(keras_hub.models.GPT2CausalLMPreprocessor):
        def call(self, x, y=None, sample_weight=None):
            return super().call(tf.strings.lower(x))

    model = tiny.gpt_2()
    model.preprocessor = InLowerCase(model.preprocessor.tokenizer, sequence_length=8)
    with pytest.raises(InputError, match=r"its InLowerCase gives \[0, 258, .* pass --bare"):
        files_for_transformers(model, False)
