"""`checkpoint.json`: all that a checkpoint holds besides the values of its variables."""

from typing import Any

from pydantic import BaseModel

from hvdtrain.formats.source import Field
from hvdtrain.runs.checkpoints.run_state import RunState

BEFORE_CLOSING = "before_closing"


class Identity(BaseModel):
    """What a resume compares, so that it cannot quietly turn a run into another.

    In `model`, `objects`, `scoring` and `remarks`, a key that one side lacks is unknown and cannot differ.
    """

    settings: dict[str, Any]
    data: dict[str, Any]
    weights: dict[str, str]  # Each one's shape and dtype.
    optimizer_state: str
    model: dict[str, dict[str, str]] = {}  # Each layer's settings, code and wiring, by its name.
    objects: dict[str, str] = {}  # The settings and code of the loss, the optimizer, the transform and so on.
    scoring: dict[str, str] = {}  # What only the validation's scores depend on.
    remarks: dict[str, str] = {}  # What is worth a warning, but no refusal.
    layers: dict[str, Any] = {}  # What format 1 recorded in place of `model`.


class Definition(BaseModel):
    """What stays the same through an attempt."""

    config: dict[str, Any]
    identity: Identity
    fields: dict[str, Field]  # Of a training sample.
    data_schema: dict[str, Any]  # The classes and columns that the training data decided.
    assets: dict[str, Any]  # The task's.
    keras_model: str | None = None  # Its JSON, which format 1 kept in place of the code.
    fit: dict[str, Any] | None = None  # Of a run of `fit`: how its batches are made up, and who called.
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

    @property
    def best_steps(self) -> set[int]:
        """Also the best before a closing validation, which is the best again if the run is lengthened."""
        earlier = self.hooks.get("Validation", {}).get(BEFORE_CLOSING, {}).get("best")
        return {best["step"] for best in (self.state.best, earlier) if best}

    @property
    def best_step(self) -> int | None:
        return self.state.best["step"] if self.state.best else None
