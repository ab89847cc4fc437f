"""Runs the cmocka programs: tests/FOLDER/test_NAME.c is built as tests/FOLDER_NAME."""

import subprocess

import pytest

from tests.support.project import BUILD, ROOT

SOURCES = sorted(ROOT.glob("tests/*/test_*.c"))
PROGRAMS = [f"{path.parent.name}_{path.stem.removeprefix('test_')}" for path in SOURCES]


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "ops_cuda"])
def test_c_program(name):
    subprocess.run([BUILD / "tests" / name], cwd=ROOT, check=True, timeout=900)
