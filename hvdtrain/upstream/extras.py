"""Libraries that only some users need."""

import importlib
from typing import Any

from hvdtrain.errors import InputError


def import_extra(module: str, extra: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{needed_for} needs the {module} package. Run `pip install 'hvdtrain[{extra}]'`."
        ) from None
