"""A metric that travels by name reaches every place where metrics are shown."""

import math

LAYER_NORMS = {"train.layer_norms": True, "model.layers": 2}


def test_they_stand_beside_the_fixed_fields_and_survive_a_resume(site):
    site.run("train", "job.yaml", "--stop-at=5", settings=LAYER_NORMS)
    assert "edited" not in site.run("train", "job.yaml", settings=LAYER_NORMS).stderr
    lines = site.metrics("job")
    assert [line["step"] for line in lines] == list(range(1, 13))
    for line in lines:
        norms = [value for name, value in line.items() if name.startswith("grad_norm/")]
        assert len(norms) > 2 and math.isclose(math.hypot(*norms), line["grad_norm"], rel_tol=1e-5)
