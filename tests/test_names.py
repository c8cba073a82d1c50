"""A name means one thing, wherever in the source it stands."""

import ast
from collections import Counter

from tests.helpers.jobs import ROOT

# The overlay is a package of its own inside Horovod.
MODULES = [path for path in (ROOT / "hvdtrain").rglob("[!_]*.py") if path.parent.name != "overlay"]


def repeated(names):
    return sorted(name for name, count in Counter(names).items() if count > 1)


def test_no_two_modules_share_a_name():
    assert len(MODULES) > 100 and repeated(path.name for path in MODULES) == []


def test_no_two_public_classes_share_a_name():
    statements = (statement for path in MODULES for statement in ast.parse(path.read_text()).body)
    classes = [found.name for found in statements if isinstance(found, ast.ClassDef)]
    assert "Trainer" in classes and repeated(name for name in classes if name[0] != "_") == []
