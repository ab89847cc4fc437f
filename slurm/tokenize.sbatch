#!/bin/bash
# Tokenises a large corpus into a folder of shards, on CPUs alone. Each task of the array takes its
# share of the files, and goes on after its last whole shard when it is requeued or submitted again.
#
#     sbatch tokenize.sbatch corpus/*.jsonl.zst --tokenizer tokenizer.json --output shards
#
#SBATCH --job-name=blutrain-tokenize
#SBATCH --array=1-8
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
trap 'scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"; wait' USR1

# module load openmpi
bt data tokenize "$@" --parts "$SLURM_ARRAY_TASK_COUNT" \
    --part $((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN + 1)) &
wait $!
