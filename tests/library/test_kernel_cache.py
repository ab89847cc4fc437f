"""Hosts that share one kernel cache."""

import pytest

from tests.support.project import BUILD, VOCAB

# It plays another host, which finishes the same kernels first, and notes their inodes.
RACING_COMPILER = """#!/bin/bash
{compiler} "$@" || exit
for source in "${{@:3}}"; do
    kernel=$(dirname "$source")/$(basename "$source" | cut -d. -f1,2)
    cp "${{source%.mlir}}" "$kernel" && stat --format='%i %n' "$kernel" >>{notes}
done
"""


@pytest.mark.skipif(not (BUILD / "bin/bt-compile").exists(), reason="built without MLIR")
def test_a_kernel_that_another_host_may_be_reading_is_not_replaced(project):
    sizes = {"layers": 1, "width": 32, "heads": 4, "context": 16, "vocab": VOCAB}
    project.spec["model"] = {"library": str(BUILD / "examples/swish.so")} | sizes
    cache, compiler, notes = (project.folder / name for name in ("kernels", "compiler", "notes"))
    compiler.write_text(RACING_COMPILER.format(compiler=BUILD / "bin/bt-compile", notes=notes))
    compiler.chmod(0o755)
    project.env |= {"BT_COMPILER": str(compiler), "BT_KERNEL_CACHE": str(cache)}
    project.train("run")
    kernels = [path for path in cache.iterdir() if path.suffix != ".mlir"]
    assert kernels and len(list(cache.iterdir())) == 2 * len(kernels)
    inodes = {f"{path.stat().st_ino} {path}" for path in kernels}
    assert inodes == set(notes.read_text().splitlines())
