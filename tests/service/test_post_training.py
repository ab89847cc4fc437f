"""LoRA and the post-training objectives as submitted jobs, whose ranks are killed on the way."""

import json

import pytest

from tests.support import post_training
from tests.support.project import Project, wait_for


@pytest.mark.parametrize(
    ("set_up", "name"),
    [
        (post_training.set_up_dpo, "adapter"),
        (post_training.set_up_distill, "mixed"),
        (post_training.set_up_grpo, "penalised"),
    ],
)
@pytest.mark.exhaustive
def test_a_job_that_loses_a_rank_ends_as_an_undisturbed_run(site, set_up, name):
    project = Project(site.folder, "cpu")
    set_up(project, name)
    project.spec["train"]["steps"] = 24
    project.spec |= {"checkpoint": {"every": 2}, "parallel": {"data": 2}}
    (site.folder / "job.yaml").write_text(json.dumps(project.spec))
    job = site.submit("killed", {"train.steps": site.ENDLESS, "optimizer.offload": name == "mixed"})
    wait_for(lambda: len(site.metrics("killed")) >= 5)
    site.kill(site.ranks()[1])
    wait_for(lambda: site.status(job)["attempts"] == 2 and len(site.metrics("killed")) >= 24)
    site.run("cancel", job)
    site.run("train", "job.yaml", settings={"name": "whole"})
    assert site.losses("killed")[:24] == site.losses("whole")
