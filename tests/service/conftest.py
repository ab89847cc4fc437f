import pytest

from tests.support.site import open_site


@pytest.fixture
def site(tmp_path):
    with open_site(tmp_path / "Zoë's $(work) [1]") as site:
        yield site
