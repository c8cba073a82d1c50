#!/usr/bin/env bash
# Trains under Open MPI's mpirun, one rank per slot of a host file with lines such as `node1 slots=4`.
#   launch/mpirun.sh hosts.txt config.yaml [key=value ...]
# Other hosts need ssh without a password, and the same paths to Python, the config and the data.
# To save and stop, send USR1 to this process.
set -euo pipefail
hostfile=${1:?usage: launch/mpirun.sh HOSTFILE CONFIG.yaml [key=value ...]}
shift

options=(
  --hostfile "$hostfile"
  --bind-to none                                       # bound ranks would get one core each
  --mca odls_base_sigkill_timeout "${SAVE_SECONDS:-5}" # time to save after TERM or Ctrl-C
  -x PATH
)
[ -z "${LD_LIBRARY_PATH:-}" ] || options+=(-x LD_LIBRARY_PATH)
[ "$(id -u)" != 0 ] || options+=(--allow-run-as-root)

exec mpirun "${options[@]}" "$(command -v python)" -m hvdtrain "$@"
