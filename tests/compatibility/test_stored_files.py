"""What users stored opens whole in every later release."""

import pytest

from tests.compatibility.archive import RELEASES, expected, unpacked
from tests.compatibility.stored import OBSERVATIONS

TOLERANCE = 1e-5


def assert_same(found, recorded, place):
    """Objects may gain keys, and real numbers differ by rounding."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_same(found[key], value, f"{place}.{key}")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), place
        for index, value in enumerate(recorded):
            assert_same(found[index], value, f"{place}[{index}]")
    elif isinstance(recorded, float):
        relative = place.split("[")[0].endswith(".grad_norm")
        assert abs(found - recorded) <= TOLERANCE * (recorded if relative else 1), place
    else:
        assert found == recorded, place


@pytest.mark.parametrize(
    ("release", "name"), [(each, name) for each in RELEASES for name in expected(each)["stored"]]
)
def test_it_opens_and_goes_on_as_under_the_release(release, name):
    with unpacked(release) as work:
        assert_same(OBSERVATIONS[name](work), expected(release)["stored"][name], name)
