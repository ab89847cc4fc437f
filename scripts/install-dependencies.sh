#!/usr/bin/env bash
# Installs what is missing for each named purpose, on Debian or Ubuntu, and says so first.
#
#     install-dependencies.sh build|compiler|parquet|test|dashboards|lint|peers|bench...
#
# System packages come from apt. Python tools that Debian lacks go into $BUILD/venv.
set -euo pipefail
build=${BUILD:-build}
read -ra compiler <<<"${CC:-cc}"
packages=()
python_tools=()

# want PACKAGE CHECK...: a library that a site provides in another way is left alone.
want() {
    "${@:2}" >/dev/null 2>&1 || packages+=("$1")
}

want_library() {
    want "$1" pkg-config --exists "$2"
}

# Before its first update, apt knows of no package that can be fetched, so it may have any.
apt_lacks() {
    ! command -v apt-cache >/dev/null || { apt-cache show hello && ! apt-cache show "$1"; } &>/dev/null
}

has_python_with() {
    "$(dirname "$0")/python-with.sh" "$@"
}

for purpose in "$@"; do
    case $purpose in
    build)
        want build-essential command -v "${compiler[0]}"
        want pkg-config command -v pkg-config
        want openmpi-bin command -v mpirun
        want libopenmpi-dev env OMPI_CC="${compiler[0]}" MPICH_CC="${compiler[0]}" \
            "${MPICC:-mpicc}" -fsyntax-only -include mpi.h -x c /dev/null
        want protobuf-c-compiler command -v protoc-c
        want libcsv-dev "${compiler[@]}" -fsyntax-only -include csv.h -x c /dev/null
        want_library libjansson-dev jansson
        want_library libjson-c-dev json-c
        want_library libmicrohttpd-dev libmicrohttpd
        [ -n "${CHART_JS+set}" ] || want libjs-chart.js test -e /usr/share/javascript/chart.js/chart.min.js
        want_library libpcre2-dev libpcre2-8
        want_library libprotobuf-c-dev libprotobuf-c
        want_library libsqlite3-dev sqlite3
        want_library libutf8proc-dev libutf8proc
        want_library libxxhash-dev libxxhash
        want_library libyaml-dev yaml-0.1
        want_library libzmq3-dev libzmq
        want_library libzstd-dev libzstd
        want_library zlib1g-dev zlib
        ;;
    compiler)
        # It is optional, and releases before Debian 12 and Ubuntu 24.04 do not have it.
        if [ -z "${MLIR_HOME+set}" ] && ! apt_lacks libmlir-19-dev; then
            want libmlir-19-dev test -e /usr/lib/llvm-19/lib/libMLIRCAPIIR.a
            want llvm-19-dev test -e /usr/lib/llvm-19/include/llvm-c/Core.h
        fi
        ;;
    parquet)
        # DuckDB is optional, and Debian 12 does not have it.
        duckdb=$build/lib/blutrain/duckdb
        conda=$(command -v micromamba || command -v conda || true)
        if [ -n "$conda" ] && [ -z "${BT_DUCKDB+set}" ] && [ ! -e "$duckdb/lib/libduckdb.so" ] &&
            [ ! -e "${DEPENDENCIES:-$duckdb}/lib/libduckdb.so" ]; then
            echo "DuckDB, which reads Parquet, will now be installed from conda-forge into $duckdb" >&2
            "$conda" create --quiet --yes --prefix "$(realpath -m "$duckdb")" --override-channels \
                --channel conda-forge 'libduckdb>=1.5' >/dev/null ||
                echo "That failed, so Parquet files will be refused." >&2
        fi
        ;;
    test)
        want_library libcmocka-dev cmocka
        has_python_with pytest numpy xxhash yaml >/dev/null 2>&1 ||
            packages+=(python3-pytest python3-numpy python3-xxhash python3-yaml)
        # Tests start a cluster of their own, in a temporary folder.
        want slurmctld env PATH="$PATH:/usr/sbin" which slurmctld
        want slurmd env PATH="$PATH:/usr/sbin" which slurmd
        want munge env PATH="$PATH:/usr/sbin" which munged
        want slurm-client command -v sbatch
        want zstd command -v zstd
        want curl command -v curl
        want jq command -v jq
        want procps command -v pgrep
        want_library libpmix-dev pmix
        want_library libfuse3-dev fuse3
        ;;
    dashboards)
        want chromium command -v "${CHROMIUM:-chromium}"
        want prometheus command -v prometheus promtool
        has_python_with playwright tensorboard openai pytest numpy xxhash yaml >/dev/null 2>&1 ||
            python_tools+=(playwright tensorboard openai pytest numpy xxhash pyyaml)
        ;;
    lint)
        # Each release of clang-format lays code out a little differently, so one is named.
        want clang-tidy command -v clang-tidy
        want_library libcmocka-dev cmocka
        want_library libfuse3-dev fuse3
        [ -x "$build/venv/bin/clang-format" ] || python_tools+=(clang-format==14.0.6)
        [ -x "$build/venv/bin/ruff" ] || python_tools+=('ruff==0.14.*')
        [ -x "$build/venv/bin/mypy" ] || python_tools+=('mypy==1.18.*')
        ;;
    peers)
        has_python_with torch transformers trl peft ml_dtypes sklearn pyarrow lm_eval tenacity pytest numpy xxhash yaml >/dev/null 2>&1 ||
            python_tools+=(torch transformers trl peft ml_dtypes scikit-learn pyarrow 'lm-eval[api]' pytest numpy xxhash pyyaml)
        ;;
    bench)
        want libopenblas0-openmp sh -c '/sbin/ldconfig -p | grep -q libopenblas.so.0'
        has_python_with torch torchao transformers trl peft pyarrow pytest numpy xxhash yaml >/dev/null 2>&1 ||
            python_tools+=(torch torchao transformers trl peft pyarrow pytest numpy xxhash pyyaml)
        ;;
    *)
        echo "unknown purpose '$purpose': use build, compiler, parquet, test, dashboards, lint, peers or bench" >&2
        exit 2
        ;;
    esac
done
[ ${#python_tools[@]} -eq 0 ] || want python3-venv python3 -c 'import ensurepip'

if [ ${#packages[@]} -gt 0 ]; then
    echo "These packages are missing, and will now be installed with apt: ${packages[*]}" >&2
    as_root=()
    [ "$(id -u)" -eq 0 ] || as_root=(sudo)
    if ! command -v apt-get >/dev/null || ! command -v "${as_root[0]:-true}" >/dev/null; then
        echo "That needs apt-get, and root or sudo: install them in another way, and try again." >&2
        exit 1
    fi
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "${packages[@]}" >/dev/null
    # Debian starts the daemons that it installs, and the tests need none of them.
    for daemon in munge prometheus slurmctld slurmd; do
        if [[ " ${packages[*]} " == *" $daemon "* && -d /run/systemd/system ]]; then
            "${as_root[@]}" systemctl disable --now --quiet "$daemon"
        fi
    done
fi

if [ ${#python_tools[@]} -gt 0 ]; then
    echo "These will now be installed with pip into $build/venv: ${python_tools[*]}" >&2
    [ -x "$build/venv/bin/pip" ] || python3 -m venv "$build/venv"
    "$build/venv/bin/pip" install --quiet --disable-pip-version-check "${python_tools[@]}"
fi
