"""Adds a line below Keras 3's error that says how to run a script for Keras 2 as it is.

hvdtrain's script runner uses this too, so it does not import Horovod.
"""

import importlib.util
import linecache
import re
import sys
import traceback
from contextlib import suppress
from types import TracebackType

from .keras2_spellings import keras_2_spelling

_LIBRARIES = ("horovod", "hvdtrain", "keras", "tensorflow", "tf_keras")


def _imports(error: BaseException, package: str) -> bool:
    """Returns whether any of the user's files in the error's traceback imports `package` by that name."""
    files = {
        frame.f_code.co_filename
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES
    }
    statement = re.compile(rf"\s*(import|from) {package}\b")
    return any(statement.match(line) for file in files for line in linecache.getlines(file))


def _advice(error: BaseException, is_under_hvdtrain: bool) -> str | None:
    keras, tensorflow = sys.modules["keras"], sys.modules["tensorflow"]
    if not (spelling := keras_2_spelling(error, keras)):
        return None
    finding = f"This script uses {spelling}, which only Keras 2 has."
    if _imports(error, "hvdtrain"):
        return f"{finding} Respell it, since hvdtrain's own training needs Keras 3."
    has_own_import = _imports(error, "keras")
    if tensorflow.keras.Model is not keras.Model and not has_own_import:  # The script uses Keras 2 already.
        return None
    steps = []
    if importlib.util.find_spec("tf_keras") is None:
        # Without --no-deps, the requirements of tf_keras would make pip replace the site's TensorFlow.
        release = ".".join(tensorflow.__version__.split(".")[:2])
        steps.append(f"run `pip install --no-deps 'tf_keras=={release}.*'`")
    if has_own_import:
        steps.append("import tensorflow.keras where it imports keras, which is always Keras 3")
    command = "`env TF_USE_LEGACY_KERAS=1 python`"
    if not is_under_hvdtrain:
        steps.append(f"start it with {command} in the place of `python`")
    else:
        alone = "" if _imports(error, "horovod") else ", in one process"
        steps.append(f"start it with {command} in the place of hvdtrain{alone}")
    aim = "on Keras 2" if has_own_import else "as it is"
    return f"{finding} To run it {aim}, {', then '.join(steps)}."


def add_keras_2_advice(error: BaseException, is_under_hvdtrain: bool = False) -> None:
    with suppress(Exception):  # The script's own error must be shown whatever happens here.
        if advice := _advice(error, is_under_hvdtrain):
            error.add_note(advice)


def advise_on_uncaught_errors() -> None:
    show = sys.excepthook

    def advise_and_show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        add_keras_2_advice(error)
        show(kind, error, trace)

    sys.excepthook = advise_and_show
