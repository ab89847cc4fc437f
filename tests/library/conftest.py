import os
import re
import shutil
import subprocess

import pytest

from tests.support.project import BUILD, ROOT


@pytest.fixture(scope="session")
def outside(tmp_path_factory):
    """BT_TEST_PREFIX names an installation, for a machine that cannot build one."""
    folder = tmp_path_factory.mktemp("outside")
    prefix = os.environ.get("BT_TEST_PREFIX")
    if not prefix:
        prefix = folder / "prefix"
        install = ["make", "-s", "install-library", f"BUILD={BUILD}", f"PREFIX={prefix}"]
        subprocess.run([*install, "-o", BUILD / "lib/libblutrain.so.1"], cwd=ROOT, check=True)
    shutil.copytree(ROOT / "examples/library", folder, dirs_exist_ok=True)

    def build(command):
        """A command as the examples' comments give it."""
        env = os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
        return subprocess.check_output(command, shell=True, cwd=folder, env=env, text=True)

    build(re.search(r"cc .*", (folder / "swish.yaml").read_text())[0])
    for name in ("gated_attention", "label_smoothing", "lion"):
        build(re.search(r"cc .*", (folder / f"{name}.c").read_text())[0])
    return folder, build
