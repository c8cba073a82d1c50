"""For tests of classes and arguments that the older of the supported versions of Keras lack."""

import inspect

import keras
import pytest


def needs(module, name):
    return pytest.mark.skipif(not hasattr(module, name), reason=f"Keras {keras.__version__} has no {name}.")


def installed_part(module, table):
    """Takes a table by the names of classes. The walk notices a misspelt one, whose class has no place."""
    return {name: entry for name, entry in table.items() if hasattr(module, name)}


def takes(kind, argument):
    return argument in inspect.signature(kind.__init__).parameters
