"""`hvdtrain doctor`."""

import shutil
import sys

from hvdtrain.cli.doctor.isolation import attempt, show
from hvdtrain.cluster.horovod_transport import horovod_is_installed
from hvdtrain.cluster.placement import detect_launch, mpirun_command, usable_cores
from hvdtrain.errors import EXIT_FAILED, EXIT_FINISHED, InputError
from hvdtrain.kernels.installing import instruction_set, library_path
from hvdtrain.upstream.install.overlaying import installed_overlay, overlay_digest
from hvdtrain.upstream.installed_versions import installed_tensorflow, require_supported_versions

_TENSORFLOW = """
from hvdtrain.cluster.devices import import_tensorflow; import_tensorflow()
import keras, tensorflow as tf
gpus = len(tf.config.list_physical_devices("GPU"))
print(f"{tf.__version__}, Keras {keras.__version__}, {gpus} GPUs")
"""
_CUDNN = "from hvdtrain.cluster.granted_gpus import cudnn_warning; print(cudnn_warning() or '')"
_MPI = "from hvdtrain.cluster.self_test import mpi_library; print(mpi_library())"
_HOROVOD = """
from hvdtrain.cluster.devices import import_tensorflow; import_tensorflow()
from hvdtrain.cluster.horovod_transport import describe_horovod; print(describe_horovod())
"""
_USE_ONE_MPI = (
    "mpirun, mpi4py and Horovod must use one MPI. Load it, then run: hvdtrain install-horovod --force"
)
_GET_MPI = (
    "Debian or Ubuntu: sudo apt-get install openmpi-bin libopenmpi-dev. On a cluster, load an MPI module."
)


def _check(name: str, command: list[str], remedy: str) -> tuple[bool, str]:
    works, text = attempt(command)
    show("ok" if works else "FAILED", name, text, "" if works else remedy)
    return works, text


def _tensorflow_remedy() -> str:
    """Returns how to mend TensorFlow. It names the installed variant, since another would be laid over it."""
    tensorflow = installed_tensorflow()
    if not (tensorflow.is_in_this_environment and (found := tensorflow.distribution)):
        return f"It is the one in {tensorflow.folder.parent}. Load the modules that it needs, or another."
    return f"Run: pip install --force-reinstall '{found.name}=={found.version}'"


def check_cudnn() -> bool:
    works, warning = attempt([sys.executable, "-c", _CUDNN])
    if warning:
        show("FAILED", "cuDNN", warning)
    return works and not warning


def _check_this_job() -> int:
    from hvdtrain.cluster.self_test import allreduce_works, fit_averages

    launch = detect_launch()
    backends = [] if launch.launcher == "gloo" else ["mpi"]
    if horovod_is_installed():
        backends.append("horovod")
    for backend in backends:
        text = allreduce_works(backend)
        if launch.rank == 0:
            show("ok", f"backend {backend}", text)
    if horovod_is_installed():
        text = fit_averages()
        if launch.rank == 0:
            show("ok", "Keras fit", text)
    return EXIT_FINISHED


def _on_two_ranks(test: str) -> list[str]:
    return [*mpirun_command(2), sys.executable, "-m", "hvdtrain.cluster.self_test", test]


def _check_plain_scripts() -> bool:
    remedy = "Run: hvdtrain install-horovod"
    if installed_overlay() != overlay_digest():
        show("note", "Horovod", "This is not the build that this hvdtrain makes.", remedy)
    return _check("Keras fit", _on_two_ranks("fit"), remedy)[0]


def _show_kernels() -> None:
    name = instruction_set()
    if name is None:
        show("note", "kernels", "They are off, or this is no x86-64 with AVX2. TensorFlow's own serve.")
    elif library_path(name).exists():
        show("ok", "kernels", name)
    else:
        show(
            "absent", "kernels", "Not built, so training on CPUs is slower.", "Run: hvdtrain install-kernels"
        )


def _show_missing_mpirun() -> None:
    if other := next(filter(shutil.which, ("srun", "mpiexec", "ibrun")), None):
        remedy = f"Inside a job, run: {other} -n 2 hvdtrain doctor"
        show("note", "MPI", f"There is no mpirun, so ranks were not tried. There is {other}.", remedy)
    else:
        show("absent", "MPI", "There is no mpirun, so training runs in one process only.", _GET_MPI)


def _check_ranks(is_well: bool) -> bool:
    """Tries MPI and Horovod, and returns whether all is still well. After a failure, it tries only MPI."""
    has_mpi = has_horovod = False
    if mpirun := shutil.which("mpirun"):
        _, version = attempt(["sh", "-c", "mpirun --version | head -n 1"])
        show("ok", "mpirun", f"{mpirun}: {version}")
        has_mpi, _ = _check("mpi4py loads", [sys.executable, "-c", _MPI], _GET_MPI)
        is_well &= has_mpi
    else:
        _show_missing_mpirun()
    if horovod_is_installed():
        has_horovod, _ = _check("Horovod", [sys.executable, "-c", _HOROVOD], "")
        is_well &= has_horovod
    else:
        show("absent", "Horovod", "Not installed; mpirun works without it.", "Run: hvdtrain install-horovod")
    if not has_mpi:
        return is_well
    for backend in ["mpi", "horovod"] if is_well and has_horovod else ["mpi"]:
        is_well &= _check(f"backend {backend}", _on_two_ranks(backend), _USE_ONE_MPI)[0]
    return is_well and (not has_horovod or _check_plain_scripts())


def doctor(gpu: bool) -> int:
    if gpu:
        from hvdtrain.cli.doctor.gpu_comparison import check_gpus

        return check_gpus()
    if detect_launch().launcher != "none":
        return _check_this_job()
    show("ok", "Python", f"{sys.version.split()[0]}, {len(usable_cores())} cores")
    try:
        require_supported_versions()
    except InputError as error:  # Every other check would fail for the same reason.
        show("FAILED", "TensorFlow", str(error))
        return EXIT_FAILED
    is_well, found = _check("TensorFlow", [sys.executable, "-c", _TENSORFLOW], _tensorflow_remedy())
    cudnn_serves = check_cudnn()
    if found.endswith(" 0 GPUs") and shutil.which("nvidia-smi"):
        show(
            "note",
            "GPU",
            "There is an NVIDIA driver, but TensorFlow sees no GPU.",
            "`hvdtrain doctor --gpu` says why.",
        )
    _show_kernels()
    is_well = _check_ranks(is_well)
    return EXIT_FINISHED if is_well and cudnn_serves else EXIT_FAILED
