"""Saves a long list of numbers in blocks, so that one which grows at each step is not encoded again."""

import json
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.cluster.array_messages import json_bytes

BLOCK_LENGTH = 256


class Block(NamedTuple):
    items: list[Any]
    name: str
    content: np.ndarray  # The JSON of the encoded items.


def _never_changes(item: Any) -> bool:
    if type(item) is tuple:
        return all(map(_never_changes, item))
    return item is None or type(item) in (bool, int, float) or isinstance(item, np.number | np.bool_)


def items_of(content: np.ndarray) -> list[Any]:
    """Returns the encoded items of a block."""
    return json.loads(content.tobytes())


class LongLists:
    """Cuts long lists into encoded blocks, and reuses the blocks of the last save that have not changed.

    `name_of` names an array by its content.
    """

    def __init__(self, name_of: Callable[[np.ndarray], str]) -> None:
        self._name_of = name_of
        self._earlier: dict[tuple[int, int], Block] = {}
        self._blocks: dict[tuple[int, int], Block] = {}  # By the list's id, and the block's start.

    def begin(self) -> None:
        self._earlier, self._blocks = self._blocks, {}

    def blocks(self, values: list[Any], encode: Callable[[Any], Any]) -> Iterator[Block]:
        """Yields the full blocks at the list's start, up to the first that holds more than numbers."""
        for start in range(0, len(values) - BLOCK_LENGTH + 1, BLOCK_LENGTH):
            key, items = (id(values), start), values[start : start + BLOCK_LENGTH]
            block = self._earlier.get(key)
            # They are compared by identity, since 1 equals 1.0, and NaN does not equal itself.
            if block is None or not all(map(operator.is_, block.items, items)):
                if not all(map(_never_changes, items)):
                    return
                content = json_bytes(list(map(encode, items)))
                block = Block(items, self._name_of(content), content)
            self._blocks[key] = block
            yield block
