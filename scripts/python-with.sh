#!/usr/bin/env bash
# Prints the first Python that has all the named modules. $PYTHON is tried first.
probe='import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))'
for python in ${PYTHON:+"$PYTHON"} python3 /usr/bin/python3 "${BUILD:-build}/venv/bin/python"; do
    if "$python" -c "$probe" "$@" 2>/dev/null; then
        echo "$python"
        exit 0
    fi
done
echo "no Python has these modules: $*" >&2
exit 1
