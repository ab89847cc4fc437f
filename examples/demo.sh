#!/usr/bin/env bash
# Submits examples/demo.yaml, follows it, and prints a sample. It uses a coordinator of its own, and
# leaves nothing outside BUILD/demo.
set -euo pipefail
build=${1:-build}
bin=$build/bin folder=$build/demo
BT_HOME=$(realpath -m "$folder/home") BT_CACHE=$(realpath -m "$folder/cache")
export BT_HOME BT_CACHE
unset BT_COORDINATOR

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

finish() {
    # Ctrl-C only detaches from a job, and this one should not outlive the demo.
    "$bin/bt" cancel 1 >/dev/null 2>&1 || true
    "$bin/bt" coordinator stop >/dev/null 2>&1 || true
}

rm -rf "$folder"
trap finish EXIT
show "$bin/bt-submit" examples/demo.yaml --set output="$folder/run" --wait
show "$bin/bt" jobs
show "$bin/bt" generate "$folder/run" --prompt 'The ' --max-tokens 300 --temperature 0.6 --device cpu
