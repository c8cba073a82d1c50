"""Installing and starting beside the TensorFlow, cuDNN and processor of a site, with stand-ins for them."""

import ctypes
import platform
import runpy
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
from packaging.requirements import Requirement

from hvdtrain.cluster import granted_gpus
from hvdtrain.cluster.devices import import_tensorflow
from hvdtrain.errors import InputError
from hvdtrain.kernels import installing
from hvdtrain.upstream import cudnn_versions, installed_versions, nvidia
from hvdtrain.upstream.install import cuda_toolkit, horovod_wheel
from hvdtrain.upstream.install.compilers import MpiCompiler
from tests.helpers.command_line import command
from tests.helpers.jobs import ROOT

CUDA = {"is_cuda_build": True, "cuda_version": "12.5.1"}
BUILDS = {"tensorflow": CUDA, "tensorflow_cpu": {}, "tensorflow_rocm": {"is_rocm_build": True}}
DRIVER = """
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int number) { *device = number; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  *value = which == 75 ? CAPABILITY / 10 : CAPABILITY % 10;
  return 0;
}
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A function that puts a package before this environment's, as loading a module does."""

    def load(name, version, build=None, requires=()):
        module = name.partition("_")[0]
        (tmp_path / module / "python/platform").mkdir(parents=True)
        (tmp_path / module / "__init__.py").write_text("raise AssertionError('It was imported.')")
        build = BUILDS.get(name) if build is None else build
        (tmp_path / module / "python/platform/build_info.py").write_text(f"build_info = {build}")
        (record := tmp_path / f"{name}-{version}.dist-info").mkdir()
        lines = [f"Name: {name}", f"Version: {version}"]
        lines += [f'Requires-Dist: {entry}; extra == "and-cuda"' for entry in requires]
        (record / "METADATA").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, module, raising=False)

    return load


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """What `install-horovod` has asked pip for. Horovod itself counts as built."""
    asked = []
    monkeypatch.setattr(horovod_wheel, "_fetch", asked.extend)
    monkeypatch.setattr(horovod_wheel, "_is_installed", lambda key: True)
    monkeypatch.setattr(horovod_wheel, "find_mpi_compiler", lambda: MpiCompiler(tmp_path, ""))
    monkeypatch.setattr(cuda_toolkit, "installed_horovod_has_nccl", lambda: False)
    monkeypatch.setattr(cuda_toolkit, "toolkit_version", lambda: "12.6")
    return asked


def compiled(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", path], input=code, text=True, check=True, timeout=60)
    return str(path)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A function that gives this machine a GPU of a compute capability, and pip's cuDNN of a version."""

    def equip(capability, cudnn):
        driver = compiled(tmp_path / "driver.so", DRIVER.replace("CAPABILITY", str(capability)))
        compiled(
            tmp_path / "nvidia/cudnn/lib" / nvidia.CUDNN, f"long cudnnGetVersion() {{ return {cudnn}; }}"
        )
        monkeypatch.setattr(nvidia, "DRIVER", driver)
        monkeypatch.setattr(granted_gpus, "DRIVER", driver)
        monkeypatch.setattr(nvidia, "LIBRARIES", (nvidia.CUDNN,))

    return equip


def declared():
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(ROOT / "setup.py"))
    return setup.call_args.kwargs


def test_nothing_that_we_require_would_be_laid_over_a_sites_tensorflow():
    waiting, needed = list(map(Requirement, declared()["install_requires"])), set()
    while waiting:
        own = waiting.pop()
        if own.name not in needed and (own.marker is None or own.marker.evaluate({"extra": ""})):
            needed.add(own.name)
            assert not own.name.startswith(("tensorflow", "tf"))
            waiting += map(Requirement, metadata.requires(own.name) or [])
    assert {"keras", "optree"} <= needed


def test_pip_is_told_the_versions_that_we_check():
    settings = declared()
    assert f"keras{installed_versions.KERAS_VERSIONS}" in settings["install_requires"]
    assert settings["extras_require"]["tensorflow"] == [f"tensorflow{installed_versions.TENSORFLOW_VERSIONS}"]


@pytest.mark.parametrize("name", BUILDS)
def test_install_horovod_leaves_a_sites_tensorflow_in_place(site, fetched, name):
    site(name, "2.18.1+site")
    horovod_wheel.install_horovod()
    assert fetched == [] and str(installed_versions.installed_tensorflow()) == f"{name} 2.18.1+site"


def test_install_horovod_installs_a_tensorflow_if_there_is_none(site, fetched, monkeypatch):
    def fetch(packages):
        fetched.extend(packages)
        site("tensorflow", "2.21.0")

    monkeypatch.setitem(sys.modules, "tensorflow", None)
    monkeypatch.setattr(horovod_wheel, "_fetch", fetch)
    horovod_wheel.install_horovod()
    assert fetched == ["tensorflow>=2.18,<2.22"]


def test_a_missing_tensorflow_gets_one_line(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    (line,) = command("export", tmp_path, status=2).splitlines()
    assert line.endswith("pip install 'tensorflow>=2.18,<2.22'")
    assert "TensorFlow is not installed" in command("doctor", status=1)


@pytest.mark.parametrize(
    ("name", "version"), [("tensorflow", "2.22.0rc1"), ("tensorflow_cpu", "2.17.1"), ("keras", "3.6.0")]
)
def test_another_version_is_refused_before_it_is_imported_or_replaced(site, fetched, tmp_path, name, version):
    site(name, version)
    for start in (import_tensorflow, horovod_wheel.install_horovod):
        with pytest.raises(InputError, match=f"{name} {version} in {tmp_path}. .*pip install '{name}>="):
            start()
    assert fetched == []


def test_the_kernels_are_named_after_tensorflow_and_not_after_its_add_ons(site, tmp_path):
    before = installing.library_path.__wrapped__("avx2")
    site("tensorflow_cpu", "2.19.7")
    of_site = installing.library_path.__wrapped__("avx2")
    (tmp_path / "tensorflow_text-2.19.0.dist-info").mkdir()
    assert before != of_site == installing.library_path.__wrapped__("avx2")
    assert of_site.parent == before.parent


@pytest.mark.parametrize(
    ("name", "machine", "cause"),
    [("tensorflow", "aarch64", "all of PyPI's for aarch64"), ("tensorflow_cpu", "x86_64", "without CUDA")],
)
def test_a_tensorflow_without_cuda_is_named_as_the_cause(site, fetched, monkeypatch, name, machine, cause):
    site(name, "2.20.0", build={})
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert cause in granted_gpus.why_no_gpu()
    with pytest.raises(InputError, match=cause):
        horovod_wheel.install_horovod(gpu=True)
    assert fetched == []


def test_other_processors_do_without_the_kernels(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert installing.instruction_set() is None and "TensorFlow's own" in command("install-kernels")


def test_with_rocm_nothing_of_nvidias_is_touched(site, node, fetched, monkeypatch):
    site("tensorflow_rocm", "2.19.0")
    node(70, 92400)
    monkeypatch.setattr(ctypes, "CDLL", pytest.fail)
    monkeypatch.setattr(cuda_toolkit, "toolkit_version", pytest.fail)
    granted_gpus.preload_libraries()
    assert granted_gpus.bus_address(0) is None and granted_gpus.cudnn_warning() is None
    assert "rocm-smi" in granted_gpus.why_no_gpu()
    with pytest.raises(InputError, match=r"AMD's\. Leave it out"):
        horovod_wheel.install_horovod(gpu=True)


@pytest.mark.parametrize(
    ("tensorflow", "capability", "cudnn", "cause", "replacement"),
    [
        ("2.21.0", 70, 91100, "cuDNN 9.11 has no kernels for GPUs of compute capability 7.0", "==9.10.*"),
        ("2.21.0", 86, 90501, "With cuDNN 9.5, XLA's convolutions fail", ">=9.24,<10"),
        ("2.21.0", 75, 92400, None, None),
        ("2.21.0", 60, 91002, None, None),
        ("2.20.0", 86, 90501, None, None),
    ],
)
def test_a_cudnn_that_fails_is_replaced_and_warned_of(
    site, node, fetched, tensorflow, capability, cudnn, cause, replacement
):
    site("tensorflow", tensorflow)
    node(capability, cudnn)
    horovod_wheel.install_horovod(gpu=True)
    warning = granted_gpus.cudnn_warning()
    if cause is None:
        assert fetched == [] and warning is None
    else:
        assert fetched == [f"nvidia-cudnn-cu12{replacement}"] and cause in warning and fetched[0] in warning


def test_a_sites_cudnn_that_fails_and_would_be_found_first_is_refused(site, fetched, tmp_path, monkeypatch):
    site("tensorflow", "2.21.0")
    (tmp_path / nvidia.CUDNN).touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(cudnn_versions, "loaded_cudnn", lambda: (9, 5))
    with pytest.raises(InputError, match=r"convolutions fail.*Load another cuDNN"):
        horovod_wheel.install_horovod(gpu=True)


@pytest.mark.parametrize(
    ("tensorflow", "its_own", "compiled_for", "admitted", "shut_out"),
    [
        ("2.19.1", " ==9.3.0.75 ", "", "9.3.0.75", "9.29.0.40"),
        ("2.20.0", "<10.0,>=9.3.0.75", "", "9.10.2.21", "9.11.0.98"),
        ("2.21.0", "<10.0,>=9.3.0.75", "", "9.24.0.43", "9.5.1.17"),
        ("2.21.0", "<10.0,>=9.3.0.75", "70,100", "9.10.2.21", "9.11.0.98"),
    ],
)
def test_a_login_node_gets_a_cudnn_for_the_gpus_that_horovod_is_compiled_for(
    site, fetched, monkeypatch, tensorflow, its_own, compiled_for, admitted, shut_out
):
    site("tensorflow", tensorflow, requires=[f"nvidia-cudnn-cu12{its_own}"])
    monkeypatch.setenv("HOROVOD_BUILD_CUDA_CC_LIST", compiled_for)
    monkeypatch.setattr(nvidia, "DRIVER", "libabsent.so")
    monkeypatch.setattr(nvidia, "LIBRARIES", ("libabsent.so",))
    horovod_wheel.install_horovod(gpu=True)
    bounds = [Requirement(entry).specifier for entry in fetched]
    assert all(admitted in own for own in bounds) and not all(shut_out in own for own in bounds)


def test_pips_libraries_are_loaded_for_a_tensorflow_that_would_not_look_there(site, tmp_path, monkeypatch):
    site("tensorflow", "2.19.0")
    library = compiled(tmp_path / "venv/nvidia/cufft/lib/libour_fft.so.11", "")
    monkeypatch.syspath_prepend(tmp_path / "venv")
    monkeypatch.setattr(granted_gpus, "DRIVER", "libc.so.6")
    monkeypatch.setattr(nvidia, "LIBRARIES", ("libour_fft.so.11",))
    granted_gpus.preload_libraries()
    assert library in Path("/proc/self/maps").read_text()
