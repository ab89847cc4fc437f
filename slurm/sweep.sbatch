#!/bin/bash
# Trains once for each value below, as the tasks of an array, each in a run folder of its own.
#
#     sbatch sweep.sbatch job.yaml [--set KEY=VALUE]...
#
#SBATCH --job-name=blutrain-sweep
#SBATCH --array=0-2
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

rates=(3e-4 6e-4 1e-3)
rate=${rates[SLURM_ARRAY_TASK_ID]}

# module load cuda openmpi nccl
exec bt batch "$@" --set "optimizer.lr=$rate" --set "name=lr-$rate" --set "output=runs/lr-$rate"
