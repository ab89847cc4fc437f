"""Event files, as TensorBoard's own readers see them."""

import shutil

import numpy as np
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray


def read(folder, tag):
    """The reader for scripts, and the one behind its page, must agree."""
    for_scripts = event_accumulator.EventAccumulator(str(folder), {"scalars": 0}).Reload()
    for_page = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    points = [(event.step, event.value) for event in for_scripts.Scalars(tag)]
    assert points == [(e.step, make_ndarray(e.tensor_proto)) for e in for_page.Tensors(tag)]
    return points


def test_the_losses_are_those_of_the_metrics_across_restarts(site):
    run = site.folder / "runs/job"
    settings = {"train.steps": 40, "checkpoint.every": 10, "eval.every": 4, "resources.ranks": 2}
    site.run("train", "job.yaml", "--stop-at=30", settings=settings)
    # As after a crash: the steps past a checkpoint are lost, and the last event is half written.
    for step in (20, 30):
        shutil.rmtree(run / f"checkpoints/step-{step:08}")
    [events] = (run / "tensorboard").iterdir()
    events.write_bytes(events.read_bytes()[:-20])

    for last in (15, 40):
        changed = settings | {"optimizer.lr": 0.01}
        site.run("train", "job.yaml", f"--stop-at={last}", "--allow-change", settings=changed)
        lines = site.metrics("job")
        assert len(lines) == last
        for tag, key in [("train/loss", "loss"), ("validation/loss", "validation_loss")]:
            steps, values = zip(*read(run / "tensorboard", tag), strict=True)
            assert list(steps) == [line["step"] for line in lines if key in line]
            np.testing.assert_allclose(values, [x[key] for x in lines if key in x], rtol=2e-7)


def test_a_run_goes_on_where_it_cannot_write_events(site):
    (site.folder / "runs/job").mkdir(parents=True)
    (site.folder / "runs/job/tensorboard").touch()
    assert site.run("train", "job.yaml").stderr.count("TensorBoard") == 1
    assert len(site.losses("job")) == 12
