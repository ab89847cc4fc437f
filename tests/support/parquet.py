"""Parquet files written by DuckDB, in a process of its own. tests/peers has those of PyArrow."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import BUILD

DUCKDB = Path(os.environ.get("BT_DUCKDB", BUILD / "lib/blutrain/duckdb/lib/libduckdb.so"))
RUN_QUERY = """
import ctypes, sys
duckdb, database, connection = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p(), ctypes.c_void_p()
duckdb.duckdb_open(None, ctypes.byref(database))
duckdb.duckdb_connect(database, ctypes.byref(connection))
sys.exit(duckdb.duckdb_query(connection, sys.argv[2].encode(), None))
"""


def write_parquet(path, rows):
    """Returns the path of the same rows as JSON Lines."""
    if not DUCKDB.exists():
        pytest.skip("DuckDB is not installed")
    source = path.with_name("source.jsonl")
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = "(FORMAT parquet, ROW_GROUP_SIZE 2048)"
    query = f"COPY (FROM read_json('source.jsonl')) TO '{path.name}' {options}"
    subprocess.run([sys.executable, "-c", RUN_QUERY, DUCKDB, query], cwd=path.parent, check=True)
    return source
