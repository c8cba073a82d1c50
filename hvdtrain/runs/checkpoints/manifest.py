"""`checkpoint.json`: all that a checkpoint holds besides the values of its variables."""

from typing import Any

from pydantic import BaseModel

from hvdtrain.formats.source import Field
from hvdtrain.runs.checkpoints.run_state import RunState

BEFORE_CLOSING = "before_closing"


Sketch = tuple[float, float]  # Of an array: a random projection, and the norm.


class Facts(BaseModel):
    """What is known of some objects, under dotted keys."""

    firm: dict[str, str] = {}
    loose: dict[str, str] = {}  # These may differ between two starts of one script, as a new log's name does.
    sketches: dict[str, Sketch] = {}  # These are the same if they are close.
    unknown: list[str] = []  # What could not be seen into.

    def __add__(self, other: "Facts") -> "Facts":
        return Facts.model_construct(
            firm=self.firm | other.firm,
            loose=self.loose | other.loose,
            sketches=self.sketches | other.sketches,
            unknown=self.unknown + other.unknown,
        )


class TraceDigests(BaseModel):
    """Digests of a run's traces. They compare only with digests taken under the same conditions."""

    conditions: str
    training: str
    scoring: str | None = None


class Identity(BaseModel):
    """What a resume compares, so that it cannot quietly turn a run into another. It holds no user's text."""

    settings: dict[str, Any]
    data: dict[str, Any]
    weights: dict[str, str]  # Each one's shape and dtype.
    optimizer_state: str
    traces: TraceDigests | None = None
    step: Facts = Facts()  # The model, the loss and the task. Equal traces vouch for these.
    start: Facts = Facts()  # The values of the variables.
    rest: Facts = Facts()  # The data, the optimizer, the callbacks and all else.
    scoring: Facts = Facts()  # What only a config's validation depends on.
    remarks: dict[str, str] = {}  # What the user may well intend to change.
    sources: dict[str, str] = {}  # A digest of each of the user's files, without its comments.
    python: str = ""  # The version, on which digests of code depend.
    occasion: str = ""  # A digest of a script's own seed and of the loops that it was in.
    contents: dict[str, str] = {}  # Digests of data files, under digests of their stamps.
    earlier: dict[str, Any] | None = None  # What format 1 or 2 recorded in place of the facts.


class Definition(BaseModel):
    """What stays the same through an attempt."""

    config: dict[str, Any]
    identity: Identity
    fields: dict[str, Field]  # Of a training sample.
    data_schema: dict[str, Any]  # The classes and columns that the training data decided.
    assets: dict[str, Any]  # The task's.
    keras_model: str | None = None  # Its JSON, which format 1 kept in place of the code.
    fit: dict[str, Any] | None = None  # Of a run of `fit`: how its batches are made up.
    python: str | None = None  # The SHA-256 of the copy of the user's code, which lies in the run folder.
    beside_model: list[str] = []  # The user's code that `predict` runs and the model itself does not.
    reads_own_data: bool = False  # Whether its task does.
    ending: list[Any]  # The settings by which it may end early. Under others it may go on.


class Manifest(BaseModel):
    step: int
    seconds: float  # Of all attempts so far.
    permanent: bool
    definition: Definition
    state: RunState
    hooks: dict[str, dict[str, Any]]  # Each one's state.
    variables: dict[str, str] = {}  # Each one's dtype, in the order of TensorFlow's list.
    files: dict[str, str] = {}  # Each one's SHA-256.
    frozen: dict[str, int] | None = None  # The CRC-32 of each weight that never changed, if known.

    @property
    def best_steps(self) -> set[int]:
        """Returns the best step, and also the best before a closing validation.

        The latter is the best again if the run is lengthened.
        """
        earlier = self.hooks.get("Validation", {}).get(BEFORE_CLOSING, {}).get("best")
        return {best["step"] for best in (self.state.best, earlier) if best}

    @property
    def best_step(self) -> int | None:
        return self.state.best["step"] if self.state.best else None
