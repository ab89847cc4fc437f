#!/usr/bin/env bash
# Includes point one way. Each line names a part, and the parts that it may include besides itself.
set -euo pipefail
declare -A may_include=(
    [kernels]=""
    [framework/include]="blutrain"
    [framework/base]="blutrain"
    [framework/spec]="blutrain base models objectives optim tokenizer" # their .def lists alone
    [framework/tokenizer]="base"
    [framework/tabular]="base"
    [framework/data]="base tokenizer tabular"
    [framework/device]="base kernels"
    [framework/tensor]="blutrain base kernels device"
    [framework/comm]="base kernels device"
    [framework/graph]="blutrain base kernels tensor"
    [framework/ops]="blutrain base kernels tensor comm graph"
    [framework/runtime]="blutrain base tensor comm graph ops"
    [framework/codegen]="base graph ops runtime"
    [framework/passes]="blutrain base kernels comm graph ops runtime codegen"
    [framework/nn]="blutrain"
    [framework/models]="blutrain nn"
    [framework/objectives]="blutrain"
    [framework/optim]="blutrain"
    [framework/state]="blutrain base kernels device tensor comm graph passes spec ops runtime"
    [framework/io]="blutrain base kernels spec tokenizer tabular device tensor comm graph state"
    [framework/train]="blutrain base kernels spec tokenizer tabular data device tensor comm graph ops runtime passes state io infer"
    [framework/planner]="base kernels spec tokenizer data device comm graph ops passes state train"
    [framework/infer]="base spec tokenizer tabular data kernels graph ops passes state io"
    [proto]="base"
    [coordinator]="base spec proto"
    [worker]="base spec tokenizer tabular data device comm runtime state io train planner infer proto"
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

# Within these parts, a folder may include only those before it. The part's own files come first,
# but for its main.c, which may include any.
declare -A order=(
    [coordinator]="job launchers supervisor web daemon cli"
    [worker]="serve rank tools"
)

for part in "${!order[@]}"; do
    for folder in "$part"/*/; do
        if [[ " ${order[$part]} " != *" $(basename "$folder") "* ]]; then
            echo "$folder is not listed in $0" >&2
            status=1
        fi
    done
    while IFS=: read -r file line included; do
        inner=${file#*/}
        before=" ${order[$part]} "
        [[ $inner == */* ]] && before="${before%% "${inner%%/*}" *} ${inner%%/*} " || before=""
        if [[ $inner != main.c && $before != *" ${included##*/} "* ]]; then
            echo "$file:$line: ${file%/*} may not include ${included#*\"}/" >&2
            status=1
        fi
    done < <(grep -rnoP "^#include \"$part/\w+(?=/)" "$part")
done

# No files include one another in a circle. A source and its header count as one module.
module_edges() {
    grep -rHoP '^#include "\K[^"]+' --include='*.[ch]' --include='*.cu' --include='*.cuh' \
        kernels framework proto coordinator worker |
        sed -E 's#^framework/(include/)?##; s#\.\w+:# #; s#\.\w+$##'
}

if ! circles=$(module_edges | tsort 2>&1 >/dev/null); then
    sed -E 's/.*contains a loop:/these include one another in a circle:/; s/^tsort: /  /' \
        <<<"$circles" >&2
    status=1
fi

# These parts serve any model, so they name none: no family's first word, as "qwen" of qwen3_moe.
# The MoE and library families are named for concepts that any model may use.
families=$(grep -oP '^BT_FAMILY\(\K[a-z]+' framework/models/registry.def | grep -vxE 'moe|library')
if grep -rniE "(^|[^a-z])($(paste -sd'|' <<<"$families"))" framework/{spec,state,io,train} >&2; then
    echo "spec/, state/, io/ and train/ may name no model: that belongs in its family's file" >&2
    status=1
fi
exit $status
