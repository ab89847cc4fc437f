"""Records a release for the compatibility tests, from a checkout of it in which `make` has run:

    BUILD=CHECKOUT/build python3 -m tests.compatibility.record NAME

It needs user namespaces, which give the files a made-up host name and account."""

import getpass
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.compatibility import interface, stored
from tests.compatibility.archive import FOLDER, RECORDED_ROOT, unpacked
from tests.support.project import BUILD, ROOT
from tests.support.site import open_site

HOST, UID = "login1", 4242
SOURCE = BUILD.parent
# The lease holds private keys, and the rest is made again.
LEFT_OUT = {"cache", "sockets", "swish.so", "home/leases", "home/coordinator.log"}


def write_files():
    socket.sethostname(HOST)
    shutil.copytree(SOURCE / "framework/include", RECORDED_ROOT / "include")
    shutil.copytree(SOURCE / "examples/library", RECORDED_ROOT / "examples")
    work = stored.Workspace(RECORDED_ROOT)
    work.env["PATH"] = os.defpath
    stored.write(work)


def anonymous(member):
    if member.name in LEFT_OUT or member.name.startswith("."):
        return None
    # A short host name occurs by chance in weights and in a vocabulary.
    if member.isfile() and not member.name.endswith((".safetensors", "tokenizer.json")):
        content = member.name.encode() + (RECORDED_ROOT / member.name).read_bytes()
        for word in (SOURCE, ROOT, Path.home(), socket.gethostname(), getpass.getuser()):
            found = re.search(rb"(?<!\w)%s\b" % re.escape(str(word).encode()), content)
            assert not found, f"{member.name} names {word}"
    member.uid = member.gid = UID
    member.uname = member.gname = ""
    return member


def write_archive(name):
    RECORDED_ROOT.mkdir()
    try:
        unshare = ["unshare", f"--map-user={UID}", f"--map-group={UID}", "--keep-caps", "--uts"]
        subprocess.run([*unshare, sys.executable, "-m", __spec__.name, "--files"], check=True)
        with tarfile.open(FOLDER / f"{name}.tar.xz", "w:xz") as archive:
            for path in sorted(RECORDED_ROOT.iterdir()):
                archive.add(path, path.name, filter=anonymous)
    finally:
        shutil.rmtree(RECORDED_ROOT)


def record(name):
    write_archive(name)
    result = {"stored": {}, "interface": {}}
    for key, observe in stored.OBSERVATIONS.items():
        with unpacked(name) as work:
            result["stored"][key] = observe(work)
    for key, collect in interface.SURFACES.items():
        with tempfile.TemporaryDirectory() as folder, open_site(Path(folder) / "site") as site:
            result["interface"][key] = sorted(collect(site, SOURCE))
    (FOLDER / f"{name}.json").write_text(json.dumps(result, indent=0) + "\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["--files"]:
        write_files()
    else:
        record(*sys.argv[1:])
