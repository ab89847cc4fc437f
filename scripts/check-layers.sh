#!/usr/bin/env bash
# Includes point one way. Each line names a part, and the parts that it may include besides itself.
set -euo pipefail
declare -A may_include=(
    [kernels]=""
    [framework/include]="blutrain"
    [framework/base]="blutrain"
    [framework/spec]="base"
    [framework/data]="base"
    [framework/device]="base kernels"
    [framework/tensor]="blutrain base kernels device"
    [framework/comm]="base kernels device"
    [framework/graph]="blutrain base kernels tensor"
    [framework/ops]="blutrain base kernels tensor comm graph"
    [framework/runtime]="blutrain base tensor comm graph ops"
    [framework/parallel]="blutrain base comm graph ops"
    [framework/compiler]="base comm graph ops runtime parallel"
    [framework/nn]="blutrain"
    [framework/models]="blutrain"
    [framework/optim]="blutrain"
    [framework/train]="blutrain base kernels spec data device tensor comm graph ops runtime parallel compiler"
    [framework/planner]="base kernels spec data device comm train"
    [framework/infer]="base spec data kernels graph ops compiler train"
    [proto]="base"
    [coordinator]="base spec proto"
    [worker]="base spec data device comm runtime train planner infer proto"
)

status=0
for part in kernels framework/* proto coordinator worker; do
    allowed=" ${may_include[$part]?is not listed in $0} ${part##*/} "
    while IFS=: read -r file line included; do
        if [[ $allowed != *" ${included#*\"} "* ]]; then
            echo "$file:$line: $part may not include ${included#*\"}/" >&2
            status=1
        fi
    done < <(grep -rnoP '^#include "\w+(?=/)' "$part")
done
exit $status
