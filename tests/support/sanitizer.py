"""compute-sanitizer's racecheck, and what its report must say."""

import re

RACECHECK = ["compute-sanitizer", "--tool=racecheck", "--print-limit=0"]


def assert_no_race_of_ours(report):
    """It finds hazards inside cuBLAS's `nvjet` kernels, and crashes if told to exclude them."""
    assert [access for access in re.findall(" access at .*", report) if "nvjet" not in access] == []
    displayed = re.search(r"RACECHECK SUMMARY: (\d+) hazard", report)[1]
    assert int(displayed) == report.count("Race reported")
