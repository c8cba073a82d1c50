"""`hvdtrain install-horovod`: build a wheel for this Python, TensorFlow and MPI, cache it, install it."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

from hvdtrain.errors import InputError, RunError
from hvdtrain.install.overlay import installed_overlay, lay_over, overlay_digest
from hvdtrain.install.patches import EDITS, apply_patches
from hvdtrain.install.source import VERSION, source_archive
from hvdtrain.system.files import cache_folder, replacing

_PIP = [sys.executable, "-m", "pip"]
_WHEEL = [sys.executable, "-m", "wheel"]
_BUILD_TOOLS = ["setuptools", "packaging", "cloudpickle", "psutil", "pyyaml", "cffi"]
_INSTALL_MPI = (
    "On Debian or Ubuntu: sudo apt-get install libopenmpi-dev openmpi-bin g++ make. "
    "On a cluster: load a compiler and an MPI module, such as `module load gcc openmpi`."
)


def _tensorflow_version() -> str:
    for name in metadata.packages_distributions().get("tensorflow", []):
        return f"{name} {metadata.version(name)}"
    raise InputError("TensorFlow is not installed in this environment. Run: pip install 'tensorflow==2.21.*'")


def _require_tools(gpu: bool) -> None:
    needed = ("mpirun", "mpicxx", os.environ.get("CXX", "c++"), "make")
    if missing := [tool for tool in needed if not shutil.which(tool)]:
        raise InputError(f"Building Horovod needs {', '.join(missing)} on the PATH. {_INSTALL_MPI}")
    if gpu and not (shutil.which("nvcc") or os.environ.get("HOROVOD_CUDA_HOME")):
        raise InputError("--gpu needs nvcc on the PATH. Load a CUDA 12 toolkit, or set HOROVOD_CUDA_HOME.")


def _build_settings(gpu: bool) -> dict[str, str]:
    settings = {
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITH_MPI": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
    }
    if gpu:
        settings |= {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_NCCL_LINK": "SHARED"}
    prefixes = ("HOROVOD_BUILD_", "HOROVOD_NCCL_", "HOROVOD_CUDA_", "HOROVOD_GPU")
    return settings | {key: value for key, value in os.environ.items() if key.startswith(prefixes)}


def _build_key(settings: dict[str, str]) -> str:
    """Names everything that the compiled wheel is tied to."""
    mpi = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
    mpi_home = Path(shutil.which("mpicxx") or "").resolve()
    parts = (_tensorflow_version(), sysconfig.get_config_var("SOABI"), platform.libc_ver(), mpi, mpi_home)
    return hashlib.sha256(repr((parts, sorted(settings.items()), EDITS)).encode()).hexdigest()[:16]


def _run_logged(command: list[str], log: Path, environment: dict[str, str] | None = None) -> None:
    """Run a command into the log, showing the compiler's progress and, on failure, its errors."""
    shown = -1
    with (
        log.open("w", encoding="utf-8") as file,
        subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            if (percent := re.search(r"\[ *(\d+)%\]", line)) and int(percent[1]) // 10 > shown:
                shown = int(percent[1]) // 10
                print(f"  compiling: {shown * 10}%", flush=True)
    if process.returncode:
        lines = log.read_text(encoding="utf-8").splitlines()
        marks = r"\d: (fatal )?error:|CMake Error|^ *Could NOT find|Killed|^ERROR:|^\w+Error:"
        causes = [line.strip()[:300] for line in lines if re.search(marks, line)] or lines[-6:]
        raise RunError(
            "Installing Horovod failed:\n  "
            + "\n  ".join(causes[:6])
            + f"\nThe whole log is {log}. If the compiler was killed, retry with MAKEFLAGS=-j1; if NCCL was "
            "not found, set HOROVOD_NCCL_HOME. Meanwhile `mpirun python -m hvdtrain` trains without Horovod."
        )


def _build(folder: Path, settings: dict[str, str], archive: Path, log: Path) -> None:
    _run_logged([*_PIP, "install", *_BUILD_TOOLS, *([] if shutil.which("cmake") else ["cmake"])], log)
    environment = {
        "MAKEFLAGS": f"-j{min(os.cpu_count() or 1, 8)}",
        **os.environ,
        **settings,
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "PATH": os.pathsep.join([os.environ["PATH"], sysconfig.get_path("scripts")]),
    }
    with tempfile.TemporaryDirectory(prefix="horovod-build-") as scratch:
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(scratch)
        source = Path(scratch, f"horovod-{VERSION}")
        apply_patches(source)
        wheel_command = [*_PIP, "wheel", "-v", "--no-build-isolation", "--no-deps", "-w", scratch]
        _run_logged([*wheel_command, str(source)], log, environment)
        wheel = next(Path(scratch).glob("*.whl"))
        with replacing(folder / wheel.name) as draft:
            shutil.copyfile(wheel, draft)


def _with_overlay(compiled: Path, log: Path) -> Path:
    """A second wheel, so that pip knows every file. It is made afresh each time, which takes a second."""
    target = compiled.parent / overlay_digest() / compiled.name
    target.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="horovod-overlay-") as scratch:
        _run_logged([*_WHEEL, "unpack", "--dest", scratch, str(compiled)], log)
        unpacked = Path(scratch, f"horovod-{VERSION}")
        lay_over(unpacked)
        _run_logged([*_WHEEL, "pack", "--dest-dir", scratch, str(unpacked)], log)
        with replacing(target) as draft:
            shutil.copyfile(next(Path(scratch).glob("*.whl")), draft)
    return target


def _is_installed(key: str) -> bool:
    if installed_overlay() != overlay_digest():
        return False
    return key in (metadata.distribution("horovod").read_text("direct_url.json") or "")


def install_horovod(gpu: bool = False, force: bool = False, source: Path | None = None) -> None:
    _require_tools(gpu)
    settings = _build_settings(gpu)
    key = _build_key(settings)
    if _is_installed(key) and not force:
        print(f"Horovod {VERSION} is already built for this TensorFlow and MPI.")
        return
    folder = cache_folder() / "horovod" / key
    folder.mkdir(parents=True, exist_ok=True)
    if force or not any(folder.glob("horovod-*.whl")):
        print(
            f"Building Horovod {VERSION} for {_tensorflow_version()}. This takes a few minutes.", flush=True
        )
        _build(folder, settings, source_archive(source), folder / "build.log")
    log = folder / "install.log"
    wheel = str(_with_overlay(next(folder.glob("horovod-*.whl")), log))
    _run_logged([*_PIP, "install", "--force-reinstall", "--no-deps", wheel], log)
    _run_logged([*_PIP, "install", wheel], log)
    _run_logged([sys.executable, "-c", "import horovod.keras"], log)
    print(f"Installed Horovod {VERSION}. Check it with: hvdtrain doctor")
