#!/bin/bash
# Serves a model from one GPU to the cluster's network, until the time is up or it is cancelled.
#
#     sbatch serve.sbatch MODEL [FLAG OF bt serve]...
#
# Once it is ready, serve-JOB.json holds its "url" and "key_file". The port is any free one, so that
# servers can share a node.
#
#SBATCH --job-name=blutrain-serve
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00

# module load cuda openmpi
exec bt serve --host 0.0.0.0 --port 0 --json "$@" >"serve-$SLURM_JOB_ID.json"
