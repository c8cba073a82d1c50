"""Text as tokens: tokenizers, the vocabulary, and samples from running text or from lines."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from hvdtrain import InputError, Source

SPECIALS = ("<pad>", "<end>", "<unknown>", "<separator>")
PAD, END, UNKNOWN, SEPARATOR = range(len(SPECIALS))
# A bracketed atom, a two-letter element and a two-digit ring number are one token each.
TOKENIZERS = {
    "char": re.compile(r".", re.DOTALL),
    "smiles": re.compile(r"\[[^\]]+\]|Br|Cl|%\d\d|.", re.DOTALL),
}
_PIECE = 1 << 20


def read_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start:,}). Convert it: iconv -t utf-8"
        ) from None


class Vocabulary:
    def __init__(self, tokens: Sequence[str], tokenizer: str) -> None:
        self.tokens = list(tokens)
        self._pattern = TOKENIZERS[tokenizer]
        self._numbers = {token: number for number, token in enumerate(tokens)}
        self.unknown: set[str] = set()

    @staticmethod
    def tokens_of(texts: Iterable[str], tokenizer: str) -> list[str]:
        found: set[str] = set()
        for text in texts:
            found.update(text if tokenizer == "char" else TOKENIZERS[tokenizer].findall(text))
        return [*SPECIALS, *sorted(found)]

    def encode(self, text: str) -> list[int]:
        tokens = self._pattern.findall(text)
        self.unknown.update(set(tokens) - self._numbers.keys())
        return [self._numbers.get(token, UNKNOWN) for token in tokens]

    def warn_of_unknown(self, where: str) -> None:
        if self.unknown:
            warnings.warn(
                f"{where} has tokens outside the vocabulary, read as <unknown>: {sorted(self.unknown)[:10]}",
                stacklevel=2,
            )
        self.unknown.clear()


def encode_running(texts: Iterable[str], vocabulary: Vocabulary) -> np.ndarray:
    dtype = np.min_scalar_type(len(vocabulary.tokens))
    pieces = (piece for text in texts for piece in _whole_lines(text))
    return np.concatenate(
        [np.empty(0, dtype), *(np.array(vocabulary.encode(piece), dtype) for piece in pieces)]
    )


def _whole_lines(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        stop = text.find("\n", start + _PIECE) + 1 or len(text)
        yield text[start:stop]
        start = stop


class Windows(Source):
    """Running text, cut so that every token but the first is a target exactly once."""

    def __init__(self, tokens: np.ndarray, context: int) -> None:
        self._tokens = tokens
        self._context = context

    def __len__(self) -> int:
        return max(0, math.ceil((len(self._tokens) - 1) / self._context))

    def read(self, start: int, stop: int) -> dict[str, np.ndarray]:
        tokens = np.full((stop - start) * self._context + 1, PAD, np.int32)
        found = self._tokens[start * self._context :][: len(tokens)]
        tokens[: len(found)] = found
        return {"x": tokens[:-1].reshape(stop - start, -1), "y": tokens[1:].reshape(stop - start, -1)}


class Lines(Source):
    """One sequence a sample, between <end> tokens. Padding and any prefix are no targets."""

    def __init__(self, sequences: Sequence[np.ndarray], context: int) -> None:
        self._sequences = sequences
        self._context = context

    def __len__(self) -> int:
        return len(self._sequences)

    def read(self, start: int, stop: int) -> dict[str, np.ndarray]:
        x, y = np.full((2, stop - start, self._context), PAD, np.int32)
        for row, sequence in enumerate(self._sequences[start:stop]):
            x[row, : len(sequence) + 1] = (END, *sequence)
            y[row, : len(sequence) + 1] = (*sequence, END)
            prefix_length = np.flatnonzero(sequence == SEPARATOR).max(initial=-1) + 1
            y[row, :prefix_length] = PAD
        return {"x": x, "y": y}
