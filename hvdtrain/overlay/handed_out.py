"""Which gradients have been combined already.

Many scripts use both a distributed tape and a distributed optimizer. Horovod on Keras 2 then combines once.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from .collectives import as_tf
from .reduction import Gradient, VariableSet

_gradients: WeakValueDictionary[int, Any] = WeakValueDictionary()
_shared_variables: WeakValueDictionary[int, Any] = WeakValueDictionary()
_local_variables: WeakValueDictionary[int, Any] = WeakValueDictionary()


def record(gradients: Sequence[Gradient], variables: Sequence[Any], local: VariableSet) -> None:
    for gradient, variable in zip(gradients, map(as_tf, variables), strict=True):
        if gradient is not None:
            _gradients[id(gradient)] = gradient
            known = _local_variables if variable in local else _shared_variables
            known[id(variable)] = variable


def is_final(gradient: Gradient, variable: Any) -> bool:
    """It was handed out as it is, or its variable was declared local there."""
    return id(gradient) in _gradients or id(as_tf(variable)) in _local_variables


def was_combined_for(variable: Any) -> bool:
    """A gradient of this variable was handed out. The script may have clipped or scaled it since."""
    return id(as_tf(variable)) in _shared_variables
