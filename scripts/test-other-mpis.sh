#!/usr/bin/env bash
# Builds with conda-forge's Open MPI 5 and MPICH, and under each runs the demo and tests/mpi. Each
# build starts as a copy of $BUILD, so only the two files that include mpi.h are compiled again.
# The libraries are kept in $MPI_PREFIXES.
set -euo pipefail
build=${BUILD:-build}
prefixes=$(realpath -m "${MPI_PREFIXES:-$build/mpi}")
python=$(scripts/python-with.sh pytest numpy xxhash yaml)
if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "skipped: Open MPI 5 and MPICH come from conda-forge, which takes micromamba or conda" >&2
    echo "0 passed, 0 failed, 1 skipped"
    exit
fi

for choice in openmpi5:openmpi=5 mpich:mpich; do
    name=${choice%%:*} package=${choice#*:}
    prefix=$prefixes/$name copy=$build/with-$name
    if [ ! -x "$prefix/bin/mpirun" ]; then
        echo "$package will now be installed from conda-forge into $prefix" >&2
        "$conda" create --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "$package"
    fi
    rm -rf "$copy" && mkdir -p "$copy"
    cp -a --reflink=auto "$build"/{obj,generated} "$copy"
    # The prefix's other programs must not take the place of the system's.
    mkdir "$copy/launchers"
    ln -s "$prefix/bin/"{mpirun,mpicc,prted,prterun,hydra_pmi_proxy} "$copy/launchers"
    (
        PATH=$(realpath "$copy/launchers"):$PATH
        export BUILD=$copy OMPI_MCA_mpi_yield_when_idle=1
        echo "== $name"
        make --no-print-directory --silent -j"$(nproc)" BUILD="$copy" programs test-tools >/dev/null
        make --no-print-directory BUILD="$copy" demo | tail -n 8
        read -ra options <<<"${PYTEST_OPTIONS:-}"
        BT_TEST_MPI=$name "$python" -m pytest "${options[@]}" tests/mpi
    )
done
