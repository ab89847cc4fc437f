import pytest

from tests.support import alerts, tables

QUEUE = 2


@pytest.fixture
def expected(project):
    tables.use_table(project)
    project.train("run")
    project.env["QUEUE"] = str(QUEUE)
    (project.folder / "new flows.csv").write_text(
        tables.as_csv([tables.HEADER, *tables.make_rows(20)])
    )
    found = alerts.expected_alerts(project, "new flows.csv")
    assert len(found) > QUEUE
    return found


def test_queued_alerts_are_explained(project, expected, server):
    project.env["KEY_FILE"] = server.info["key_file"]
    example = alerts.Example(project, server.url)
    example.detect("new flows.csv", len(expected))
    lines = example.finish()
    assert [(place, label) for place, _, _, label in lines["alert"]] == expected
    queued = [place for place, _, fate, _ in lines["alert"] if fate == "queued"]
    assert [place for place, _, text in lines["explanation"] if text] == queued != []


def test_detection_goes_on_while_the_explainer_hangs(project, expected):
    with alerts.silent_server(listening=True) as url:
        example = alerts.Example(project, url)
        for _ in range(3):
            example.detect("new flows.csv", len(expected))
        assert not example.lines["unexplained"]
    lines = example.finish()
    assert [fate for _, _, fate, _ in lines["alert"]].count("queued") == QUEUE
    assert len(lines["unexplained"]) == QUEUE and "curl" in lines["unexplained"][0][2]
