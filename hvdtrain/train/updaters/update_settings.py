"""What every way to update is given, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import tensorflow as tf

from hvdtrain.train.updaters.layout import Totals

GradientEdit = Callable[[list[tf.Tensor], list[Any]], list[tf.Tensor]]


@dataclass(frozen=True)
class UpdateSettings:
    clip_norm: float | None = None
    edits: Sequence[GradientEdit] = ()
    exact: bool = False
    compression: str | None = None
    shared_update: Literal["auto"] | bool = "auto"
    overlap: Literal["auto"] | bool = "auto"
    is_one_pass: bool = (
        False  # Whether no rank ever has a second micro-batch, or waits for others in its own.
    )
    steers_rates: bool = True  # If not, the optimizers keep the rates that they have.
    # For `fit`: Adam rounds as Keras's does, and each lookup of an embedding's row is squared by itself.
    as_keras: bool = False


class Update(NamedTuple):
    totals: Totals
    rate: float  # The first optimizer's.
    gradient_norm: float
    applied: bool


class Applier(Protocol):
    """From the sum over all ranks to new weights."""

    rate_count: int

    def apply(self, summed: Any, rates: Sequence[float], loss_scale: float, rows: Sequence[Any]) -> Update:
        """`summed` is the layout's vector, or a list as from its `pack_apart`.

        `rows` are the numbers and then the values, for each weight that goes by rows.
        """
