"""Records which gradients have been combined already, so that the optimizer does not combine them again.

Many scripts use both a distributed tape and a distributed optimizer. Horovod on Keras 2 then combines once.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from .collectives import as_tf
from .reduction import Gradient, VariableSet

_gradients: WeakValueDictionary[int, Any] = WeakValueDictionary()
_variables: WeakValueDictionary[int, Any] = WeakValueDictionary()
_local_variables: WeakValueDictionary[int, Any] = WeakValueDictionary()


def record(gradients: Sequence[Gradient], variables: Sequence[Any], local: VariableSet) -> None:
    for gradient, variable in zip(gradients, map(as_tf, variables), strict=True):
        if gradient is not None:
            _gradients[id(gradient)] = gradient
            _variables[id(variable)] = variable
            if variable in local:
                _local_variables[id(variable)] = variable


def has_gradient(gradient: Gradient) -> bool:
    return id(gradient) in _gradients


def has_variable(variable: Any) -> bool:
    """Returns whether a combined gradient of `variable` has been handed to the script.

    The script may have clipped or scaled that gradient since.
    """
    return id(as_tf(variable)) in _variables


def has_local_variable(variable: Any) -> bool:
    return id(as_tf(variable)) in _local_variables
