"""The kernel cache, and runs on nodes where bt-compile is missing."""

import json
import re

import numpy as np
import pytest

from tests.support.project import BUILD, VOCAB

pytestmark = pytest.mark.skipif(
    not (BUILD / "bin/bt-compile").exists(), reason="built without MLIR"
)


@pytest.fixture
def job(project):
    sizes = {"layers": 2, "width": 32, "heads": 4, "context": 16, "vocab": VOCAB}
    project.spec["model"] = {"library": str(BUILD / "examples/swish.so")} | sizes
    del project.env["BT_KERNEL_CACHE"]
    return project


def without_compiler(job, run, settings=None):
    job.env["BT_COMPILER"] = "absent"
    said = job.train(run, settings).stderr
    del job.env["BT_COMPILER"]
    return said


def dump_for_an_h100(job):
    settings = {"train.device": "cuda", "train.precision": "bf16", "resources.gpu_type": "h100"}
    job.bt("compile", *job.arguments("run", settings), "--dump=dump")


def test_a_run_without_the_compiler_says_so_and_goes_on(job):
    assert without_compiler(job, "bare").count("goes on unfused") == 1
    assert "unfused" not in job.train("fused").stderr
    np.testing.assert_allclose(job.curve("bare", "loss"), job.curve("fused", "loss"), 1e-5)


@pytest.mark.parametrize("settings", [{}, {"parallel.tensor": 2}])
def test_kernels_made_ahead_of_time_give_the_same_bits(job, settings):
    made = json.loads(job.bt("compile", *job.arguments("ahead", settings), "--json").stdout)
    assert made["kernels"] > 0 and made["cache"] == str(job.folder / "cache/kernels")
    assert "unfused" not in without_compiler(job, "ahead", settings)
    job.env["BT_CACHE"] = str(job.folder / "cold")
    job.train("cold", settings)
    np.testing.assert_array_equal(job.curve("ahead", "loss"), job.curve("cold", "loss"))


def test_a_damaged_kernel_is_named(job):
    job.train("first")
    for kernel in (job.folder / "cache/kernels").iterdir():
        kernel.write_text("damaged")
    error = job.train("second", status=1).stderr
    assert "cache/kernels/" in error and "remove it" in error


def test_a_gpu_job_compiles_with_no_gpu_and_dumps_every_pass(job):
    dump_for_an_h100(job)
    kernels = [path.read_bytes() for path in (job.folder / "cache/kernels").glob("*.ptx")]
    assert kernels and all(b".entry kernel" in kernel for kernel in kernels)
    dump = job.folder / "dump"
    traced, generated = (next(dump.glob(f"*learn*{name}.txt")) for name in ("traced", "generated"))
    assert "generated" not in traced.read_text() and "generated" in generated.read_text()
    assert "llvm.func @kernel" in next(dump.glob("*.mlir")).read_text()


def test_a_qk_norm_across_heads_is_one_kernel_each_way(job):
    sizes = {"layers": 1, "width": 256, "heads": 4, "kv_heads": 2, "context": 64, "vocab": VOCAB}
    job.spec["model"] = {"arch": "olmo2", "hidden": 64} | sizes
    dump_for_an_h100(job)
    nodes = next(job.folder.glob("dump/*learn*generated.txt")).read_text().splitlines()
    on_heads = [line.split()[1] for line in nodes if "seq 64, heads" in line.partition("->")[2]]
    assert [name.rpartition(".")[2] for name in on_heads] == [
        *("linear", "generated", "rope", "attention"),
        *("linear_input_gradient", "attention_rope_backward", "generated"),
    ]


def test_mla_copies_its_keys_and_their_gradients_once(job):
    sizes = {"layers": 1, "width": 256, "heads": 4, "context": 64, "vocab": VOCAB}
    heads = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 40}
    job.spec["model"] = {"arch": "deepseek_v3", "hidden": 64} | sizes | heads
    dump_for_an_h100(job)
    graph = next(job.folder.glob("dump/*learn*generated.txt")).read_text()
    assert graph.count("concatenate_slices") == 2 and "heads 4, 1, 32]" not in graph


def test_a_post_norm_adds_the_residual_and_a_blocks_inner_sum_is_not_saved(job):
    sizes = {"layers": 2, "width": 256, "heads": 4, "context": 64, "vocab": VOCAB}
    job.spec["model"] = {"arch": "olmo2", "hidden": 64} | sizes
    dump_for_an_h100(job)
    graph = next(job.folder.glob("dump/*learn*generated.txt")).read_text()
    fused = re.findall(r"^(\w+) +layer\.(\d)\.(\w+)\.post_norm\.norm .*\]\+%", graph, re.M)
    assert fused == [
        *(("forward", layer, part) for layer in "01" for part in ("attention", "ffn")),
        *(("recompute", layer, "attention") for layer in "10"),
    ]


def test_a_row_too_long_for_the_registers_gives_the_unfused_result(job):
    """A GPU kernel then loads its per-column inputs again after each reduction."""
    sizes = {"layers": 1, "width": 32, "heads": 16, "head_dim": 128, "context": 16, "vocab": VOCAB}
    job.spec["model"] = {"arch": "olmo2", "hidden": 64} | sizes
    job.train("fused")
    job.train("unfused", {"train.compile": False})
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(job.curve("fused", key), job.curve("unfused", key), 1e-4)


def test_unaligned_heads_and_mlps_are_padded_for_a_gpu(job):
    sizes = {"layers": 1, "width": 200, "heads": 2, "hidden": 341, "context": 256, "vocab": VOCAB}
    job.spec["model"] = {"arch": "llama"} | sizes
    dump_for_an_h100(job)
    graph = next(job.folder.glob("dump/*learn*generated.txt")).read_text()
    assert re.search(r"linear_gated .*seq 256, ffn 384\]", graph)
    assert "seq 256, ffn 341" not in graph
    assert len(re.findall(r"\.attention(_backward)? .* -> .*, 104\]", graph)) == 2
