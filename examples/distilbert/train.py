"""Fine-tunes DistilBERT with LoRA on sentences from film reviews. It is plain Keras.

pip install keras-hub==0.25.1 "tensorflow-text==2.21.*" huggingface_hub safetensors sentencepiece
pip download --no-deps --no-binary vaderSentiment vaderSentiment==3.3.2
horovodrun -np 2 python -m hvdtrain examples/distilbert/train.py vaderSentiment-3.3.2.tar.gz
hvdtrain export examples/distilbert/runs/train -o served

The sentences were rated for Hutto and Gilbert, "VADER", ICWSM 2014, and come with their package.
"""

import argparse
import tarfile
from typing import Any

import keras
import keras_hub
import numpy as np
import tensorflow as tf

PRESET = "hf://distilbert/distilbert-base-uncased"
_RATINGS = "vaderSentiment-3.3.2/additional_resources/hutto_ICWSM_2014.tar.gz"
_TABLE = "hutto_ICWSM_2014/movieReviewSnippets_GroundTruth.txt"
_HELD_OUT = 512


def read_reviews(package: str) -> tuple[list[str], list[int]]:
    """The sentences that are not neutral, shuffled, and whether each is positive."""
    with tarfile.open(package) as outer, tarfile.open(fileobj=outer.extractfile(_RATINGS)) as inner:
        table = inner.extractfile(_TABLE)
        assert table is not None
        rows = [line.decode().split("\t", 2) for line in table.read().splitlines()]
    rated = [(text, float(rating)) for _, rating, text in rows if abs(float(rating)) >= 0.5]
    order = np.random.default_rng(0).permutation(len(rated))
    return [rated[place][0] for place in order], [int(rated[place][1] > 0) for place in order]


class Unpadded(keras_hub.models.DistilBertTextClassifierPreprocessor):
    """Pads each batch to its longest sentence, and not to `sequence_length`."""

    def call(self, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
        features = super().call(x)
        lengths = tf.reduce_sum(tf.cast(features["padding_mask"], tf.int32), axis=1)
        features = {name: values[:, : tf.reduce_max(lengths)] for name, values in features.items()}
        return keras.utils.pack_x_y_sample_weight(features, y, sample_weight)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune DistilBERT with LoRA.")
    parser.add_argument("package", help="vaderSentiment-3.3.2.tar.gz")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=30, help="per epoch")
    options = parser.parse_args()

    tokenizer = keras_hub.models.DistilBertTokenizer.from_preset(PRESET)
    model = keras_hub.models.DistilBertTextClassifier.from_preset(
        PRESET, num_classes=2, preprocessor=Unpadded(tokenizer, sequence_length=128)
    )
    model.backbone.enable_lora(rank=4)
    model.compile(
        keras.optimizers.Adam(1e-3),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )

    reviews = tf.data.Dataset.from_tensor_slices(read_reviews(options.package))
    model.fit(
        reviews.skip(_HELD_OUT).shuffle(10_000).batch(16),
        validation_data=reviews.take(_HELD_OUT).batch(32),
        epochs=options.epochs,
        steps_per_epoch=options.steps,
        callbacks=[keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.3)],
    )


if __name__ == "__main__":
    main()
