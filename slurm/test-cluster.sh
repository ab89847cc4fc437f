#!/usr/bin/env bash
# A real Slurm cluster to throw away. It lives in one folder and listens on 127.0.0.1 alone. Its
# nodes n1, n2, ... are all this machine, and the partition `urgent` pre-empts `main`.
#
#     test-cluster.sh start FOLDER [NODES [SHARED]]    then: . FOLDER/environment
#     test-cluster.sh on FOLDER NODE COMMAND...        runs it on n1, n2, ... or login
#     test-cluster.sh revive FOLDER NODE               starts a node's slurmd again
#     test-cluster.sh stop FOLDER                      ends its daemons and its jobs
#
# Jobs are held to their cores and memory. Each node sees the folder SHARED (FOLDER/shared) through
# a mount of its own that caches names as NFS does. The memory limits and the mounts take root:
# what cannot be had is printed, and listed in FOLDER/lacks.
#
# munged wants FOLDER's path short, open to all, and writable by its owner alone.
set -euo pipefail
PATH=$PATH:/usr/sbin
action=${1:-} folder=$(realpath -m "${2:-}" 2>/dev/null || true)
if [[ ! $action =~ ^(start|on|revive|stop)$ || ! $folder =~ ^[A-Za-z0-9/._-]{2,60}$ ]]; then
    sed -n '2,14s/^# \?//p' "$0" >&2
    exit 2
fi
here=$(dirname "$(realpath "$0")")
nfs_client=$(cd "$here/.." && realpath -m "${BUILD:-build}/tools/nfs-client")
export SLURM_CONF=$folder/slurm.conf

within() {
    local deadline=$((SECONDS + $1))
    until "${@:2}"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.1
    done
}

# Below the range that the kernel hands out, and with nothing in /proc/net/tcp on any of them.
free_ports() {
    local first port taken
    while :; do
        first=$((20000 + RANDOM % 10000)) taken=
        for ((port = first; port <= first + $1; port++)); do
            ! grep -q "$(printf ':%04X ' $port)" /proc/net/tcp || taken=yes
        done
        [ -n "$taken" ] || break
    done
    echo $first
}

configure() {
    local nodes=$1 port host
    port=$(free_ports "$nodes") host=$(hostname -s)
    cat <<END
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
# A requeued job waits until its old credentials have expired.
AuthInfo=socket=$folder/munge.socket,cred_expire=5

StateSaveLocation=$folder/state
SlurmctldPidFile=$folder/slurmctld.pid
SlurmctldLogFile=$folder/logs/slurmctld.log
SlurmdPidFile=$folder/%n.pid
SlurmdLogFile=$folder/logs/%n.log
SlurmdSpoolDir=$folder/%n/spool
# PMIx cannot share this between nodes.
TmpFS=$folder/%n/tmp
MailProg=/bin/true

ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog=$folder/task-prolog
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=256
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
SlurmdTimeout=60
KillWait=3
GresTypes=gpu
END
    for ((n = 1; n <= nodes; n++)); do
        echo "NodeName=n$n NodeHostname=$host NodeAddr=127.0.0.1 Port=$((port + n))" \
            "CPUs=8 RealMemory=16384 Gres=gpu:h100:2"
    done
    echo "PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=10"
    echo "PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF"
}

is_idle() {
    [ "$(sinfo --noheader --partition=main --format='%D %t' 2>/dev/null)" = "$1 idle" ]
}

lacks() {
    echo "$1" | tee -a "$folder/lacks" | sed 's/^/warning: the test cluster lacks /' >&2
}

# cgroup v2 lets no cgroup that holds processes, as ours does, have children with limits.
limit_memory() {
    local own cgroup
    own=$(awk -F: '$2 == "memory" { print $3 }' /proc/self/cgroup)
    [ -d "/sys/fs/cgroup/memory$own" ] || own=/ # a container's mount starts at its own cgroup
    cgroup=/sys/fs/cgroup/memory$own/bt-slurm-$$
    if [ -n "$own" ] && mkdir "$cgroup" 2>/dev/null; then
        ln -s "$cgroup" "$folder/cgroup"
    else
        lacks "memory limits, which take root and cgroup v1"
    fi
}

mount_shared() {
    local problem
    for node in "${@:2}"; do
        if ! problem=$("$nfs_client" "$1" "$folder/nfs-$node.pid" 2>&1); then
            rm -f "$folder/nfs-$node.pid"
            lacks "NFS mounts, which take root, FUSE and 'make test-tools' (${problem//$'\n'/; })"
            return
        fi
    done
}

on() {
    [ -e "$folder/nfs-$1.pid" ] || exec "${@:2}"
    exec nsenter --mount --target "$(<"$folder/nfs-$1.pid")" env --chdir="$PWD" "${@:2}"
}

revive() {
    (on "$1" slurmd -f "$SLURM_CONF" -N "$1")
}

start() {
    local nodes=${1:-2} shared=${2:-$folder/shared}
    [ ! -e "$SLURM_CONF" ] || { echo "$folder has held a cluster; use a new one" >&2 && exit 1; }
    umask 022
    mkdir -p "$folder"/{state,logs} "$shared"
    touch "$folder/lacks"
    install "$here/test-task-prolog.sh" "$folder/task-prolog"
    for range in $(awk '/^Cpus_allowed_list/ { gsub(",", " "); $1 = ""; print }' /proc/self/status); do
        seq "${range%-*}" "${range#*-}"
    done >"$folder/cores"
    configure "$nodes" >"$SLURM_CONF"
    # Slurm counts GPUs by their device files, and any device will do.
    ln -s /dev/null "$folder/gpu0" && ln -s /dev/null "$folder/gpu1"
    echo "Name=gpu Type=h100 File=$folder/gpu[0-1]" >"$folder/gres.conf"
    # Nodes with one host name would clash in Open MPI's shared memory.
    printf 'export %s\n' "SLURM_CONF=$SLURM_CONF" "BT_MUNGE_SOCKET=$folder/munge.socket" \
        OMPI_MCA_btl=self,tcp OMPI_MCA_{btl,oob}_tcp_if_include=lo \
        OMPI_MCA_mpi_yield_when_idle=1 >"$folder/environment"

    trap 'echo "the cluster did not start; see $folder/logs" >&2; stop' EXIT
    limit_memory
    mount_shared "$shared" login $(seq -f n%g "$nodes")
    mungekey --create --keyfile="$folder/munge.key"
    munged --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
        --pid-file="$folder/munged.pid" --log-file="$folder/logs/munged.log" \
        --seed-file="$folder/state/munged.seed"
    slurmctld -f "$SLURM_CONF"
    for ((n = 1; n <= nodes; n++)); do
        mkdir -p "$folder/n$n/spool" && mkdir -m 1777 "$folder/n$n/tmp"
        revive "n$n"
    done
    within 60 is_idle "$nodes"
    trap - EXIT
}

kill_with_descendants() {
    local children
    children=$(pgrep -P "$1") || true
    kill -KILL "$1" 2>/dev/null || true
    for child in $children; do kill_with_descendants "$child"; done
}

remove_cgroups() {
    local cgroup
    cgroup=$(readlink "$folder/cgroup") && [ -d "$cgroup" ] || return 0
    find "$cgroup" -name cgroup.procs -exec cat {} + | xargs -r kill -KILL 2>/dev/null || true
    find "$cgroup" -depth -type d -delete 2>/dev/null
}

# An id may have been reused, so a daemon must name this folder, and a job's step work in it.
stop() {
    for pid in $(cat "$folder"/*.pid 2>/dev/null); do
        ! grep -qsF "$folder/" "/proc/$pid/cmdline" || kill -KILL "$pid"
    done
    for pid in $(pgrep -x slurmstepd); do
        [ ! "/proc/$pid/cwd" -ef "$folder/logs" ] || kill_with_descendants "$pid"
    done
    within 30 remove_cgroups
}

"$action" "${@:3}"
