"""A release's record: NAME.tar.xz has the files that it wrote, with its headers and examples, and
NAME.json what it made of them."""

import contextlib
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from tests.compatibility.stored import Workspace

FOLDER = Path(__file__).parent / "releases"
RELEASES = sorted(path.stem for path in FOLDER.glob("*.json"))

# Stored specs, records and the job database hold absolute paths. Another folder's name of the same
# length can replace this one byte for byte, without knowing any of their formats.
RECORDED_ROOT = Path("/tmp/bt-release-00000000")


def expected(release):
    return json.loads((FOLDER / f"{release}.json").read_text())


@contextlib.contextmanager
def unpacked(release):
    """Checkpoints have checksums, and stay exactly as they were written."""
    folder = Path(tempfile.mkdtemp(prefix="bt-release-", dir="/tmp"))
    assert len(str(folder)) == len(str(RECORDED_ROOT))
    try:
        with tarfile.open(FOLDER / f"{release}.tar.xz") as archive:
            for member in archive:
                path = folder / member.name
                if member.isdir():
                    path.mkdir(member.mode)
                    continue
                content = archive.extractfile(member).read()
                if "checkpoints" not in path.parts:
                    content = content.replace(bytes(RECORDED_ROOT), bytes(folder))
                path.write_bytes(content)
                path.chmod(member.mode)
                os.utime(path, (member.mtime, member.mtime))
        yield Workspace(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
