"""The calls of a PyDataset's `on_epoch_begin` and `on_epoch_end`, which a resume makes again.

They draw from the script's global generators, as in Keras. Each call finds those as the call before has left
them, unless other code has drawn in between. Only then is their state saved.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from hvdtrain.fitting.inputs.indexed_reader import IndexedReader
from hvdtrain.fitting.saved_generators import global_generators
from hvdtrain.train.hook import Hook
from hvdtrain.train.run import Run
from hvdtrain.upstream.global_generators import GLOBAL_GENERATORS


def _states() -> dict[str, Any]:
    return {name: generator.read() for name, generator in global_generators().items()}


def _put_back(states: Mapping[str, Any]) -> None:
    for name, generator in global_generators().items():
        if name in states:
            generator.put_back(states[name])


class DatasetHooks(Hook):
    """Records the calls of the data sets' epoch hooks, and makes them again at a resume.

    Each key of `readers` is one letter. The state's `calls` has that letter for each call so far.
    """

    def __init__(self, readers: Mapping[str, IndexedReader]) -> None:
        self._readers = readers
        self._left: dict[str, Any] = {}  # It holds the generators' states as the calls have left them.

    def _moving(self, call: Callable[[], None]) -> dict[str, Any]:
        """Makes the call, and returns the earlier states of the generators that it has moved.

        A state is left out if an earlier call left the generator so, since a resume finds it by itself.
        """
        before = _states()
        call()
        moved = {name: state for name, state in _states().items() if state != before.get(name)}
        unforeseen = {
            name: before[name] for name in moved.keys() & before if before[name] != self._left.get(name)
        }
        self._left |= moved
        return unforeseen

    def _noted(self, letter: str, call: Callable[[], None]) -> None:
        with GLOBAL_GENERATORS:
            if unforeseen := self._moving(call):
                self.state["states"][str(len(self.state["calls"]))] = unforeseen
        self.state["calls"] += letter

    def call_again(self) -> None:
        """Brings the data sets to where the checkpoint has them.

        A run of format 2 has recorded no calls. Each of its calls is seeded instead.
        """
        if "calls" not in self.state:
            for reader in self._readers.values():
                reader.seeds_hooks = True
            return
        made = dict.fromkeys(self._readers, 0)
        with GLOBAL_GENERATORS:
            now = _states()
            for place, letter in enumerate(self.state["calls"]):
                if letter in made:
                    made[letter] += 1
                    _put_back(self._left | self.state["states"].get(str(place), {}))
                    self._moving(partial(self._readers[letter].call_hooks, made[letter]))
            _put_back(now)

    def start(self, run: Run) -> None:
        if run.progress.step == 0:
            self.state.update(calls="", states={})
        for reader in self._readers.values():
            reader.around_hook = None
        self.call_again()
        if "calls" in self.state:
            for letter, reader in self._readers.items():
                reader.around_hook = partial(self._noted, letter)
