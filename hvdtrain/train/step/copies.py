"""How each rank comes by its copy of what a step needs of the model and the optimizers."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.upstream.keras_internals import stored
from hvdtrain.upstream.tensorflow_internals import Compiled

T = TypeVar("T")


class Copies:
    """Here every rank has run the user's code, and so takes its own. All ranks call the methods alike.

    `own` finds the thing in the user's objects. Only ranks that have those call it.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def value(self, own: Callable[[], T]) -> T:
        """Returns a value in JSON's types."""
        return own()

    def variables(self, own: Callable[[], Iterable[Any]]) -> list[tf.Variable]:
        return list(map(stored, own()))

    def compiled(self, own: Callable[[], Compiled]) -> Callable[..., tf.Tensor]:
        """Returns a function that gives one tensor."""
        return own()

    def on_all_ranks(self, function: Callable[..., T], *arguments: Any, **own: Any) -> T:
        """Does as the cluster's method does, for work that needs all copies to be equal."""
        return function(*arguments, **own)

    def made_on_all_ranks(self, make: Callable[..., T], *arguments: Any, **own: Any) -> T:
        return make(*arguments, **own)
