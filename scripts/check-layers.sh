#!/usr/bin/env bash
# Includes point one way. Each line names a part, and the parts that it may include besides itself.
set -euo pipefail
declare -A may_include=(
    [kernels]=""
    [framework/include]="blutrain"
    [framework/base]="blutrain"
    [framework/spec]="base"
    [framework/tokenizer]="base"
    [framework/tabular]="base"
    [framework/data]="base tokenizer tabular"
    [framework/device]="base kernels"
    [framework/tensor]="blutrain base kernels device"
    [framework/comm]="base kernels device"
    [framework/graph]="blutrain base kernels tensor"
    [framework/ops]="blutrain base kernels tensor comm graph"
    [framework/runtime]="blutrain base tensor comm graph ops"
    [framework/codegen]="base graph ops runtime passes"
    [framework/passes]="blutrain base kernels comm graph ops runtime codegen io train"
    [framework/nn]="blutrain"
    [framework/models]="blutrain"
    [framework/optim]="blutrain"
    [framework/state]="blutrain base kernels device tensor comm graph passes spec ops runtime"
    [framework/io]="blutrain base kernels spec tokenizer data device tensor comm graph state train"
    [framework/train]="blutrain base kernels spec tokenizer tabular data device tensor comm graph ops runtime passes state io"
    [framework/planner]="base kernels spec tokenizer data device comm train"
    [framework/infer]="base spec tokenizer data kernels graph ops passes state io train"
    [proto]="base"
    [coordinator]="base spec proto"
    [worker]="base spec tokenizer tabular data device comm runtime io train planner infer proto"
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
