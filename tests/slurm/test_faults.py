"""Whatever dies, a job ends with the bits of an undisturbed run."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.slurm import faults
from tests.support.cluster import open_cluster
from tests.support.project import wait_for

pytestmark = pytest.mark.exhaustive


def outlast_a_time_limit_alone(folder):
    """Slurm's shortest limit is a minute. Most of the first is slept away before training."""
    setup = '["test -e slept || sleep 35", "touch slept"]'
    settings = {"resources.time": "1m", "resources.sbatch_args": "[--no-requeue]"}
    with open_cluster(2, folder.parent) as cluster, cluster.open_site(folder) as site:
        victim = faults.Victim(site, cluster, "alone", 2, settings | {"resources.setup": setup})
        site.kill_coordinator()
        wait_for(lambda: "going on as Slurm job" in victim.log())
        victim.await_progress(2)
        victim.suffer(faults.kill_rank)
        log = victim.log()
        site.run("coordinator", "status", status=1)
        victim.assert_ends_as_undisturbed()
        return log


def outlast_a_node_that_slurm_still_trusts(folder):
    """The job has one retry, which the launch on the dead node must not use up."""
    with open_cluster(faults.NODES, folder.parent) as cluster, cluster.open_site(folder) as site:
        victim = faults.Victim(site, cluster, "early", 3, {"recovery.retries": 1})
        cluster.kill_node("n2")
        site.kill(victim.ranks()[0])
        wait_for(lambda: "attempt 2: n2 started none of its ranks" in victim.log())
        cluster.declare_down("n2")
        victim.await_progress(3)
        nodes = victim.nodes()
        victim.assert_ends_as_undisturbed()
        return nodes


@pytest.fixture(scope="module", autouse=True)
def aside(tmp_path_factory):
    """They mostly wait, so they run beside the first test."""
    stories = [outlast_a_time_limit_alone, outlast_a_node_that_slurm_still_trusts]
    with ThreadPoolExecutor() as pool:
        yield {s: pool.submit(s, tmp_path_factory.mktemp("aside") / "site") for s in stories}


@pytest.mark.nodes(faults.NODES)
def test_one_round_of_every_fault(site, cluster):
    faults.run_round(site, cluster, seed=1)


def test_a_time_limit_and_a_dead_rank_with_no_coordinator(aside):
    log = aside[outlast_a_time_limit_alone].result()
    assert "stopped after step" in log and "TIME LIMIT" not in log


def test_a_dead_node_that_slurm_has_not_yet_noticed(aside):
    assert aside[outlast_a_node_that_slurm_still_trusts].result() == ["n1", "n3"]
