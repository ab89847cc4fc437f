"""A program or script written against a release keeps working."""

import os
import re
import subprocess

import pytest

from tests.compatibility.archive import RELEASES, expected, unpacked
from tests.compatibility.interface import SURFACES
from tests.support.project import ROOT
from tests.support.site import open_site

HEADERS = f"-I{ROOT}/framework/include"
MAY_GROW = {"bt_model_config"}  # the library makes it, and a model only reads it


@pytest.mark.parametrize(
    ("release", "name"), [(each, name) for each in RELEASES for name in expected(each)["interface"]]
)
def test_nothing_that_it_offered_has_gone(release, name, tmp_path):
    with open_site(tmp_path / "site") as site:
        missing = set(expected(release)["interface"][name]) - SURFACES[name](site, ROOT)
    assert sorted(missing) == []


def compile_c(work, text, *options):
    (work.folder / "probe.c").write_text(f"#include <blutrain/blutrain.h>\n{text}")
    env = os.environ | {"CCACHE_DISABLE": "1"}  # it would not write the list of prototypes again
    command = ["cc", "-std=c11", "-Werror", "probe.c", *options]
    subprocess.run(command, cwd=work.folder, env=env, check=True)


@pytest.mark.parametrize("release", RELEASES)
def test_its_functions_keep_their_types_and_its_examples_compile(release):
    with unpacked(release) as work:
        compile_c(work, "", "-Iinclude", "-fsyntax-only", "-aux-info", "prototypes")
        listed = (work.folder / "prototypes").read_text()
        prototypes = re.findall(r"/blutrain/.*\*/ (extern .*;)", listed)
        assert len(prototypes) > 50
        compile_c(work, "\n".join(prototypes), HEADERS, "-fsyntax-only")
        for example in (work.folder / "examples").glob("*.c"):
            compile_c(work, example.read_text(), HEADERS, "-fsyntax-only")


def layout_expressions(headers):
    """Every enum's value, struct's size and member's offset that the headers declare."""
    text = re.sub(r"/\*.*?\*/", "", headers, flags=re.S)
    found = re.findall(r"\bBT_\w+", " ".join(re.findall(r"enum \{(.*?)\}", text, re.S)))
    text = re.sub(r"(?<!typedef )struct \{[^{}]*\}", "int", text)
    for body, name in re.findall(r"typedef struct \{([^{}]*)\} (\w+);", text):
        found += [] if name in MAY_GROW else [f"sizeof({name})"]
        body = re.sub(r"\[\w+\]", "", body)
        found += [f"offsetof({name}, {member})" for member in re.findall(r"(\w+)[,;]", body)]
    return found


@pytest.mark.parametrize("release", RELEASES)
def test_its_enums_and_structs_keep_their_layout(release):
    with unpacked(release) as work:
        headers = "".join(path.read_text() for path in (work.folder / "include").rglob("*.h"))
        # A count that ends an enum grows with it, and so does the newest version.
        expressions = [e for e in layout_expressions(headers) if not re.search("COUNT|VERSION", e)]
        assert len(expressions) > 50
        prints = "".join(f'printf("{e} %lld\\n", (long long){e});' for e in expressions)
        program = f"#include <stddef.h>\n#include <stdio.h>\nint main(void) {{ {prints} }}"
        layouts = []
        for include in ("-Iinclude", HEADERS):
            compile_c(work, program, include, "-o", "probe")
            layouts.append(subprocess.check_output([work.folder / "probe"]).splitlines())
    assert layouts[1] == layouts[0]
