"""A GPT on running text, or on one sequence per line."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from hvdtrain.errors import InputError
from hvdtrain.formats.source import Field, Source
from hvdtrain.tasks.built_in import tokenizing
from hvdtrain.tasks.built_in.token_cache import stored_tokens
from hvdtrain.train.task import Task

_SAMPLING_BATCH = 128


def transformer(tokens: int, context: int, depth: int, heads: int, width: int, dropout: float) -> keras.Model:
    """Returns the GPT's model. It has only stock Keras layers, so that an export loads anywhere."""

    def normal(scale: float = 1) -> keras.Initializer:
        return keras.initializers.RandomNormal(stddev=0.02 * scale)

    def norm(name: str) -> keras.Layer:
        return layers.LayerNormalization(epsilon=1e-5, center=False, name=name)

    inputs = keras.Input((None,), dtype="int32", name="tokens")
    embedding = layers.ReversibleEmbedding(tokens, width, embeddings_initializer=normal(), name="embedding")
    positions = keras.ops.cumsum(keras.ops.ones_like(inputs), axis=1) - 1
    x = embedding(inputs) + layers.Embedding(
        context, width, embeddings_initializer=normal(), name="position"
    )(positions)
    x = layers.Dropout(dropout)(x)
    for block in (f"block_{index}" for index in range(depth)):
        attention = layers.MultiHeadAttention(
            heads,
            width // heads,
            dropout=dropout,
            use_bias=False,
            kernel_initializer=normal(),
            name=f"{block}_attention",
        )
        h = norm(f"{block}_attention_norm")(x)
        x = x + layers.Dropout(dropout)(attention(h, h, use_causal_mask=True))
        h = norm(f"{block}_mlp_norm")(x)
        h = layers.Dense(4 * width, "gelu", False, normal(), name=f"{block}_expand")(h)
        h = layers.Dense(width, None, False, normal(1 / math.sqrt(2 * depth)), name=f"{block}_project")(h)
        x = x + layers.Dropout(dropout)(h)
    return keras.Model(inputs, embedding(norm("final_norm")(x), reverse=True), name="gpt")


class GPT(Task):
    """Trains a GPT to predict the next token of a text.

    `holdout` is the share at the end of the training text that is kept for validation.
    With `lines`, a `separator` splits each line into a prefix, which the loss ignores, and the sequence.
    """

    def __init__(
        self,
        layers: int = 4,
        heads: int = 4,
        width: int = 128,
        context: int = 64,
        dropout: float = 0.0,
        tokenizer: str = "char",
        lines: bool = False,
        separator: str | None = None,
        holdout: float = 0.0,
    ) -> None:
        if tokenizer not in tokenizing.TOKENIZERS:
            raise InputError(
                f'model_args.tokenizer: "{tokenizer}" is not one of {", ".join(tokenizing.TOKENIZERS)}.'
            )
        if width % heads or not 0 <= holdout < 1 or (separator and not lines):
            raise InputError(
                "model_args: heads must divide width, holdout lie in [0, 1), and separator go with lines."
            )
        self._size = (context, layers, heads, width, dropout)
        self._context = context
        self._tokenizer = tokenizer
        self._lines = lines
        self._separator = separator
        self._holdout = holdout
        self._held_out: Source | None = None

    @cached_property
    def _vocabulary(self) -> tokenizing.Vocabulary:
        return tokenizing.Vocabulary(self.assets["vocabulary"], self._tokenizer)

    def _parts(self, line: str) -> list[str]:
        return line.split(self._separator, 1) if self._separator else [line]

    def _encode_line(self, line: str) -> list[int]:
        *prefix, rest = map(self._vocabulary.encode, self._parts(line))
        return [*prefix[0], tokenizing.SEPARATOR, *rest] if prefix else rest

    def _padded_lines(self, path: str) -> Iterator[np.ndarray]:
        for number, line in enumerate(tokenizing.lines_of(path), 1):
            if len(tokens := self._encode_line(line.strip(" "))) >= self._context:
                raise InputError(
                    f"{path}, line {number} has {len(tokens)} tokens. Raise model_args.context to "
                    f"{len(tokens) + 1} or more, or remove the line."
                )
            if line.strip():
                yield np.array(tokens + [tokenizing.PAD] * (self._context - len(tokens)), np.int32)

    def _encode_files(self, files: list[str], unknown: set[str]) -> Iterator[np.ndarray]:
        for path in files:
            if self._lines:
                yield from self._padded_lines(path)
            else:
                for piece in tokenizing.pieces_of(path, self._tokenizer):
                    yield np.array(self._vocabulary.encode(piece), np.int32)
        unknown.update(self._vocabulary.unknown)
        self._vocabulary.unknown.clear()

    def _texts(self, path: str) -> Iterator[str]:
        if self._lines:
            return (part for line in tokenizing.lines_of(path) for part in self._parts(line))
        return tokenizing.pieces_of(path, self._tokenizer)

    def open(self, split: str, files: list[str]) -> Source | None:
        if not files:
            return self._held_out if split == "valid" else None
        if "vocabulary" not in self.assets:
            texts = (piece for path in files for piece in self._texts(path))
            self.assets["vocabulary"] = tokenizing.Vocabulary.tokens_of(texts, self._tokenizer)
        vocabulary = self._vocabulary.tokens
        stride = self._context if self._lines else 1  # The holdout starts at a whole line, or at any token.
        settings = [vocabulary, self._tokenizer, self._lines, self._separator, stride]
        tokens = stored_tokens(files, settings, partial(self._encode_files, files), len(vocabulary))
        tokenizing.warn_of_unknown(tokens.unknown, f"data.{split}")
        source = tokenizing.Lines if self._lines else tokenizing.RunningText
        if split == "train" and self._holdout:
            kept = int(len(tokens) // stride * (1 - self._holdout))
            tokens, held_out = tokens.cut_at(kept * stride)
            self._held_out = source(held_out, self._context)
        return source(tokens, self._context)

    def build(self, fields: Mapping[str, Field]) -> None:
        self.model = transformer(len(self._vocabulary.tokens), *self._size)

    def loss(self, batch: dict[str, Any], training: bool) -> tuple[Any, ...]:
        logits = self.model(batch["x"], training=training)
        logits = logits if logits.dtype == tf.float64 else tf.cast(logits, tf.float32)
        is_target = tf.cast(batch["y"] != tokenizing.PAD, logits.dtype)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["y"], logits)
        return tf.reduce_sum(losses * is_target), tf.reduce_sum(is_target)

    @cached_property
    def _next_logits(self) -> Any:
        signature = [tf.TensorSpec((None, None), tf.int32)]
        return tf.function(
            lambda tokens: tf.cast(self.model(tokens)[:, -1], tf.float64), input_signature=signature
        )

    def _draw(
        self, tokens: np.ndarray, temperature: float, top_k: int | None, rng: np.random.Generator
    ) -> np.ndarray:
        logits = self._next_logits(tokens[:, -self._context :]).numpy()
        never_drawn = [tokenizing.PAD, tokenizing.UNKNOWN, tokenizing.SEPARATOR]
        if not self._lines:
            never_drawn.append(tokenizing.END)
        logits[:, never_drawn] = -np.inf
        if top_k and top_k < logits.shape[1]:
            logits[logits < np.sort(logits, axis=1)[:, -top_k, None]] = -np.inf
        # The largest of logits plus Gumbel noise is a draw from their softmax; a temperature of 0 is greedy.
        return np.argmax(logits + temperature * rng.gumbel(size=logits.shape), axis=1)

    def generate(
        self,
        prompt: str = "",
        count: int = 1,
        length: int = 500,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int = 0,
    ) -> list[str]:
        """Returns `count` texts that start with the prompt and go on for at most `length` tokens."""
        start = self._prompt_tokens(prompt)
        if self._lines:
            length = min(length, self._context + 1 - len(start))
        draw = partial(self._draw, temperature=temperature, top_k=top_k, rng=np.random.default_rng(seed))
        texts = []
        for first in range(0, count, _SAMPLING_BATCH):
            endings = self._continue(start, min(_SAMPLING_BATCH, count - first), length, draw)
            texts += [prompt + ending for ending in endings]
        return texts

    def _prompt_tokens(self, prompt: str) -> list[int]:
        vocabulary = self._vocabulary
        tokens = [tokenizing.END, *self._encode_line(prompt)] if self._lines else vocabulary.encode(prompt)
        if vocabulary.unknown:
            raise InputError(f"The prompt has tokens that the model never saw: {sorted(vocabulary.unknown)}.")
        if tokens:
            return tokens
        return [vocabulary.tokens.index("\n") if "\n" in vocabulary.tokens else len(tokenizing.SPECIALS)]

    def _continue(
        self, start: list[int], count: int, length: int, draw: Callable[[np.ndarray], np.ndarray]
    ) -> list[str]:
        endings = [""] * count
        unfinished = np.arange(count)
        tokens = np.tile(np.array(start, np.int32), (count, 1))
        for _ in range(length):
            drawn = draw(tokens).astype(np.int32)
            goes_on = drawn != tokenizing.END
            unfinished = unfinished[goes_on]
            if not len(unfinished):
                break
            tokens = np.column_stack([tokens, drawn])[goes_on]
            for row, token in zip(unfinished, tokens[:, -1], strict=True):
                endings[row] += self._vocabulary.tokens[token]
        return endings

    def emit(self, folder: Path) -> None:
        samples = self.generate(count=20 if self._lines else 1)
        (folder / "samples.txt").write_text("\n".join(samples) + "\n", encoding="utf-8")
