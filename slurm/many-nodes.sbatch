#!/bin/bash
# Trains on several nodes, with a rank for each GPU, in as many allocations as it takes.
#
#     sbatch --nodes=16 many-nodes.sbatch job.yaml [--set KEY=VALUE]...
#
# To go on when a node fails, add --no-kill here and resources.min_nodes to the spec.
#
#SBATCH --job-name=blutrain
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# module load cuda openmpi nccl
exec bt batch "$@"
