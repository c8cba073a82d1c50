"""`checkpoint.json`: all that a checkpoint holds besides the values of its variables."""

from typing import Any

from pydantic import BaseModel

from hvdtrain.data.source import Field
from hvdtrain.engine.state import RunState


class Identity(BaseModel):
    """What a resume compares, so that it cannot quietly turn a run into another."""

    settings: dict[str, Any]
    data: dict[str, Any]
    layers: dict[str, Any]
    weights: dict[str, str]  # Each one's shape and dtype.
    optimizer_state: str


class Definition(BaseModel):
    """What stays the same through an attempt."""

    config: dict[str, Any]
    identity: Identity
    fields: dict[str, Field]  # Of a training sample.
    data_schema: dict[str, Any]  # The classes and columns that the training data decided.
    assets: dict[str, Any]  # The task's.
    keras_model: str | None  # Its JSON, if it has any.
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
    def best_step(self) -> int | None:
        return self.state.best["step"] if self.state.best else None
