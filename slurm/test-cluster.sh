#!/usr/bin/env bash
# A real Slurm cluster to throw away. It lives in one folder, listens on 127.0.0.1 alone, and needs
# no root. Its nodes n1, n2, ... are all this machine, and the partition `urgent` pre-empts `main`.
#
#     test-cluster.sh start FOLDER [NODES]    then: . FOLDER/environment
#     test-cluster.sh revive FOLDER NODE      starts a node's slurmd again
#     test-cluster.sh stop FOLDER             ends its daemons and its jobs
#
# munged wants FOLDER's path short, open to all, and writable by its owner alone.
set -euo pipefail
PATH=$PATH:/usr/sbin
action=${1:-} folder=$(realpath -m "${2:-}" 2>/dev/null || true)
if [[ ! $action =~ ^(start|revive|stop)$ || ! $folder =~ ^[A-Za-z0-9/._-]{2,60}$ ]]; then
    sed -n '2,9s/^# \?//p' "$0" >&2
    exit 2
fi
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
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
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
            "CPUs=8 RealMemory=4096 Gres=gpu:h100:2"
    done
    echo "PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=10"
    echo "PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF"
}

is_idle() {
    [ "$(sinfo --noheader --partition=main --format='%D %t' 2>/dev/null)" = "$1 idle" ]
}

revive() {
    slurmd -f "$SLURM_CONF" -N "$1"
}

start() {
    local nodes=${1:-2}
    [ ! -e "$SLURM_CONF" ] || { echo "$folder has held a cluster; use a new one" >&2 && exit 1; }
    umask 022
    mkdir -p "$folder"/{state,logs}
    configure "$nodes" >"$SLURM_CONF"
    # Slurm counts GPUs by their device files, and any device will do.
    ln -s /dev/null "$folder/gpu0" && ln -s /dev/null "$folder/gpu1"
    echo "Name=gpu Type=h100 File=$folder/gpu[0-1]" >"$folder/gres.conf"
    # Nodes with one host name would clash in Open MPI's shared memory.
    printf 'export %s\n' "SLURM_CONF=$SLURM_CONF" "BT_MUNGE_SOCKET=$folder/munge.socket" \
        OMPI_MCA_btl=self,tcp OMPI_MCA_{btl,oob}_tcp_if_include=lo \
        OMPI_MCA_mpi_yield_when_idle=1 >"$folder/environment"

    trap 'echo "the cluster did not start; see $folder/logs" >&2; stop' EXIT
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

# An id may have been reused, so a daemon must name this folder, and a job's step work in it.
stop() {
    for pid in $(cat "$folder"/*.pid 2>/dev/null); do
        ! grep -qsF "$folder/" "/proc/$pid/cmdline" || kill -KILL "$pid"
    done
    for pid in $(pgrep -x slurmstepd); do
        [ ! "/proc/$pid/cwd" -ef "$folder/logs" ] || kill_with_descendants "$pid"
    done
}

"$action" "${@:3}"
