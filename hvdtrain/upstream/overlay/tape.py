"""Provides `hvd.DistributedGradientTape`."""

import warnings
from typing import Any, Self

import horovod.tensorflow as hvd
import tensorflow as tf

from . import handed_out
from .reduction import Gradient, Reduction, VariableSet

Pairs = list[tuple[Any, Gradient]]


class DistributedTape:
    """Wraps a `tf.GradientTape`, and combines its gradients over the ranks."""

    def __init__(self, tape: tf.GradientTape, reduction: Reduction) -> None:
        self._wrapped = tape
        self._reduction = reduction
        self._local = VariableSet()
        self.process_set = reduction.process_set

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def __enter__(self) -> Self:
        self._wrapped.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._wrapped.__exit__(*error)

    def register_local_source(self, source: Any) -> None:
        """Keeps this variable's gradient on its rank."""
        self._local.add(source)

    @tf.autograph.experimental.do_not_convert
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """Returns the gradients as `tf.GradientTape.gradient` does, but combined over the ranks.

        `use_generic_names` has no effect, since the operations are never named after the variables.
        """
        variables = tf.nest.flatten(sources)
        own = self._wrapped.gradient(target, variables, output_gradients, unconnected_gradients)
        combined = self._reduction(own, variables, self._local)
        handed_out.record(combined, variables, self._local)
        return tf.nest.pack_sequence_as(sources, combined)

    def get_local_and_global_gradients(
        self, target: Any, sources: list[Any], output_gradients: Any = None, use_generic_names: bool = False
    ) -> tuple[Pairs, Pairs]:
        """Returns two lists of (variable, gradient) pairs, for the local variables and for the others."""
        pairs = list(zip(sources, self.gradient(target, sources, output_gradients), strict=True))
        local = [pair for pair in pairs if pair[0] in self._local]
        shared = [pair for pair in pairs if pair[0] not in self._local]
        return local, shared


@tf.autograph.experimental.do_not_convert
def DistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = hvd.Compression.none,
    sparse_as_dense: bool = False,
    op: int = hvd.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: Any = hvd.global_process_set,
    scale_local_gradients: bool = True,
) -> DistributedTape:
    if num_groups:
        warnings.warn("`num_groups` has been replaced by `groups`.", DeprecationWarning, stacklevel=2)
        groups = groups or num_groups
    reduction = Reduction(
        op=op,
        compression=compression,
        process_set=process_set,
        device_dense=device_dense,
        device_sparse=device_sparse,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        groups=groups,
        scale_local_gradients=scale_local_gradients,
    )
    return DistributedTape(gradtape, reduction)
