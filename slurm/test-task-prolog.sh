#!/usr/bin/env bash
# The TaskProlog of test-cluster.sh, which holds each task to its job's cores and memory. Slurm's
# task/cgroup plugin would write at the root of the machine's cgroups; this stays below our own.
folder=$(dirname "$SLURM_CONF")

# The nodes are all this machine, so each starts at another of its cores.
mapfile -t cores <"$folder/cores"
allowed=()
for ((i = 0; i < SLURM_CPUS_ON_NODE && i < ${#cores[@]}; i++)); do
    allowed+=("${cores[(${SLURMD_NODENAME#n} * SLURM_CPUS_ON_NODE + i) % ${#cores[@]}]}")
done
IFS=,
taskset --cpu-list --pid "${allowed[*]}" "$SLURM_TASK_PID" >/dev/null

# As under Slurm, the limit is on the job's cgroup, and the task is in one below it.
[ -w "$folder/cgroup" ] || exit 0
job=$folder/cgroup/$SLURMD_NODENAME-job_$SLURM_JOB_ID
mebibytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_ON_NODE))}
if mkdir "$job" 2>/dev/null && ((mebibytes > 0)); then
    echo "${mebibytes}M" >"$job/memory.limit_in_bytes"
fi
mkdir -p "$job/task" && echo "$SLURM_TASK_PID" >"$job/task/cgroup.procs"
