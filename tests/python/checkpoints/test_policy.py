"""When checkpoints are saved, what they are called, and which are kept."""

import json
import os
import shutil
import subprocess
import sys
import time
import warnings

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
        ({"state_every": 4}, [-4, -8]),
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
        for name in ("../up", ".hidden", "latest", "weightsync.json", "", "a" * 181):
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
    with pytest.raises(CheckpointError, match="holds another run"):
        train(tmp_path, [0, 1, 200], lambda step: {"save": step == 200})
    assert steps_in(tmp_path) == [-95, -100]
    train(checkpoints, [0, 105], with_state)  # the engines get the resumed weights as step 0
    assert steps_in(tmp_path) == [-100, -105]


def test_a_checkpoint_that_the_user_has_copied_or_linked_to_is_never_pruned(publish_to, tmp_path):
    publisher = publish_to({"w": torch.ones(1)}, checkpoints=Checkpoints(tmp_path, keep_last=1))
    (tmp_path / "best").symlink_to(publisher.save(1).wait().checkpoint)
    (tmp_path / "current").symlink_to("latest")
    shutil.copytree(publisher.save(2).wait().checkpoint, tmp_path / "keep me")
    publisher.save(3).wait()
    assert [each["name"] for each in listed(tmp_path)] == [
        "best",
        "step-1",
        "keep me",
        "current",
        "step-3",
    ]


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


def resume(checkpoints, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "weightsync: passing over")
        return weightsync.resume(checkpoints, {"w": torch.zeros(3)}, **options)


def weights_by_name(folder):
    return {name: weight_in(folder / name) for name in names_in(folder) if name[0] != "."}


def test_the_best_checkpoint_outlives_a_resumed_run_that_does_worse(tmp_path):
    checkpoints = Checkpoints(tmp_path, every=1, state_every=10, keep_best=1, metric="loss")

    def with_loss(best):
        return lambda step: with_state(step) | {"metrics": {"loss": best if step == 13 else 9}}

    train(checkpoints, range(10, 15), with_loss(1))
    assert resume(checkpoints) == 10
    train(checkpoints, range(11, 14), with_loss(2), offset=50)
    assert weights_by_name(tmp_path) == {
        "latest": 63,
        "step-10": 10,
        "step-13": 13,
        "step-13-v2": 63,
        "step-14": 14,
    }
    assert resume(checkpoints) == 10
    train(checkpoints, range(11, 16), with_loss(0), offset=70)
    assert weights_by_name(tmp_path) == {"latest": 85, "step-10": 10, "step-13": 83, "step-15": 85}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_named_linked_or_write_protected_checkpoint_is_never_replaced(tmp_path, overwrite):
    checkpoints = Checkpoints(tmp_path, every=1, keep_last=9, overwrite=overwrite)
    train(checkpoints, [1, 2, 3], with_state)
    resume(checkpoints)
    with weightsync.Publisher({"w": torch.full((3,), 4.0)}, checkpoints=checkpoints) as publisher:
        publisher.save(4, name="step-4")
    (tmp_path / "served.safetensors").symlink_to("step-2/model.safetensors")
    (tmp_path / "step-3").chmod(0o555)
    resume(checkpoints, name="step-1")
    train(checkpoints, [2, 3, 4], with_state, offset=50)
    for step in (2, 3, 4):
        assert [weight_in(tmp_path / f"step-{step}{v}") for v in ("", "-v2")] == [step, step + 50]
    assert weightsync.peek(tmp_path).path == tmp_path / "step-4-v2"


def test_one_name_for_all_saves_follows_them_and_spares_the_last_resume_state(tmp_path):
    checkpoints = Checkpoints(tmp_path, every=1, state_every=3, name="last", overwrite=True)
    (tmp_path / "served").symlink_to("last")
    train(checkpoints, range(1, 5), with_state)
    assert weights_by_name(tmp_path) == {"last": 3, "served": 3, "last-v2": 4, "latest": 4}
    assert resume(checkpoints) == 3


@pytest.mark.parametrize("offset", [0, 50])
def test_checkpoints_ahead_of_a_run_that_went_back_stay_until_it_passes_them(tmp_path, offset):
    checkpoints = Checkpoints(tmp_path, every=1, keep_last=3)
    train(checkpoints, [20, 30, 40], with_state)
    resume(checkpoints, name="step-20")
    train(checkpoints, [21, 22, 23], with_state, offset=offset)
    assert steps_in(tmp_path) == [-30, -40, -21, -22, -23]
    assert resume(checkpoints) == 23
    train(checkpoints, [30], with_state, offset=offset)
    assert (steps_in(tmp_path), weight_in(tmp_path / "latest")) == (
        [-40, -22, -23, -30],
        30 + offset,
    )
    train(checkpoints, [41], with_state, offset=offset)
    assert steps_in(tmp_path) == [-23, -30, -41]


@pytest.mark.parametrize(
    ("resumes", "expected"),
    [([("step-3", 4)], 3), ([("step-3", 6)], 3), ([("step-2", 3), ("step-5", 6)], 5)],
)
def test_in_place_of_a_damaged_checkpoint_a_run_takes_none_that_it_has_gone_back_from(
    tmp_path, resumes, expected
):
    checkpoints = Checkpoints(tmp_path, every=1)
    train(checkpoints, range(1, 6), with_state)
    for name, step in resumes:
        resume(checkpoints, name=name)
        train(checkpoints, [step], with_state, offset=100)
    flip_a_bit(tmp_path / "latest" / "model.safetensors")
    for _ in ("before pruning", "after it"):
        with pytest.warns(RuntimeWarning, match=f"passing over step-{step}, which is damaged"):
            assert weightsync.resume(checkpoints, {"w": torch.zeros(3)}) == expected
        assert outside.run("checkpoints", tmp_path, "--prune", "--keep-last=1").returncode == 0


def test_a_checkpoint_whose_files_are_write_protected_is_not_pruned(tmp_path):
    checkpoints = Checkpoints(tmp_path, every=1, keep_last=1)
    train(checkpoints, [1], with_state)
    for file in (tmp_path / "step-1").glob("*.*"):
        file.chmod(0o444)
    resume(checkpoints)
    train(checkpoints, [2, 3], with_state)
    assert steps_in(tmp_path) == [-1, -3]


def test_a_run_that_goes_back_beside_its_publisher_resumes_on_its_new_branch(tmp_path):
    model, checkpoints = {"w": torch.zeros(3)}, Checkpoints(tmp_path, every=1, state_every=2)
    with weightsync.Publisher(model, checkpoints=checkpoints) as publisher:
        for step in (2, 3, 4):
            publisher.publish(step, state={}).wait()
        weightsync.resume(checkpoints, model, name="step-2")
        model["w"] += 1
        publisher.publish(3, state={})
    assert (resume(checkpoints), weight_in(tmp_path / "latest")) == (3, 1)


def test_the_counters_of_one_run_never_rank_anothers(tmp_path):
    ours, theirs = (Checkpoints(tmp_path / name, every=1, keep_last=2) for name in "ab")
    for step in (500, 501, 502):
        resume(theirs)
        train(theirs, [step], with_state)
    with weightsync.Publisher({"w": torch.zeros(3)}, checkpoints=ours) as publisher:
        publisher.save(1, state={}).wait()
        shutil.copytree(tmp_path / "b" / "step-502", tmp_path / "a" / "step-502")
        publisher.save(2, state={})
    resume(theirs)
    train(theirs, [503], with_state)
    shutil.copytree(tmp_path / "b" / "step-503", tmp_path / "a" / "baseline")
    assert (resume(ours), (tmp_path / "a" / "latest").readlink().name) == (2, "step-2")
    left = listed(tmp_path / "a", "--prune", "--keep-last=1")
    assert [each["name"] for each in left] == ["step-502", "baseline", "step-2"]


@pytest.mark.parametrize("keep_last", [None, 2])
@pytest.mark.parametrize("damaged", [None, "model.safetensors", "weightsync.json"])
def test_disk_use_stays_bounded_through_any_number_of_resumes(tmp_path, keep_last, damaged):
    checkpoints = Checkpoints(tmp_path, every=1, state_every=10, keep_last=keep_last, final=True)
    model, counts = {"w": torch.zeros(3)}, []
    train(checkpoints, [1], with_state)
    for attempt in range(8):
        assert resume(checkpoints) == 1
        with (
            pytest.warns(RuntimeWarning, match="saved as 'final'"),
            weightsync.Publisher(model, checkpoints=checkpoints) as publisher,
        ):
            model["w"].fill_(attempt)
            publisher.publish(2, state={})
            model["w"] += 0.5
        if damaged:
            flip_a_bit(tmp_path / "step-2" / damaged)
        counts.append(len(list(tmp_path.rglob("*"))))
    assert len(set(counts[3:])) == 1, names_in(tmp_path)
    assert keep_last or weight_in(tmp_path / "final.set-aside") == 0.5


def test_a_resumed_run_saves_beside_the_files_that_pruning_has_left(tmp_path):
    checkpoints = Checkpoints(tmp_path, every=1, state_every=10, keep_last=1)
    with weightsync.Publisher({"w": torch.zeros(3)}, checkpoints=checkpoints) as publisher:
        for step in (1, 2, 3):
            (publisher.publish(step, state={}).wait().checkpoint / "score").write_text("mine")
    assert resume(checkpoints) == 1
    train(checkpoints, [2], with_state, offset=50)
    assert (names_in(tmp_path / "step-2"), weight_in(tmp_path / "latest")) == (["score"], 52)


@pytest.mark.parametrize(
    "copy", ["cp -rL run copy", "mkdir copy && tar -ch -C run . | tar -x -C copy"]
)
def test_latest_is_right_in_a_copy_that_followed_links(receive, tmp_path, copy):
    train(Checkpoints(tmp_path / "run", every=1), [1, 2], with_state)
    subprocess.run(copy, shell=True, cwd=tmp_path, check=True, timeout=60)
    folder, engine = tmp_path / "copy", {"w": torch.zeros(3)}
    url = receive(engine).url
    # With latest=False, the writer leaves the outdated copy, as the release before did.
    for step, latest in [(3, False), (4, True)]:
        assert resume(folder / "latest") == step - 1
        train(Checkpoints(folder, every=1, latest=latest), [step], with_state)
        assert outside.run("push", folder / "latest", url).returncode == 0
        assert engine["w"][0] == step
    assert weights_by_name(folder) == {"latest": 4} | {f"step-{n}": n for n in (1, 2, 3, 4)}


def test_a_copy_of_latest_alone_is_resumed_and_kept(tmp_path):
    train(Checkpoints(tmp_path / "run", every=1), [1, 2], with_state)
    shutil.copytree(tmp_path / "run" / "latest", tmp_path / "copy" / "latest")
    checkpoints = Checkpoints(tmp_path / "copy", every=1, keep_last=1)
    assert resume(checkpoints) == 2
    train(checkpoints, [3])
    assert weights_by_name(tmp_path / "copy") == {"latest": 3, "step-2": 2, "step-3": 3}


def test_a_failure_to_prune_stops_no_save(tmp_path):
    script = """if True:
        import pathlib, sys, torch, weightsync
        folder = pathlib.Path(sys.argv[1])
        checkpoints = weightsync.Checkpoints(folder, every=1, keep_last=1)
        with weightsync.Publisher({"w": torch.ones(1)}, checkpoints=checkpoints) as publisher:
            publisher.publish(1, state={}).wait().checkpoint.chmod(0o555)
            (publisher.publish(2, state={}).wait().checkpoint / "resume").chmod(0o555)
            for step in (3, 4, 5):
                publisher.publish(step, state={})
    """
    as_a_user = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
    command = [*as_a_user, sys.executable, "-c", script, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr.count("Permission denied")) == (0, 1), done.stderr
    assert [each["step"] for each in listed(tmp_path, "--verify")] == [1, 5]


def test_the_lock_holds_when_the_folder_is_removed_and_made_anew(publish_to, tmp_path):
    folder = tmp_path / "run"
    first, second = (publish_to({"w": torch.ones(1)}, checkpoints=folder) for _ in range(2))
    first.save(1).wait()
    shutil.rmtree(folder)
    folder.mkdir()
    for step in (2, 3):
        with pytest.raises(CheckpointError, match="another writer"):
            second.save(9).wait()
        first.save(step).wait()
    assert names_in(folder) == [".weightsync-lock", "latest", "step-2", "step-3"]


def test_a_checkpoint_is_not_taken_for_a_runs_folder(publish_to, tmp_path):
    train(Checkpoints(tmp_path, every=1), [1], with_state)
    with pytest.raises(CheckpointError, match="is one checkpoint"):
        publish_to({"w": torch.ones(1)}, checkpoints=tmp_path / "step-1").save(2).wait()
    (tmp_path / "step-1").rename(tmp_path / "weightsync.json")  # which was once allowed
    assert resume(tmp_path) == 1


def test_state_that_would_never_be_saved_is_refused_by_the_first_call(publish_to, tmp_path):
    class Scheduler:
        state_dict, load_state_dict = (lambda self: {"rate": print}), print

    rarely = Checkpoints(tmp_path / "rarely", every=1000)
    for checkpoints, state, text in [
        (None, {}, "no folder to save the state to"),
        (tmp_path, {}, "would never be saved.*every=100"),
        (Checkpoints(tmp_path, keep_last=1), {}, "would never be saved"),
        (rarely, {"scheduler": Scheduler()}, r"state\['scheduler'\]\['rate'\] is a builtin"),
    ]:
        publisher = publish_to({"w": torch.ones(1)}, checkpoints=checkpoints)
        with pytest.raises(CheckpointError, match=text):
            publisher.publish(1, state=state)
        publisher.publish(1).wait()
    publish_to({"w": torch.ones(1)}, checkpoints=tmp_path).publish(1, save=False, state={})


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
