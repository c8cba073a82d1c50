#!/usr/bin/env bash
# Sets up .venv with hvdtrain, its test tools and Horovod. Safe to run again; it then takes seconds.
# PYTHON chooses the interpreter. Arguments go to `hvdtrain install-horovod`.
# --gpu also installs the `gpu` extra's CUDA libraries, and a later run without it keeps that build.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# apt_install WHAT PACKAGE...: installs where it can, and otherwise says exactly what to run.
apt_install() {
  local what=$1 as_root=()
  shift
  [ "$(id -u)" = 0 ] || as_root=(sudo --non-interactive)
  if command -v apt-get >/dev/null && "${as_root[@]}" true 2>/dev/null; then
    echo "Installing $what: $*"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
  else
    cat >&2 <<MESSAGE
error: $what is missing, and this script cannot install it. Do one of these, then run it again:
  Debian, Ubuntu:  sudo apt-get install $*
  Fedora, RHEL:    sudo dnf install openmpi-devel gcc-c++ make python3-devel && module load mpi
  a cluster:       module load gcc openmpi python
MESSAGE
    exit 2
  fi
}

has() { for tool; do command -v "$tool" >/dev/null || return 1; done; }

# Debian's mpicxx exists without the headers, so ask it to find them.
has "${CXX:-c++}" make || apt_install "a C++ compiler" g++ make
finds_mpi() { echo '#include <mpi.h>' | "$1" -E -x c++ - >/dev/null 2>&1; }
# CC is Cray's wrapper, which comes without mpirun.
{ has mpirun && finds_mpi mpicxx; } || finds_mpi CC || finds_mpi "${CXX:-c++}" ||
  apt_install MPI libopenmpi-dev openmpi-bin

if [ ! -x .venv/bin/pip ]; then
  python=
  for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
    if "$candidate" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
      python=$candidate
      break
    fi
  done
  if [ -z "$python" ]; then
    echo "error: hvdtrain needs Python 3.11, 3.12 or 3.13. Install one, or name it: PYTHON=/path/to/python3" >&2
    exit 2
  fi
  "$python" -c 'import ensurepip' 2>/dev/null || apt_install "Python's venv module" python3-venv python3-dev
  "$python" -m venv .venv
fi

wanted="$(pwd) $(cksum <setup.py)"
if [ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ]; then
  echo "Installing hvdtrain and TensorFlow into .venv. This takes a minute or two."
  .venv/bin/python -m pip install --quiet --editable '.[tensorflow,keras2,test]'
  echo "$wanted" >.venv/installed
fi
.venv/bin/python -m hvdtrain install-horovod "$@"
