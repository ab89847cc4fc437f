#!/bin/bash
# Trains in a partition where other jobs come first. It saves when Slurm gives notice, and every ten
# minutes in case Slurm gives none. With --time-min it also fits into gaps between other jobs.
#
#     sbatch --partition=scavenger preemptible.sbatch job.yaml [--set KEY=VALUE]...
#
#SBATCH --job-name=blutrain
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --time-min=30
#SBATCH --requeue
#SBATCH --open-mode=append

# module load cuda openmpi nccl
exec bt batch --set checkpoint.every=10m "$@"
