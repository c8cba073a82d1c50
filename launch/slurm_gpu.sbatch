#!/bin/bash
# GPU nodes, one rank per GPU. Needs `hvdtrain install-horovod --gpu`. With that environment active:
#   sbatch launch/slurm_gpu.sbatch RUN_DIR CONFIG.yaml [key=value ...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
# Per node, not per task: NCCL needs each rank to see its neighbours' GPUs. hvdtrain picks one per rank.
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the limit, tell this script to have the ranks save.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -eu
run_dir=$1
shift

# launch starts the ranks with srun, and goes on when some are lost. The supervisor passes on the signal,
# and requeues the job if the run can go on.
exec python -m hvdtrain supervise "$run_dir" -- \
  python -m hvdtrain launch -np "$((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE))" "$@" "run_dir=$run_dir"
