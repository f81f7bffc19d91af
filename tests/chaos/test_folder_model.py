"""Drives real trainers and the command through random lives of a folder, beside folder_model.py."""

import collections
import dataclasses
import itertools
import json
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

import folder_model as model
import saving_trainer
from folder_model import Keep, Saved
from outside import run
from saving_trainer import Crashed, Refused, Trainer
from sequences import Machine, run_sequences

KEEPS = st.builds(
    Keep,
    st.sampled_from([1, 2, 3, None]),
    st.sampled_from([None, 4]),
    st.sampled_from([None, 1, 2]),
) | st.just(Keep())
LOSSES = st.none() | st.integers(0, 5)
PICKS = st.integers(0, 7)
SAVES = {"advance": st.integers(1, 2), "has_state": st.booleans(), "loss": LOSSES}
SAVES["is_named"] = st.sampled_from([False] * 5 + [True])
HAPPENED = collections.Counter()


def weights_in(checkpoint):
    return int(*struct.unpack("<f", (checkpoint / "model.safetensors").read_bytes()[-4:]))


def remove(folder):
    subprocess.run(["chmod", "-R", "u+w", folder], check=True, timeout=60)
    shutil.rmtree(folder)


class Folder(Machine):
    launcher = None

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir="/dev/shm"))
        self.path = self.root / "0"
        self.path.mkdir()
        self.saved, self.numbers = [], itertools.count(1)
        self.trainer, self.has_undeletable = None, False

    def teardown(self):
        self.end_trainer()
        remove(self.root)

    @initialize(keep=KEEPS)
    def choose_what_to_keep(self, keep):
        self.keep = keep
        self.start_a_new_run(first_step=0, overwrites=False)

    def end_trainer(self):
        if self.trainer:
            self.trainer.kill()
        self.trainer = None

    def start_trainer(self, overwrites):
        self.end_trainer()
        options = {f"keep_{key}": count for key, count in dataclasses.asdict(self.keep).items()}
        options |= {"metric": self.keep.best and "loss", "overwrite": overwrites}
        self.trainer, self.overwrites = Trainer(self.launcher, self.path, options), overwrites

    def begin_attempt(self, run, step, is_resumed):
        self.run, self.attempt, self.step = run, next(self.numbers), step
        self.is_resumed, self.last = is_resumed, None

    def pick(self, index, condition=lambda each: True):
        """Picks a checkpoint, newest first. Skips any that a crash has left without its folder."""
        found = [each for each in reversed(model.by_age(self.saved)) if condition(each)]
        found = [each for each in found if (self.path / each.name).exists()]
        return found[index % len(found)] if found else None

    def on_disk(self):
        """The weights of each checkpoint that a reader sees, by its name. All must be whole."""
        found = {}
        for entry in sorted(self.path.iterdir()):
            name = entry.name
            if name.endswith(".weightsync-replaced"):
                name = name[1:].removesuffix(".weightsync-replaced")
                if (self.path / name).exists():
                    continue
            if entry.is_symlink() or name == "latest" or name[0] == "." or ".set-aside" in name:
                continue
            for file, checksum in json.loads((entry / "weightsync.json").read_text())[
                "files"
            ].items():
                assert (entry / file).stat().st_size == checksum["bytes"]
            found[name] = weights_in(entry)
        return found

    def set_aside(self):
        return [each.parent for each in self.path.glob("[!.]*.set-aside*/model.safetensors")]

    def removed_checkpoints(self):
        """Returns the checkpoints that have gone. Nothing else may have appeared."""
        found = self.on_disk()
        gone = [each for each in self.saved if found.get(each.name) != each.weights]
        self.saved = [each for each in self.saved if each not in gone]
        assert found == {each.name: each.weights for each in self.saved}
        return gone

    def check_pruned(self, keep, runs):
        for each in self.saved:
            assert each.run not in runs or model.is_wanted(each, self.saved, keep), f"{each} stays"

    def check_latest(self):
        assert weights_in(self.path / "latest") == model.by_age(self.saved)[-1].weights

    def save_and_check(self, new, crash_after=-1, same=None):
        """`same` is the checkpoint that has these weights already."""
        arguments = {"step": new.step, "weights": new.weights, "has_state": new.has_state}
        arguments |= {"loss": new.loss, "name": new.name if new.is_named else None}
        newest, refusal = model.by_age(self.saved)[-1:], None
        if not self.overwrites:
            if any(each.name == new.name and each.run != new.run for each in self.saved):
                refusal = "already exists"
            if not (self.is_resumed or self.last) and newest and new.step < newest[0].step:
                refusal = "holds another run"
        try:
            name = self.trainer.call("save", crash_after=crash_after, **arguments)
            assert not refusal, f"it was saved, though the folder {refusal}"
        except Refused as error:
            assert refusal and refusal in str(error), error
            assert not self.removed_checkpoints()
            HAPPENED["refused saves"] += 1
            return self.end_trainer()
        except Crashed:
            HAPPENED["crashes in a save"] += 1
            self.end_trainer()
            name = next(
                (n for n, weights in self.on_disk().items() if weights == new.weights), None
            )
        if same:
            self.saved.remove(same)
            new.has_state, new.is_linked_to = new.has_state or same.has_state, same.is_linked_to
            new.loss = same.loss if new.loss is None else new.loss
            assert name == same.name
        HAPPENED["saves under another name"] += name not in (None, new.name)
        with_new = [*self.saved, new]
        if name:
            new.name, self.last = name, new
            self.saved.append(new)
        for old in self.removed_checkpoints():
            assert old is not new
            if name in (None, old.name) and model.may_replace(
                new, old, with_new, self.keep, self.overwrites
            ):
                HAPPENED["replacements"] += 1
                if not (self.keep or self.overwrites):
                    assert old.weights in map(weights_in, self.set_aside()), f"{old} is lost"
                continue
            is_surplus = name and not model.is_wanted(old, [*self.saved, old], self.keep)
            assert old.run == new.run and is_surplus, f"{old} is lost"
        if self.trainer:
            self.check_pruned(self.keep, {new.run})
            self.check_latest()
            self.check_space_is_bounded()

    def check_space_is_bounded(self):
        if self.has_undeletable:
            return
        assert [each.name for each in self.path.glob(".*")] == [".weightsync-lock"]
        ours = json.loads((self.path / self.last.name / "weightsync.json").read_text())["run"]
        names = collections.Counter(
            "" if self.keep else each.name.partition(".")[0]
            for each in self.set_aside()
            if json.loads((each / "weightsync.json").read_text())["run"] == ours
            and each.stat().st_mode & 0o200
        )
        assert max(names.values(), default=0) <= (1 if self.keep else 2), names

    def need_a_trainer(self):
        if not self.trainer:
            self.restart_and_resume(overwrites=False)
        if not self.trainer:
            self.start_a_new_run(first_step=0, overwrites=True)

    def next_checkpoint(self, advance, has_state, loss, is_named):
        self.need_a_trainer()
        self.step += advance
        name = f"{'mark' if is_named else 'step'}-{self.step}"
        place = self.run, self.attempt, self.step
        return Saved(name, next(self.numbers), *place, has_state, loss, is_named)

    @rule(**SAVES)
    def save(self, **how):
        self.save_and_check(self.next_checkpoint(**how))

    @rule(losses=st.lists(LOSSES, min_size=2, max_size=4))
    def save_some_steps_with_state_in_the_first(self, losses):
        for index, loss in enumerate(losses):
            self.save_and_check(self.next_checkpoint(1, index == 0, loss, False))

    @rule(changes=st.sampled_from(range(25)), **SAVES)
    def crash_in_a_save(self, changes, **how):
        self.save_and_check(self.next_checkpoint(**how), crash_after=changes)
        self.end_trainer()

    @rule(advance=st.integers(0, 1), has_state=st.booleans(), loss=LOSSES)
    def save_the_same_weights_again(self, advance, has_state, loss):
        """As a run does that adds metrics to a step, or that takes a step again bit for bit."""
        self.need_a_trainer()
        there = [each for each in self.saved if each.step == self.step + advance]
        if [(each.name, each.run) for each in there] != [(f"step-{self.step + advance}", self.run)]:
            return
        if not there[0].is_write_protected and not self.has_undeletable:
            HAPPENED["saves of the same weights"] += 1
            new = self.next_checkpoint(advance, has_state, loss, False)
            self.save_and_check(dataclasses.replace(new, weights=there[0].weights), same=there[0])

    def resume_and_check(self, name, expected):
        try:
            step, *weights = self.trainer.call("resume", name=name)
        except Refused as error:
            assert expected is None and (self.saved or self.set_aside()), error
            assert str(error).startswith("CheckpointError"), error
            return self.end_trainer()
        if step is None:
            assert not self.saved and not self.set_aside(), "the run starts over"
            return self.begin_attempt(next(self.numbers), 0, is_resumed=False)
        assert expected and (step, *weights) == (expected.step, expected.weights, expected.weights)
        self.begin_attempt(expected.run, step, is_resumed=True)

    @rule(overwrites=st.sampled_from([False, False, True]))
    def restart_and_resume(self, overwrites):
        self.start_trainer(overwrites)
        self.resume_and_check(None, model.to_resume(self.saved))

    @rule(index=PICKS, restarts=st.booleans())
    def go_back(self, index, restarts):
        """To an older checkpoint, in a new process or beside the live publisher."""
        if not (picked := self.pick(index, lambda each: each.has_state)):
            return
        has_called = self.trainer and self.last
        if restarts or not has_called or picked.step >= self.step:
            self.start_trainer(overwrites=False)
        self.resume_and_check(picked.name, picked)

    @rule(first_step=st.sampled_from([0, 3, 20]), overwrites=st.booleans())
    def start_a_new_run(self, first_step, overwrites):
        self.start_trainer(overwrites)
        self.begin_attempt(next(self.numbers), first_step, is_resumed=False)

    @rule()
    def move_to_a_copy_with_links_followed(self):
        self.end_trainer()
        links = [each for each in self.path.glob("link-*") if each.is_symlink()]
        for link in links:
            target = next(each for each in self.saved if each.name == link.readlink().name)
            self.saved.append(dataclasses.replace(target, name=link.name, is_copy=True))
        for each in self.saved:
            each.is_linked_to = False
        old, self.path = self.path, self.root / str(next(self.numbers))
        dangling = [each.name for each in old.iterdir() if not each.exists()]
        shutil.copytree(old, self.path, ignore=lambda *_: dangling)
        remove(old)
        assert not self.removed_checkpoints()
        if self.saved:
            listed = json.loads(run("checkpoints", self.path / "latest", "--json").stdout)
            assert weights_in(Path(listed[0]["path"])) == model.by_age(self.saved)[-1].weights

    @rule(last=st.integers(1, 3))
    def prune_by_command(self, last):
        keep = dataclasses.replace(self.keep, last=last, best=None)
        flags = [f"--keep-last={last}", *([f"--keep-every={keep.every}"] if keep.every else [])]
        if self.keep.best and any(each.loss is not None for each in self.saved):
            keep = dataclasses.replace(keep, best=self.keep.best)
            flags += [f"--keep-best={keep.best}", "--metric=loss"]
        if self.trainer and self.last:
            assert "another writer" in run("checkpoints", self.path, "--prune", *flags).stderr
        self.end_trainer()
        done = run("checkpoints", self.path, "--prune", *flags)
        assert done.returncode == 0 or self.has_undeletable, done.stderr
        for old in self.removed_checkpoints():
            assert not model.is_wanted(old, [*self.saved, old], keep), f"{old} is lost"
        self.check_pruned(keep, {each.run for each in self.saved})

    @rule(index=PICKS)
    def link_to_one(self, index):
        if picked := self.pick(index, lambda each: not each.is_copy):
            (self.path / f"link-{next(self.numbers)}").symlink_to(picked.name)
            picked.is_linked_to = True

    @rule(index=PICKS)
    def write_protect_one(self, index):
        if picked := self.pick(index):
            subprocess.run(["chmod", "-R", "a-w", self.path / picked.name], check=True, timeout=60)
            picked.is_write_protected = True

    @rule(index=PICKS)
    def write_protect_a_part_of_one(self, index):
        """Pruning takes it out of sight, and then fails to delete it."""
        if picked := self.pick(index, lambda each: each.has_state):
            (self.path / picked.name / "resume").chmod(0o555)
            self.has_undeletable = True


@pytest.mark.timeout(7200)
def test_no_sequence_loses_a_checkpoint_starts_over_or_fills_the_disk():
    with saving_trainer.launcher() as Folder.launcher:
        run_sequences(Folder, quick=600)
    print(dict(HAPPENED))
    assert len(+HAPPENED) >= (5 if Folder.operations > 5000 else 3), HAPPENED
