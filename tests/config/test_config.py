"""Configs, overrides, units and schedules."""

import math
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import hvdtrain
from hvdtrain.config.loading import load_config
from hvdtrain.config.overrides import parse_overrides
from hvdtrain.config.schedule import Schedule, ScheduleConfig
from hvdtrain.config.section import Section
from hvdtrain.config.settings import Config
from hvdtrain.config.units import parse_duration, parse_size
from hvdtrain.config.yaml_file import parse_yaml, to_yaml
from hvdtrain.errors import InputError
from hvdtrain.launch.site import SiteSettings
from hvdtrain.launch.sweeps.sweep_settings import SweepConfig
from tests.helpers.jobs import ROOT


def test_exponents_are_numbers_everywhere(project):
    config = load_config(
        project, parse_overrides(["model_args.dropout=1e-1", "stop.after=1:30:00", "seed=010"])
    )
    assert config.schedule.values == [2e-2, 5e-3, 1e-3] and config.model_args == {"dropout": 0.1}
    assert (config.stop.after, config.seed) == (5400, 10)


def test_paths_follow_the_file_and_overrides_the_shell(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "train")
    config = load_config("../config.yaml", parse_overrides(["data.valid=*.h5", "epochs=2"]))
    assert (config.data.train, config.data.valid) == (f"{tmp_path}/train/*.h5",) * 2
    assert (config.model, config.epochs, config.steps) == (f"{tmp_path}/model.py:build", 2, None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("bacth_size=3", 'bacth_size: unknown key. Did you mean "batch_size"?'),
        ("checkpoint.kep=3", 'checkpoint.kep: unknown key. Did you mean "keep"?'),
        ("batch_size=0", "batch_size: should be greater than or equal to 1"),
        ("batch_size=true", "expected a number"),
        ("steps=null", "either `epochs` or `steps`"),
        ("schedule.boundaries=[9, 3]", "boundaries must rise"),
        ("schedule.values=[1]", "one more value than boundaries"),
        ("checkpoint.every=soon", "is not a duration"),
        ("optimizer.learning_rate=1", "both give the rate"),
        ("exact=true", "needs a micro_batch_size"),
        ("stop.signals=KILL", "not a signal that can be caught"),
        ("data.valid=0.1", "use valid_fraction"),
        ("notify.mail={to: a, host: b, password: hunter2}", "Put the password in"),
        ("epochs", "is not an override"),
    ],
)
def test_a_bad_setting_is_explained(project, override, message):
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        load_config(project, parse_overrides([override]))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\na: 2", 'line 2: "a" is given twice'),
        ("<<: {b: 1}\na: 1\na: 2", 'line 3: "a" is given twice'),
        ("a:\n\tb: 1", "not tabs"),
    ],
)
def test_bad_yaml_names_its_line(text, message):
    with pytest.raises(InputError, match=message):
        parse_yaml(text, "config")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_from_a_windows_editor_is_the_same(project, encoding):
    expected = load_config(project)
    project.write_bytes(("# café\n" + project.read_text()).replace("\n", "\r\n").encode(encoding))
    assert load_config(project) == expected


def test_a_data_file_given_as_the_config_is_refused(project):
    with pytest.raises(InputError, match="is not utf-8 text"):
        load_config(project.parent / "train/part0.h5")


def test_the_resolved_config_reads_back_the_same(project):
    config = load_config(project, {"checkpoint.every": "15m", "stop.after": "1h", "data.window": "1MB"})
    project.write_text(to_yaml(config.plain()))
    assert load_config(project) == config


@given(st.one_of(st.text("0123456789eE.+-:_ ab", max_size=6), st.floats(allow_nan=False), st.integers()))
def test_values_survive_yaml(value):
    text = to_yaml({"key": value})
    assert parse_yaml(text, "") == yaml.safe_load(text) == {"key": value}


def test_what_words_without_quotes_mean():
    words = "[yes, Off, y, 010, 1_000, 2024_01, 0x10, 1e-3, .5, 1:30:00, 2024-01-02, ~, =, m.py:f]"
    meanings = [True, False, "y", 10, 1000, "2024_01", "0x10", 1e-3, 0.5, "1:30:00", "2024-01-02", None]
    for lead in ("", "%YAML 1.1\n---\n"):
        assert repr(parse_yaml(lead + words, "")) == repr([*meanings, "=", "m.py:f"])
    assert parse_yaml("{a:, b:[1], c:{d: 2}, e:}", "") == {"a": None, "b": [1], "c": {"d": 2}, "e": None}
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}", "")["b"] == {"x": 3, "y": 2}


def test_overrides_of_keys_that_take_text_stay_as_typed(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in ("1.10", "007", "runs/a #2", "1e3", "no", "a: b", "[x]", "{x}", "@x", "&x", "!x", "#1", "~x"):
        overrides = [f"{key}={text}" for key in ("run_dir", "data.weight", "best.metric")]
        config = load_config(project, parse_overrides(overrides))
        assert (config.run_dir, config.data.weight, config.best.metric) == (f"{tmp_path}/{text}", text, text)
    overrides = {
        "data.train=[ab]*.h5": "[ab]*.h5",
        "data.valid=2020": "2020",
        "data.test=null": None,
        "data.x=[01, on]": ["01", "on"],
        "data.y={01: 1.10}": {"01": "1.10"},
        "data.csv.delimiter=|": "|",
        "data.stage=false": False,
        "run_dir='a b'": "a b",
        "init_from=007": "007",
        "init_from.freeze=1.10": "1.10",
        "model_args.title=a #2": "a #2",
        "model_args.width=010": 10,
    }
    assert list(parse_overrides(overrides).values()) == list(overrides.values())


def test_values_of_keys_that_take_text_stay_as_typed(project, tmp_path):
    project.write_text(
        "run_dir: &n 1.10\nmodel: gpt\nbatch_size: 1\nsteps: 1\nmodel_args: {rate: *n, weights: {0: 2}}\n"
        "data: {<<: {y: 01}, train: 2020, classes: [no, null, 1e3], features: {007: {dtype: uint8}}}\n"
    )
    config = load_config(project)
    assert (config.run_dir, config.data.train) == (f"{tmp_path}/1.10", f"{tmp_path}/2020")
    assert (config.data.y, config.data.classes) == ("01", ["no", "null", "1e3"])
    assert list(config.data.features) == ["007"] and config.model_args == {"rate": 1.1, "weights": {0: 2}}


@given(st.integers(0, 99), st.integers(0, 59), st.integers(0, 59))
def test_durations_agree_in_every_spelling(hours, minutes, seconds):
    total = hours * 3600 + minutes * 60 + seconds
    spellings = (
        f"{hours}h{minutes}m{seconds}s",
        f"{hours}:{minutes:02}:{seconds:02}",
        total,
        f"{hours // 24}-{hours % 24}:{minutes:02}:{seconds:02}",
    )
    assert {parse_duration(text) for text in spellings} == {total}


def test_sizes():
    assert [parse_size(text) for text in (4096, "64MB", "1.5 GiB", "2k")] == [4096, 64 << 20, 3 << 29, 2048]


def rates(length=100, batch=32, **settings):
    schedule = Schedule(ScheduleConfig(**settings), 0.5, batch, length)
    return [schedule.rate(step, 1) for step in range(length + 20)]


def test_a_boundary_counts_the_updates_before_it():
    assert rates(name="piecewise", boundaries=[2, 3], values=[3, 2, 1])[:5] == [3, 3, 2, 1, 1]


def test_the_rate_scales_with_the_batch():
    assert rates(scale="linear", base_batch_size=8)[0] == 2 and rates(scale="sqrt", base_batch_size=8)[0] == 1


@given(st.integers(1, 50), st.integers(51, 300), st.floats(0, 0.4))
def test_cosine_rises_then_falls_to_its_floor_and_stays(warmup, length, floor):
    found = rates(length, name="cosine", warmup=warmup, floor=floor)
    assert found[:warmup] == pytest.approx([0.5 * (step + 1) / warmup for step in range(warmup)])
    angles = [math.pi * step / (length - warmup) for step in range(length - warmup)]
    assert found[warmup:length] == pytest.approx(
        [floor + (0.5 - floor) * math.cos(angle / 2) ** 2 for angle in angles]
    )
    assert set(found[length:]) == {floor}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*/*.yaml")), ids=lambda path: path.stem)
def test_example_configs_are_valid(path):
    config = hvdtrain.Sweep.from_file(path).config if "\nbase: " in path.read_text() else load_config(path)
    assert Path(config.run_dir).parent == ROOT / "runs"


def test_the_reference_names_every_key():
    def sections(kind):
        return [kind, *(found for child in kind.__subclasses__() for found in sections(child))]

    reference = (ROOT / "docs/config.md").read_text() + (ROOT / "docs/tuning.md").read_text()
    own = [kind for kind in sections(Section) if kind is not SiteSettings]
    assert Config in own and SweepConfig in own
    on_clusters = (ROOT / "docs/clusters.md").read_text()
    assert [key for key in SiteSettings.model_fields if not re.search(rf"\b{key}\b", on_clusters)] == []
    assert [
        key for kind in own for key in kind.model_fields if not re.search(rf"[`.]{key}[`.]", reference)
    ] == []
