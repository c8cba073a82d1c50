"""The private part of tensorflow-text that we rely on. Nothing here imports it.

tests/tasks/test_language_exports.py holds its contract.
"""

import gc
import sys

import tensorflow as tf


def renew_sentencepiece_tokenizers() -> None:
    """Loads the model of each SentencePiece tokenizer again. Call it after setting TensorFlow's seed.

    Setting the seed drops TensorFlow's cached kernels, and such a tokenizer's model belongs to one of them.
    """
    if (module := sys.modules.get("tensorflow_text.python.ops.sentencepiece_tokenizer")) is None:
        return
    kind = module._SentencepieceModelResource
    for held in gc.get_referrers(kind):  # Each object refers to its class.
        if type(held) is kind and not tf.is_symbolic_tensor(held.resource_handle):
            held._resource_handle = held._create_resource()
