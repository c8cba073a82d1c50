#!/bin/bash
# For an MPI without PMIx, whose ranks srun cannot start. With hvdtrain's environment active:
#   sbatch launch/slurm_mpirun.sbatch RUN_DIR CONFIG.yaml [key=value ...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=04:00:00
# Five minutes before the limit, tell this script to have the ranks save.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
run_dir=$1
shift

# SLURM's signal reaches no rank under mpirun; the supervisor tells them. mpirun finds the hosts itself.
exec python -m hvdtrain supervise "$run_dir" -- \
  mpirun --bind-to none python -m hvdtrain train "$@" "run_dir=$run_dir"
