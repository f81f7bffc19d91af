"""When checkpoints are saved, what they are called, and which are kept."""

import json
import shutil
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch

import outside
import weightsync
from runs import flip_a_bit, names_in
from weightsync import CheckpointError, Checkpoints


def train(checkpoints, steps, given=lambda step: {}, model=None, offset=0):
    """The weights are the step, and the offset."""
    model = model or {"w": torch.zeros(3)}
    with weightsync.Publisher(model, checkpoints=checkpoints) as publisher:
        for step in steps:
            model["w"].fill_(step + offset)
            publisher.publish(step, **given(step))


def with_state(step):
    return {"state": {"at": step}}


def listed(folder, *options):
    done = outside.run("checkpoints", folder, "--json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def steps_in(folder):
    """A step with resume state counts as its negative."""
    return [each["step"] * (-1 if each["resumable"] else 1) for each in listed(folder)]


def weight_in(checkpoint):
    return safetensors.torch.load_file(checkpoint / "model.safetensors")["w"][0]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, []),
        ({"every": 4}, [-4, -8]),
        ({"every": 4, "first": True, "final": True}, [-1, -4, -8, -10]),
        ({"every": 5, "final": True}, [-5, -10]),
        ({"every_epochs": 2}, [-6]),
        ({"every": 2, "state_every": 4}, [-2, -4, 6, -8, 10]),
        ({"every": 2, "state_every": 4, "final": True}, [-2, -4, 6, -8, -10]),
        ({"every": 1, "keep_last": 2, "keep_every": 4}, [-4, -8, -9, -10]),
        ({"every": 1, "state_every": 7, "keep_last": 1}, [-7, 10]),
        ({"every": 1, "keep_best": 2, "metric": "loss"}, [-4, -5, -10]),
        ({"every": 1, "keep_best": 1, "metric": "loss", "higher_is_better": True}, [-10]),
    ],
)
def test_the_policy_picks_the_steps(tmp_path, options, steps):
    def given(step):
        loss = abs(step - 4.2) if step > 1 else float("nan")
        return with_state(step) | {"epoch": step / 3, "metrics": {"loss": loss}}

    train(Checkpoints(tmp_path, **options), range(1, 11), given)
    assert steps_in(tmp_path) == steps
    assert not steps or weight_in(tmp_path / "latest") == abs(steps[-1])


def test_save_overrides_the_policy_and_minutes_count_from_the_last_save(publish_to, tmp_path):
    train(
        Checkpoints(tmp_path / "a", every=2),
        range(1, 5),
        lambda n: {"save": {1: True, 2: False}.get(n)},
    )
    assert steps_in(tmp_path / "a") == [1, 4]
    publisher = publish_to(
        {"w": torch.ones(1)}, checkpoints=Checkpoints(tmp_path, every_minutes=0.001)
    )
    assert publisher.publish(1).wait().checkpoint is None
    time.sleep(0.07)
    assert publisher.publish(2).wait().checkpoint == tmp_path / "step-2"


@pytest.mark.parametrize("export", ["auto", "none"])
def test_a_model_that_changed_after_its_last_step_is_not_saved_as_that_step(tmp_path, export):
    model = {"w": torch.zeros(3)}
    checkpoints = Checkpoints(tmp_path, every=1, final=True, export=export)
    publisher = weightsync.Publisher(model, checkpoints=checkpoints)
    publisher.publish(5, state={})
    model["w"] += 1
    with pytest.warns(RuntimeWarning, match="changed since step 5"):
        publisher.close()
    with pytest.warns(RuntimeWarning, match="passing over final"):
        assert (weightsync.resume(tmp_path, model), model["w"][0]) == (5, 0)
    weightsync.resume(tmp_path, model, weights_only=True)
    assert model["w"][0] == 1
    assert "not equal" in outside.run("verify", tmp_path / "final", tmp_path / "step-5").stdout


def test_names_follow_the_template_and_one_that_is_given_is_never_pruned(tmp_path):
    checkpoints = Checkpoints(
        tmp_path, name="é {epoch}-{step:03}-{loss:.1f}", keep_last=1, latest=False
    )
    with weightsync.Publisher({"w": torch.ones(1)}, checkpoints=checkpoints) as publisher:
        publisher.save(1, name="warm")
        for step in (2, 3):
            publisher.save(step, epoch=1, metrics={"loss": 0.25 * step})
        with pytest.raises(CheckpointError, match="needs 'epoch'"):
            publisher.save(4).wait()
        for name in ("../up", ".hidden", "latest", "", "a" * 181):
            with pytest.raises(CheckpointError, match="cannot be named"):
                publisher.save(4, name=name).wait()
    assert names_in(tmp_path) == ["warm", "é 1-003-0.8"]


def test_saving_a_step_again_adds_metrics_or_state_and_changes_nothing_else(publish_to, tmp_path):
    publisher = publish_to({"w": torch.ones(1)}, checkpoints=tmp_path)
    publisher.save(1, metrics={"a": 1})
    publisher.save(1, state={"at": 1}).wait()
    torch.rand(1)
    publisher.save(1, state={"at": 1}, metrics={"b": 2})
    publisher.save(1).wait()
    with pytest.raises(CheckpointError, match="already exists, and it holds other resume state"):
        publisher.save(1, state={"at": 2}).wait()
    saved = weightsync.peek(tmp_path)
    assert (saved.state, saved.metrics) == ({"at": 1}, {"a": 1, "b": 2})


def test_it_starts_afresh_in_another_runs_folder_only_if_told_to(publish_to, tmp_path):
    train(Checkpoints(tmp_path, every=2), range(1, 7), with_state)
    with pytest.raises(CheckpointError, match="holds another run, up to step 6"):
        train(Checkpoints(tmp_path, every=100), [1])
    with pytest.raises(CheckpointError, match="holds another run"):
        train(tmp_path, [1, 7], lambda step: {"save": step == 7})
    train(
        Checkpoints(tmp_path, every=1, keep_last=2, overwrite=True),
        [1, 2, 3],
        with_state,
        offset=50,
    )
    assert [weight_in(tmp_path / f"step-{n}") for n in (2, 3, 4, 6)] == [52, 53, 4, 6]
    assert weightsync.peek(tmp_path).step == 3


@pytest.mark.filterwarnings("ignore:weightsync. passing over")
@pytest.mark.parametrize("keep_last", [None, 3])
def test_steps_that_a_resumed_run_takes_again_give_way_however_often_it_dies(tmp_path, keep_last):
    checkpoints = Checkpoints(tmp_path, every=2, state_every=10, keep_last=keep_last)
    train(checkpoints, range(1, 8), with_state)
    model = {"w": torch.zeros(3)}
    assert weightsync.resume(checkpoints, model) == 2
    with weightsync.Publisher(model, checkpoints=checkpoints) as publisher:
        publisher.save(3, state={})
    assert weightsync.resume(checkpoints, model) == 3
    train(checkpoints, range(3, 7), with_state, offset=50)
    assert steps_in(tmp_path) == [*([] if keep_last else [-2]), -3, 4, 6]
    assert weight_in(tmp_path / "step-6") == weight_in(tmp_path / "latest") == 56
    assert keep_last or weight_in(tmp_path / "step-6.set-aside") == 6


def test_a_run_that_starts_from_0_after_a_resume_is_another_run(tmp_path):
    checkpoints = Checkpoints(tmp_path, every=5, keep_last=2)
    train(checkpoints, [95, 100], with_state)
    weightsync.resume(tmp_path, {"w": torch.zeros(3)})
    with pytest.raises(CheckpointError, match="holds another run"):
        train(checkpoints, [1, 5, 10], with_state)
    assert steps_in(tmp_path) == [-95, -100]


def test_a_checkpoint_that_the_user_has_copied_or_linked_to_is_never_pruned(publish_to, tmp_path):
    publisher = publish_to({"w": torch.ones(1)}, checkpoints=Checkpoints(tmp_path, keep_last=1))
    (tmp_path / "best").symlink_to(publisher.save(1).wait().checkpoint)
    shutil.copytree(publisher.save(2).wait().checkpoint, tmp_path / "keep me")
    publisher.save(3).wait()
    assert [each["name"] for each in listed(tmp_path)] == ["best", "step-1", "keep me", "step-3"]


def test_a_forked_child_does_not_keep_the_folder_locked(tmp_path):
    script = """if True:
        import os, sys, torch, weightsync
        publisher = weightsync.Publisher({"w": torch.ones(1)}, checkpoints=sys.argv[1])
        publisher.save(1).wait()
        if os.fork():
            os.kill(os.getpid(), 9)
        sys.stdin.read()
    """
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE
    ) as trainer:
        assert trainer.wait(120) == -9
        train(Checkpoints(tmp_path, every=1), [2])
    assert steps_in(tmp_path) == [1, 2]


def test_a_run_that_went_back_resumes_on_its_new_branch(tmp_path):
    train(Checkpoints(tmp_path, every=10), [10, 20], with_state)
    weightsync.resume(tmp_path, {"w": torch.zeros(3)}, name="step-10")
    with pytest.raises(CheckpointError, match="step-20 already exists"):
        train(Checkpoints(tmp_path, every=5), [15, 20], with_state, offset=50)
    assert weightsync.peek(tmp_path).step == 15


def test_it_never_deletes_what_it_did_not_write(tmp_path):
    (tmp_path / "step-0").mkdir()
    (tmp_path / "step-0" / "notes").write_text("mine")
    (tmp_path / "latest").write_text("mine")
    with weightsync.Publisher(
        {"w": torch.ones(1)}, checkpoints=Checkpoints(tmp_path, keep_last=1)
    ) as publisher:
        with pytest.raises(CheckpointError, match="step-0 already exists"):
            publisher.save(0).wait()
        (publisher.save(1, state={}).wait().checkpoint / "resume" / "notes").write_text("mine")
        publisher.save(2, state={})
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    mine = {name for name in files if not name.startswith("step-2/")}
    assert mine == {"latest", "step-0/notes", "step-1/resume/notes"}
    assert steps_in(tmp_path) == [-2]


def test_a_folder_has_one_writer_at_a_time(publish_to, tmp_path):
    first, second = (publish_to({"w": torch.ones(1)}, checkpoints=tmp_path) for _ in range(2))
    first.save(1).wait()
    with pytest.raises(CheckpointError, match="another writer"):
        second.save(2).wait()
    assert (
        "another writer" in outside.run("checkpoints", tmp_path, "--prune", "--keep-last=1").stderr
    )
    first.close()
    assert second.save(2).wait().checkpoint.exists()


def test_the_command_lists_prunes_and_copies_and_spares_the_last_good_one(tmp_path):
    run, disk = tmp_path / "run", tmp_path / "disk"
    train(Checkpoints(run, every=1), range(1, 6), lambda n: with_state(n) | {"metrics": {"x": n}})
    flip_a_bit(run / "step-5" / "model.safetensors")
    done = outside.run("checkpoints", run, "--verify")
    lines = done.stdout.splitlines()
    assert (done.returncode, len(lines)) == (1, 5)
    assert lines[3].endswith("model, resume state  x=4  intact") and "damaged: model" in lines[4]
    assert outside.run("checkpoints", run, "--prune").returncode == 1
    assert outside.run("checkpoints", run, "--prune", "--keep-best=1", "--metric=y").returncode == 1
    rule = "--prune", "--keep-best=1", "--metric=x"
    assert outside.run("checkpoints", run, *rule, "--dry-run").stdout.count("would delete") == 2
    assert len(steps_in(run)) == 5
    assert [each["step"] for each in listed(run, *rule)] == [1, 4, 5]
    for _ in range(2):
        assert outside.run("checkpoints", run, "--copy-to", disk).stdout == f"{disk / 'step-4'}\n"
    assert (weightsync.peek(disk).state, weight_in(disk / "latest")) == ({"at": 4}, 4)


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"keep_last": True},
        {"every_minutes": float("nan")},
        {"keep_best": 1},
        {"export": "merged"},
        {"shard_size": "5 parsecs"},
        {"checksums": "crc"},
        {"final": "yes"},
        {"name": "{step"},
        {"name": "a/{step}"},
        {"upload": "nowhere://b"},
        {"upload": "hf://owner"},
    ],
    ids=str,
)
def test_an_option_that_cannot_work_is_refused_at_once(tmp_path, options):
    with pytest.raises(weightsync.Error, match=f"(?i){next(iter(options))}|Hub URL"):
        weightsync.Publisher({"w": torch.ones(1)}, checkpoints=Checkpoints(tmp_path, **options))


@pytest.mark.parametrize("name", ["step-{stpe}", "{global_step:06d}", "{}", "{step}-{loss}"])
def test_an_unknown_field_in_a_name_is_refused_by_the_constructor(tmp_path, name):
    with pytest.raises(weightsync.Error, match=r"unknown field .* such as \{loss:\.3f\}"):
        Checkpoints(tmp_path, name=name)


def test_the_metric_of_keep_best_may_be_a_field_with_no_format(publish_to, tmp_path):
    checkpoints = Checkpoints(tmp_path, name="{loss}", keep_best=1, metric="loss")
    publisher = publish_to({"w": torch.ones(1)}, checkpoints=checkpoints)
    assert publisher.save(1, metrics={"loss": 0.5}).wait().checkpoint.name == "0.5"


def test_a_name_that_is_not_utf8_is_said_to_be(publish_to, tmp_path):
    bad = b"caf\xe9".decode(errors="surrogateescape")
    publisher = publish_to({"w": torch.ones(1)}, checkpoints=tmp_path)
    for call in (
        lambda: publisher.save(1, metrics={bad: 1}).wait(),
        lambda: publisher.save(1, name=bad).wait(),
        lambda: publisher.save(1, state={bad: torch.nn.Linear(1, 1)}).wait(),
        lambda: weightsync.Publisher({bad: torch.ones(1)}),
        lambda: weightsync.Publisher({"w": torch.ones(1)}, rename={"w": bad}),
        lambda: weightsync.Publisher({"w": torch.ones(1)}, engines=bad),
        lambda: Checkpoints(tmp_path, name=bad),
        lambda: Checkpoints(tmp_path, metric=bad, keep_best=1),
    ):
        with pytest.raises(weightsync.Error, match=r"must be valid UTF-8, and 'caf\\udce9' is not"):
            call()
