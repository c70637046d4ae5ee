#!/bin/bash
# An experiment on 16 GPUs. Submit it from a folder that has .venv on every node:
#
#   MLFLOW_TRACKING_URI=http://mlflow.example.com:5000 sbatch examples/slurm.sbatch hstu --repeats 5
#
# Its arguments are those of `recbench run`. Only the first node needs to reach MLflow.

#SBATCH --job-name=recbench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
# All of each node's memory, for tables on the host. SLURM's default may be a small part of it.
#SBATCH --mem=0
#SBATCH --time=1:00:00
# SIGTERM two minutes before the limit, so that the run in progress is uploaded.
#SBATCH --signal=TERM@120

set -euo pipefail
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

# One task a rank. Each must see all of its node's GPUs, so do not add --gpus-per-task.
# --kill-on-bad-exit=0 and --wait=0 let rank 0 save the rows after another task has died.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 "${RECBENCH:-.venv/bin/recbench}" run "$@"
