"""An installed package, and one coordinator for several accounts. Changing account takes root."""

import contextlib
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.page import Dashboard
from tests.support.project import BUILD, ROOT, wait_for

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other accounts")

HOST, CLIENT, OTHER_CLIENT, STRANGER = "daemon", "nobody", "bin", "sys"


@pytest.fixture(scope="module")
def installed():
    """The unpacked .deb, in a folder that every account can enter."""
    if not shutil.which("dpkg-shlibdeps"):
        pytest.skip("making the package takes Debian's tools")
    with tempfile.TemporaryDirectory(prefix="bt-deb-", dir="/tmp") as name:
        folder = Path(name)
        variables = [f"BUILD={os.path.relpath(BUILD, ROOT)}", "NVCC=", f"DEB_FOLDER={folder}"]
        subprocess.run(["make", "--silent", "deb", *variables], cwd=ROOT, check=True)
        subprocess.run(["dpkg-deb", "--extract", next(folder.glob("*.deb")), folder], check=True)
        folder.chmod(0o755)
        yield folder / "usr"


@pytest.fixture
def accounts(cluster, installed):
    with contextlib.ExitStack() as stack:
        sites = {}
        for name in (HOST, CLIENT, OTHER_CLIENT, STRANGER):
            site = sites[name] = stack.enter_context(cluster.open_site(cluster.folder / name))
            site.bin, account = installed / "bin", pwd.getpwnam(name)
            site.options = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
            site.environment |= {"HOME": str(site.folder), "PATH": f"{site.bin}:/usr/bin:/bin"}
            for folder in (site.folder, Path(site.environment["BT_SOCKETS"])):
                os.chown(folder, account.pw_uid, account.pw_gid)
                folder.chmod(0o700)
        yield sites


def share(accounts, way):
    host = accounts[HOST]
    host.folder.chmod(0o755)
    socket = host.folder / "shared"
    settings = f"coordinator: {{socket: {socket}, allow: [{CLIENT}, {OTHER_CLIENT}]}}"
    (host.folder / "config.yaml").write_text(settings)
    started = host.json("coordinator", "start")
    for name in (CLIENT, OTHER_CLIENT, STRANGER):
        address = f"ipc://{socket}" if way == "socket" else started["network_address"]
        accounts[name].environment["BT_COORDINATOR"] = address
    return started


def test_an_account_without_root_trains_from_the_package(accounts, installed):
    job = accounts[CLIENT].json("submit", "job.yaml", "--wait", settings={"resources.nodes": 2})
    assert (job["owner"], job["launcher"], job["step"]) == (CLIENT, "slurm", 12)
    assert str(ROOT) not in (Path(job["folder"]) / "batch.sh").read_text()
    assert (installed / "share/blutrain/slurm/many-nodes.sbatch").exists()


@pytest.mark.parametrize("way", ["socket", "munge"])
def test_a_remote_clients_job_runs_as_its_owner_who_alone_controls_it(accounts, cluster, way):
    started, client = share(accounts, way), accounts[CLIENT]
    client.environment["PASSWORD"] = "swordfish"
    job = client.submit_endless("job")
    assert cluster.ask(client.status(job)["slurm_id"], "UserName") == CLIENT
    assert b"swordfish" not in (accounts[HOST].home / "jobs.sqlite").read_bytes()
    for name in (HOST, OTHER_CLIENT):
        assert accounts[name].status(job)["owner"] == CLIENT
        assert f"belongs to {CLIENT}" in accounts[name].run("cancel", job, status=2).stderr
    assert "only its own account" in client.run("coordinator", "stop", status=2).stderr
    local = client.run("submit", "job.yaml", settings={"resources.launcher": "local"}, status=2)
    assert "only for its own account" in local.stderr

    hosts_page, clients_page = Dashboard(accounts[HOST]), Dashboard(client)
    assert clients_page.token == hosts_page.addresses["metrics_token"]
    assert "spec" not in hosts_page.json(f"api/runs/{job}")
    hosts_page.fetch(f"api/runs/{job}/log", status=403)
    hosts_page.fetch(f"api/runs/{job}/cancel", "POST", status=403)
    own_page = Dashboard(client, "runs/job")
    assert own_page.json(f"api/runs/{own_page.runs}/curves")["last_step"] > 0

    stranger = accounts[STRANGER]
    for command in (["jobs"], ["dashboard"], ["submit", "job.yaml"], ["cancel", job]):
        assert f"{STRANGER} may not use" in stranger.run(*command, status=2).stderr
    stranger.environment["BT_COORDINATOR"] = started["address"]
    assert "no coordinator listens that you can reach" in stranger.run("jobs", status=2).stderr

    steps = client.json("pause", job)["step"] + 2
    assert client.json("resume", job, "--wait", settings={"train.steps": steps})["step"] == steps


def test_a_remote_clients_jobs_are_found_again_after_a_restart(accounts, cluster):
    share(accounts, "socket")
    host, client = accounts[HOST], accounts[CLIENT]
    held = {"resources.sbatch_args": "[--hold]"}
    first, second = client.submit("first", held), client.submit("second", held)
    host.kill_coordinator()
    cluster.run("scontrol", "release", 1)
    wait_for(lambda: cluster.ask(1, "State") == "COMPLETED")
    host.run("coordinator", "start")
    client.reach(first, "succeeded")
    assert client.json("cancel", second)["state"] == "cancelled"
    assert cluster.ask(2, "State") == "CANCELLED"
