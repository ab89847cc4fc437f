#!/bin/bash
# Trains on the GPUs of one node, in as many allocations as it takes.
#
#     sbatch one-node.sbatch job.yaml [--set KEY=VALUE]...
#
#SBATCH --job-name=blutrain
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# module load cuda openmpi nccl
exec bt batch "$@"
