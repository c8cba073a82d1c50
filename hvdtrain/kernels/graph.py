"""Putting our kernels in the place of TensorFlow's ops, in a pass whose gradients are already traced."""

from typing import TypeVar

T = TypeVar("T")


def with_faster_ops(results: T) -> T:
    """`results` is a nest of all that the graph under construction gives."""
    return results
