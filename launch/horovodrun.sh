#!/usr/bin/env bash
# Trains under horovodrun, with hvdtrain's environment active.
#   RANKS=4 launch/horovodrun.sh config.yaml [key=value ...]
#   RANKS=8 HOSTS=node1:4,node2:4 launch/horovodrun.sh config.yaml
# Other hosts need ssh without a password, and the same paths to Python, the config and the data.
set -euo pipefail

# On Ctrl-C, mpirun kills its ranks after one second unless it is told to wait. They need time to save.
export OMPI_MCA_odls_base_sigkill_timeout="${SAVE_SECONDS:-5}"

exec horovodrun -np "${RANKS:-2}" ${HOSTS:+-H "$HOSTS"} "$(command -v python)" -m hvdtrain "$@"
