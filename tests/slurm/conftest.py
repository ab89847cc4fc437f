import pytest

from tests.support.cluster import open_cluster


@pytest.fixture
def cluster(request, tmp_path):
    """Each test has its own, with two nodes unless a `nodes` mark says otherwise."""
    mark = request.node.get_closest_marker("nodes")
    with open_cluster(mark.args[0] if mark else 2, tmp_path) as cluster:
        yield cluster


@pytest.fixture
def site(cluster, tmp_path):
    with cluster.open_site(tmp_path / "Zoë's 100%j $(work)") as site:
        yield site
