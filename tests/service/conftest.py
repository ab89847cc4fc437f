import signal

import pytest

from tests.support.site import open_site


@pytest.fixture
def site(tmp_path):
    # A shell starts background jobs with this ignored, and programs would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open_site(tmp_path / "Zoë's $(work) [1]") as site:
        yield site
