#!/usr/bin/env bash
# Raises an alert for each flow that a classifier finds harmful, and has a served model explain it.
#
#     NAMES_OF_NEW_CSV_FILES | explain-alerts.sh CLASSIFIER URL [HARMLESS_LABEL]
#
# URL is the one that `bt serve` prints. Each line of output is one of these, with tabs between:
#
#     alert        FILE:LINE  MILLISECONDS  queued|dropped  LABEL
#     explanation  FILE:LINE  MILLISECONDS  TEXT
#     unexplained  FILE:LINE  MILLISECONDS  CAUSE
#
# The time counts from when the file's name was read. Detection never waits for the explainer: the
# queue is a ring of QUEUE files, and an alert that finds its place taken goes unexplained.
set -uo pipefail
usage="usage: explain-alerts.sh CLASSIFIER URL [HARMLESS_LABEL], with files' names as input"
classifier=${1:?$usage} url=${2:?$usage} harmless=${3:-normal} places=${QUEUE:-8}
key_file=${KEY_FILE:-${BT_HOME:-${XDG_STATE_HOME:-$HOME/.local/state}/blutrain}/serve.key}
queue=$(mktemp -d)
trap 'rm -rf "$queue"' EXIT
touch "$queue/open"
# In a file, since a command line is there for all to see.
[ ! -r "$key_file" ] || echo "Authorization: Bearer $(<"$key_file")" >"$queue/open"

report() { # KIND PLACE START TEXT
    local now=${EPOCHREALTIME/[.,]/}
    printf '%s\t%s\t%d.%d\t%s\n' "$1" "$2" $(((now - $3) / 1000)) $(((now - $3) / 100 % 10)) "$4"
}

ask() { # FILE LINE LABEL
    jq -n --arg label_ "$3" --arg names "$(head -n 1 <"$1")" --arg row "$(sed "$2!d;q" <"$1")" '
        ([$names, $row | split(",")] | transpose | map(select(.[1] != "0") | join("="))) as $cells
        | {temperature: 0, max_tokens: 60, messages: [{role: "user", content: (
            "A detector classed this network flow as \"\($label_)\": \($cells | join(", ")). "
            + "In two sentences, what does that mean and what should be checked?")}]}' |
        curl --silent --show-error --noproxy '*' --max-time 120 --header @"$queue/open" \
            --data-binary @- "$url/chat/completions" |
        jq -r '.choices[0].message.content // error(.error.message) | gsub("[[:cntrl:]]+"; " ")'
}

explain() {
    local next=0 start line label file text
    renice -n 19 -p $BASHPID >/dev/null
    while [ -e "$queue/open" ]; do
        if IFS=$'\t' read -r start line label file 2>/dev/null <"$queue/$next"; then
            text=$(ask "$file" "$line" "$label" 2>&1) && kind=explanation || kind=unexplained
            report "$kind" "$file:$line" "$start" "${text//$'\n'/ }"
            rm -f "$queue/$next"
            next=$(((next + 1) % places))
        elif [ -e "$queue/ended" ] && [ ! -e "$queue/$next" ]; then
            return
        else
            sleep 0.05
        fi
    done
}

detect() {
    local next=0 start line label file fate
    while IFS= read -r file; do
        start=${EPOCHREALTIME/[.,]/}
        while IFS= read -r label; do
            line=${label%%,*} label=${label#*,} label=${label%,*} fate=dropped
            [[ $line != line && $label != "$harmless" ]] || continue
            if [ ! -e "$queue/$next" ]; then
                printf '%s\t%s\t%s\t%s\n' "$start" "$line" "$label" "$file" >"$queue/$next"
                next=$(((next + 1) % places)) fate=queued
            fi
            report alert "$file:$line" "$start" "$fate"$'\t'"$label"
        done < <(bt predict "$classifier" "$file" --device cpu --batch 32)
    done
}

explain </dev/null &
explainer=$!
detect
touch "$queue/ended"
wait $explainer
