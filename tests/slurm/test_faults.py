"""Whatever dies, a job ends with the bits of an undisturbed run."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.slurm import faults
from tests.support.cluster import open_cluster
from tests.support.project import wait_for


def outlast_a_time_limit_alone(folder):
    """Slurm's shortest limit is a minute. Most of the first is slept away before training."""
    setup = '["test -e slept || sleep 35", "touch slept"]'
    settings = {"resources.time": "1m", "resources.sbatch_args": "[--no-requeue]"}
    with open_cluster() as cluster, cluster.open_site(folder) as site:
        victim = faults.Victim(site, cluster, "alone", 2, settings | {"resources.setup": setup})
        site.kill_coordinator()
        wait_for(lambda: "going on as Slurm job" in victim.log())
        victim.await_progress(2)
        victim.suffer(faults.kill_rank)
        log = victim.log()
        site.run("coordinator", "status", status=1)
        victim.assert_ends_as_undisturbed()
        return log


@pytest.fixture(scope="module", autouse=True)
def alone(tmp_path_factory):
    """It mostly waits, so it runs beside the other test."""
    with ThreadPoolExecutor() as pool:
        yield pool.submit(outlast_a_time_limit_alone, tmp_path_factory.mktemp("alone") / "site")


@pytest.mark.nodes(faults.NODES)
def test_one_round_of_every_fault(site, cluster):
    faults.run_round(site, cluster, seed=1)


def test_a_time_limit_and_a_dead_rank_with_no_coordinator(alone):
    log = alone.result()
    assert "stopped after step" in log and "TIME LIMIT" not in log
