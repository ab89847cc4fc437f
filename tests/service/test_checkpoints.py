"""bt checkpoint, and branching from a checkpoint."""

EVERY_FOURTH = {"checkpoint.every": 4, "checkpoint.keep": 1}


def test_a_pinned_checkpoint_stays_and_damage_is_found(site):
    site.run("train", "job.yaml", "--stop-at", 4, settings=EVERY_FOURTH)
    site.run("checkpoint", "pin", "runs/job")
    site.run("train", "job.yaml", settings=EVERY_FOURTH)
    listed = site.json("checkpoint", "list", "runs/job")
    assert [(row["step"], row["pinned"]) for row in listed] == [(4, True), (12, False)]
    assert site.run("checkpoint", "verify", "runs/job").stdout.count("whole") == 2
    assert (
        "no such checkpoint"
        in site.run("checkpoint", "pin", "runs/job", "--step", 8, status=2).stderr
    )

    weights = next((site.folder / listed[1]["path"]).glob("*.safetensors"))
    data = bytearray(weights.read_bytes())
    data[-1] ^= 1
    weights.write_bytes(data)
    verified = site.json("checkpoint", "verify", "runs/job", status=1)
    assert verified[0]["damage"] is None and weights.name in verified[1]["damage"]


def test_a_branch_goes_on_from_its_checkpoint_in_a_folder_of_its_own(site):
    site.run("train", "job.yaml", settings={"checkpoint.every": 4})
    branch = {"train.from": "runs/job/checkpoints/step-00000004"}
    site.run("submit", "job.yaml", "--wait", settings={**branch, "name": "same"})
    assert site.metrics("same")[0]["step"] == 5 and site.losses("same") == site.losses("job")[4:]

    site.run("train", "job.yaml", settings={**branch, "name": "cooler", "optimizer.lr": 1e-4})
    assert site.losses("cooler")[0] == site.losses("job")[4]
    assert site.losses("cooler")[1] != site.losses("job")[5]
    wider = site.run(
        "train", "job.yaml", settings={**branch, "name": "wider", "model.width": 64}, status=2
    )
    assert "model.width was 32" in wider.stderr
