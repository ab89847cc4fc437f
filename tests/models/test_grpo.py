"""GRPO against what TRL made of the same completions, its repeatability, and its reward program."""

import json
import random
import signal
import sys

import numpy as np
import pytest

from tests.support import checkpoints, post_training, pretrained, tokenizers
from tests.support.post_training import GRPO, curves, expected, seen_completions, set_up_grpo
from tests.support.project import MODELS, the_error, wait_for


def assert_as_in_trl(project, name):
    theirs = expected(f"grpo-{name}")
    pretrained.assert_same_curves(curves(project), theirs)
    for key in set(theirs) - {"loss", "grad_norm", "completions"}:
        np.testing.assert_allclose(project.curve("run", key), theirs[key], atol=1e-4, err_msg=key)
    assert project.curve("run", "logprob_gap").max() < 1e-5


def use_reward(project, source):
    (project.folder / "reward.py").write_text(f"import os, sys, time\n{source}\n")


@pytest.mark.parametrize("name", GRPO)
def test_it_matches_trl(project, name):
    set_up_grpo(project, name)
    project.train("run")
    completions = [row["completion"] for row in seen_completions(project)]
    assert completions == expected(f"grpo-{name}")["completions"]
    assert any(len(text) < GRPO[name][0]["max_tokens"] for text in completions)
    assert_as_in_trl(project, name)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("plain", {"parallel.data": 3, "parallel.zero": 2, "train.micro_batch": 2}),
        ("penalised", {"parallel.data": 2, "parallel.zero": 1, "objective.streams": 3}),
        pytest.param(
            "plain",
            {"parallel.data": 4, "parallel.zero": 1, "parallel.shard": 2},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_data_parallelism_changes_nothing(project, name, settings):
    set_up_grpo(project, name)
    project.train("run", settings)
    assert_as_in_trl(project, name)


def test_a_killed_run_ends_with_the_same_completions_and_weights(project):
    set_up_grpo(project, "penalised")
    project.spec["checkpoint"] = {"every": 2}
    project.train("whole")
    for step in sorted(random.Random(1).sample(range(1, 9), 2)):
        process = project.start_training("run")
        wait_for(lambda step=step: len(project.metrics("run")) >= step)
        process.send_signal(signal.SIGKILL)
        process.communicate()
    project.train("run")
    kept = [(project.folder / run / "completions.jsonl").read_text() for run in ("whole", "run")]
    assert kept[0] == kept[1]
    assert [json.loads(line)["step"] for line in kept[1].splitlines()] == list(range(1, 11))
    ends = [checkpoints.read(project.checkpoint(run, 10), "weights/") for run in ("whole", "run")]
    np.testing.assert_equal(*ends)


def test_chats_are_completed_and_the_reward_gets_the_whole_row(project):
    set_up_grpo(project, "plain")
    tokenizers.write_chat_tokenizer(project.folder)
    question = {"role": "user", "content": 'a "b"\n$(c)'}
    rows = [
        {"prompt": [question], "liked": "e", "answer": {"x": [1.5, None, "ü"]}},
        {"messages": [question, {"role": "assistant", "content": "d"}], "liked": "t"},
    ]
    (project.folder / "prompts.json").write_text(json.dumps(rows, indent=1, ensure_ascii=False))
    project.spec["model"] = MODELS["llama"] | {"vocab": "auto", "context": 64}
    project.spec["data"] = {"train": "prompts.json", "validation": "prompts.json", "shuffle": False}
    project.spec["data"] |= {"tokenizer": ".", "chat_template": "chatml"}
    project.spec["train"] |= {"steps": 1, "batch": 2}
    project.train("run")
    seen = seen_completions(project)
    assert [{key: row[key] for key in rows[i // 3]} for i, row in enumerate(seen[:6])] == [
        row for row in rows for _ in range(3)
    ]
    held_out = np.mean([row["reward"] for row in seen[6:12]])
    assert project.metrics("run")[0]["validation/reward"] == pytest.approx(held_out)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise KeyError('answer')", "exited with status 1"),
        ("os.abort()", "was ended by signal 6"),
        ("time.sleep(1000)", "has hung for 1 s after 0 of 12 rewards"),
        ("os.close(1); time.sleep(1000)", "has hung for 1 s"),
        ("for _ in sys.stdin: print('good')", "wrote 'good' in line 1"),
        ("for _ in sys.stdin: print('nan')", "wrote 'nan' in line 1"),
        ("while True: print(1, end='')", "wrote '1111"),
        ("while True: print(1)", "wrote more than 12 lines"),
        ("print(1)", "wrote 1 rewards for 12 completions"),
    ],
)
def test_a_failing_reward_program_ends_the_run_and_loses_no_step(project, source, message):
    set_up_grpo(project, "plain")
    project.spec["recovery"] = {"stall": "1s"}
    use_reward(
        project,
        "with open('calls', 'a') as calls: calls.write('.')\n"
        "if os.path.getsize('calls') < 3: sys.exit(print(*(1 for _ in sys.stdin), sep='\\n'))\n"
        + source,
    )
    assert message in the_error(project.train("run", status=2))
    assert project.saved_steps("run") == [2]


def test_the_reward_program_runs_in_the_specs_folder_and_may_read_all_before_it_writes(project):
    set_up_grpo(project, "plain")
    rows = [row | {"filler": "x" * 100_000} for row in post_training.prompts()[:4]]
    post_training.write_rows(project.folder / "prompts.jsonl", rows)
    use_reward(project, "print('\\n'.join(str(len(line) % 7) for line in list(sys.stdin)), end='')")
    arguments = project.arguments(project.folder / "run")
    (project.folder / "elsewhere").mkdir()
    project.folder, home = project.folder / "elsewhere", project.folder
    project.bt("train", home / arguments[0], *arguments[1:], "--stop-at=1")
    assert (home / "run/completions.jsonl").stat().st_size > 100_000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel.tensor": 2}, "not with tensor parallelism"),
        ({"parallel.data": 2, "parallel.zero": 3}, "not with ZeRO 3"),
        ({"objective.reward": "null"}, "objective.reward: this key is missing"),
        ({"objective.reward": f"{sys.executable} reward.py"}, "with no shell"),
        ({"objective.max_tokens": 65}, "leaves no room for a prompt"),
        ({"data.sequence": 20}, "30 prompts leave too little of data.sequence"),
        ({"data.train": "tokens.npy"}, 'needs rows with a "prompt"'),
    ],
)
def test_mistakes_are_named(project, settings, message):
    set_up_grpo(project, "plain")
    assert message in the_error(project.train("run", settings, status=2))
