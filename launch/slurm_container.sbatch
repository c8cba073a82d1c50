#!/bin/bash
# Ranks inside the Dockerfile's image, converted for Apptainer. The host needs no Python.
#   sbatch launch/slurm_container.sbatch IMAGE.sif CONFIG.yaml [key=value ...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=04:00:00
# Five minutes before the limit, tell this script to have the ranks save.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
image=$1
shift

# pmix suits the image's Open MPI. For GPUs add --gres above (not --gpus-per-task) and --nv here.
# Bind the data with --bind if it lies outside your home.
# srun must not end the others when the first rank leaves with 75, since their status would outrank that.
# The ranks end the job themselves when one dies. --wait does so for one that dies before they have met.
srun --mpi=pmix --kill-on-bad-exit=0 --wait="${SLURM_WAIT:-60}" \
  apptainer exec "$image" python -m hvdtrain train "$@" &
ranks=$!
limit_is_near=
trap 'limit_is_near=1; kill -USR1 "$ranks"' USR1

# The signal ends the first wait early; the second then gets the ranks' status.
status=0
wait "$ranks" || status=$?
if [ "$limit_is_near" ]; then
  status=0
  wait "$ranks" || status=$?
  # 75 means saved and resumable, after at least one step, so this cannot loop without progress.
  [ "$status" != 75 ] || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
