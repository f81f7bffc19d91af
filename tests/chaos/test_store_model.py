"""Random sequences of writers, rollbacks, damage and followers, against a model of one store."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import stateful
from hypothesis import strategies as st

import outside
import weightsync
from reference import assert_same
from sequences import Machine, run_sequences
from stores import copy_of, entries_of, following, nudge, tensors

ROWS = 3


class Followers(Machine):
    """The model is `log`: the step and the weights of each entry that has become visible."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="weightsync-"))
        self.writers, self.engines, self.log = [], [], []
        self.step, self.owner = 0, -1
        self.is_damaged = self.was_ever_damaged = self.was_rolled_back = False

    def teardown(self):
        for each, _ in self.writers + self.engines:
            each.close()
        shutil.rmtree(self.folder)

    @stateful.initialize(anchor_every=st.integers(1, 4), keep_last=st.sampled_from([2, 3, None]))
    def choose(self, anchor_every, keep_last):
        self.store = weightsync.Store(self.folder, anchor_every=anchor_every, keep_last=keep_last)
        self.start_a_trainer()
        self.start_an_engine("copy")

    @stateful.rule()
    def start_a_trainer(self):
        model = tensors(len(self.writers), ROWS)
        self.writers.append((weightsync.Publisher(model, store=self.store), model))

    @stateful.rule(swap=st.sampled_from(["flip", "copy"]))
    def start_an_engine(self, swap):
        if len(self.engines) == 3:
            self.engines.pop(0)[0].close()
        model = tensors(999, ROWS)
        options = {"listen": None, "follow": self.store, "swap": swap}
        self.engines.append((weightsync.Receiver(model, **options), model))

    @stateful.rule(age=st.integers(0, 1), count=st.integers(1, 4), is_dense=st.booleans())
    def publish(self, age, count, is_dense):
        index = max(len(self.writers) - 1 - age, 0)
        publisher, model = self.writers[index]
        for _ in range(count):
            self.step += 1
            model["large"].neg_() if is_dense else nudge(model, self.step)
            if index < self.owner:
                with pytest.raises(weightsync.Fenced):
                    publisher.publish(self.step).wait()
                continue
            report = publisher.publish(self.step).wait()
            self.log.append((self.step, copy_of(model)))
            self.owner, self.was_rolled_back = index, False
            self.is_damaged &= report.stored != "anchor"

    @stateful.precondition(lambda self: not self.was_ever_damaged)
    @stateful.rule()
    def roll_back(self):
        is_possible = len(self.log) > 1 and not self.was_rolled_back
        assert (outside.run("rollback", self.folder).returncode == 0) == is_possible
        if is_possible:
            self.log.append(self.log[-2])
            self.was_rolled_back = True

    @stateful.precondition(lambda self: self.log)
    @stateful.rule(of_anchor=st.booleans())
    def damage(self, of_anchor):
        record = json.loads(entries_of(self.folder)[-1].read_text())
        own = (
            f"anchors/{record['anchor']}/*.safetensors"
            if of_anchor
            else f"deltas/{record['key']}/*"
        )
        for path in self.folder.glob(own):
            path.write_bytes(path.read_bytes()[:-2] + b"\x55\x2a")
            self.is_damaged = self.was_ever_damaged = True

    @stateful.precondition(lambda self: not self.was_ever_damaged)
    @stateful.rule()
    def write_to_an_engines_weights_and_publish(self):
        receiver, model = self.engines[-1]
        with receiver.pin():
            model["small"].add_(1)
        self.publish(0, 1, False)

    @stateful.invariant()
    def every_engine_serves_the_newest_version_or_keeps_a_whole_one_and_says_why(self):
        for receiver, model in self.engines if self.log else ():

            def has_settled(receiver=receiver):
                is_stuck = self.is_damaged and following(receiver)["error"]
                return is_stuck or receiver.version == self.log[-1][0]

            outside.until(has_settled)
            with receiver.pin() as step:
                assert_same(model, dict(self.log).get(step) or tensors(999, ROWS))


@pytest.mark.timeout(7200)
def test_no_sequence_serves_a_wrong_or_a_stale_version():
    run_sequences(Followers, 250, length=25)
