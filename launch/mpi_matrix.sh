#!/usr/bin/env bash
# Runs the distributed tests on several MPI libraries, each with an environment and a Horovod of its own.
# Run launch/setup.sh first. Neither .venv nor the system's MPI is changed.
#   launch/mpi_matrix.sh [--mpis "mpich intel"] [--backends "mpi horovod"] [--folder DIR] [--install-only]
#                        [-- PYTEST ARGUMENTS]
# openmpi4, openmpi5 and mpich come from conda-forge and need micromamba; intel comes from PyPI.
# `. DIR/NAME/enter.sh` puts a shell on one of them.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
mpis="openmpi4 openmpi5 mpich intel"
backends="mpi horovod"
folder="${XDG_CACHE_HOME:-$HOME/.cache}/hvdtrain/mpis"
install_only=
tests=(tests/cluster/test_stacks.py tests/train/test_distributed.py tests/launch/test_healing.py
  tests/launch/test_intel_mpi.py)

refuse() {
  echo "error: $1" >&2
  exit 2
}

while [ $# -gt 0 ]; do
  case $1 in
    --mpis) mpis=${2:?--mpis needs a list} && shift ;;
    --backends) backends=${2:?--backends needs a list} && shift ;;
    --folder) folder=$(realpath -m "${2:?--folder needs a path}") && shift ;;
    --install-only) install_only=yes ;;
    --) shift && tests=("$@") && break ;;
    *) refuse "$1 is not an option. The top of $0 lists them." ;;
  esac
  shift
done
for name in $mpis; do
  case $name in
    openmpi4 | openmpi5 | mpich)
      [ -e "$folder/$name/enter.sh" ] || command -v micromamba >/dev/null ||
        refuse "$name comes from conda-forge. Put micromamba on the PATH, or leave it out with --mpis."
      ;;
    intel) ;;
    *) refuse "--mpis takes openmpi4, openmpi5, mpich and intel, not $name." ;;
  esac
done
for backend in $backends; do
  [[ $backend = mpi || $backend = horovod ]] || refuse "--backends takes mpi and horovod, not $backend."
done
[ -x "$root/.venv/bin/python" ] || refuse "$root/.venv is missing. Run launch/setup.sh first."

packages_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# Links to .venv's packages spare a second TensorFlow. Its Horovod and kernels stay out, since a build here
# would otherwise find them installed, or write among them.
make_environment() {
  local home=$1 package
  rm -rf "$home/venv" "$home/borrowed"
  "$root/.venv/bin/python" -m venv "$home/venv"
  # By this name a snapshot knows libraries from the code of a project.
  local borrowed=$home/borrowed/site-packages
  mkdir -p "$borrowed"
  for package in "$(packages_of "$root/.venv")"/*; do
    case ${package##*/} in
      horovod | horovod-* | hvdtrain_kernels) ;;
      *) ln -s "$package" "$borrowed/" ;;
    esac
  done
  printf '%s\n' "$borrowed" "$root" >"$(packages_of "$home/venv")/borrowed.pth"
  if [ -d "$(packages_of "$root/.venv")/hvdtrain_kernels" ]; then
    cp -r "$(packages_of "$root/.venv")/hvdtrain_kernels" "$(packages_of "$home/venv")/"
  fi
  printf '#!/bin/sh\nexec "%s" -m hvdtrain "$@"\n' "$home/venv/bin/python" >"$home/venv/bin/hvdtrain"
  chmod +x "$home/venv/bin/hvdtrain"
}

install_mpi() {
  local name=$1 home=$folder/$1 prefix=$folder/$1/mpi library=libmpi.so.12 settings
  mkdir -p "$home"
  make_environment "$home"
  conda_forge() { micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$1"; }
  # conda-forge's wrappers would call its own compilers, which are not installed.
  case $name in
    openmpi*)
      # An "external" build is an empty stand-in for the system's library.
      conda_forge "openmpi=${name#openmpi}.*=h*"
      library=libmpi.so.40
      settings="OMPI_CC=cc OMPI_CXX=c++ OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"
      ;;
    mpich)
      conda_forge "mpich=*=h*"
      settings="MPICH_CC=cc MPICH_CXX=c++"
      ;;
    intel)
      prefix=$home/venv
      "$prefix/bin/python" -m pip install --quiet --disable-pip-version-check impi-rt impi-devel
      settings="I_MPI_ROOT='$prefix' I_MPI_FABRICS=shm"
      ;;
  esac
  cat >"$home/enter.sh" <<ENTER
export PATH='$home/venv/bin':'$prefix/bin':"\$PATH" MPI4PY_LIBMPI='$prefix/lib/$library'
export $settings
ENTER
}

# In a shell of its own, in which `set -e` holds although the caller tests the outcome.
within() { bash -ec '. "$1"; cd "$2"; shift 2; exec "$@"' - "$folder/$1/enter.sh" "$root" "${@:2}"; }

results=()
status=0
for name in $mpis; do
  if [ ! -e "$folder/$name/enter.sh" ]; then
    echo "== Installing $name in $folder/$name"
    install_mpi "$name"
  fi
  library=$(within "$name" python -c 'from hvdtrain.cluster.self_test import mpi_library; print(mpi_library())')
  for backend in $backends; do
    echo "== $library, backend $backend"
    log=$folder/$name/$backend.log
    if [ "$backend" = horovod ] && ! within "$name" nice python -m hvdtrain install-horovod 2>&1 | tee "$log"; then
      outcome="Horovod did not build; see $log"
      status=1
    elif [ -n "$install_only" ]; then
      outcome=installed
    else
      within "$name" python -m pytest -q -p no:cacheprovider -p tests.helpers.matrix --backend "$backend" "${tests[@]}" \
        2>&1 | tee "$log" || status=1
      outcome=$(tail -n 1 "$log")
    fi
    results+=("| $library | $backend | $outcome |")
  done
done
printf '%s\n' "" "| MPI | Backend | Result |" "|---|---|---|" "${results[@]}"
exit $status
