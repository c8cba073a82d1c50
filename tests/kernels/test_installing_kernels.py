"""Building the kernels, with a small source in place of ours."""

import platform

import pytest

from hvdtrain.errors import InputError, RunError
from hvdtrain.kernels import installing

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="The kernels are for x86-64.")


@pytest.fixture
def source(tmp_path, monkeypatch):
    (tmp_path / "source").mkdir()
    monkeypatch.setattr(installing, "_SOURCE", tmp_path / "source")
    monkeypatch.setattr(installing, "_folder", lambda: tmp_path / "built")
    monkeypatch.setattr(installing, "library_path", installing.library_path.__wrapped__)
    return tmp_path / "source" / "one.cc"


def test_a_changed_source_is_built_again_and_the_old_build_is_not_taken(source, capsys):
    source.write_text("int one() { return 1; }")
    installing.install_kernels(["avx2"])
    installing.install_kernels(["avx2"])
    assert installing.library_path("avx2").exists() and "already built" in capsys.readouterr().out
    source.write_text("int one() { return 2; }")
    assert not installing.library_path("avx2").exists()


def test_a_failed_build_leaves_nothing_and_shows_the_compiler_s_words(source):
    source.write_text("#error too old")
    with pytest.raises(RunError, match="too old"):
        installing.install_kernels(["avx2"])
    assert not list(installing.library_path("avx2").parent.iterdir())


def test_a_missing_compiler_is_named(source, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match="needs a C\\+\\+ compiler"):
        installing.install_kernels()


def test_they_can_be_switched_off_and_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv(installing.SWITCH, "off")
    assert installing.instruction_set() is None
    monkeypatch.setenv(installing.SWITCH, "on")
    with pytest.raises(InputError, match="HVDTRAIN_KERNELS=on"):
        installing.instruction_set()
