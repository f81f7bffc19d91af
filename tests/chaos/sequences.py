"""Runs a model-based test: seeded sequences of operations, of which a failing one is shrunk.

MODEL_OPERATIONS says how many operations to run in all, and CHAOS_SEED picks other sequences.
"""

import itertools
import os

import hypothesis
from hypothesis import stateful

SEED = int(os.environ.get("CHAOS_SEED", "0"))


class Machine(stateful.RuleBasedStateMachine):
    """Its rules are the operations. Each compares the real code with the model."""

    operations = 0
    _counts = False

    @stateful.rule()
    def _skip(self):
        """Shrinking first turns needless operations into the first rule, so that must be free."""
        self._counts = False

    @stateful.invariant()
    def count_the_operation(self):
        type(self).operations += self._counts
        self._counts = True


def run_sequences(machine, quick, length=50):
    """Runs `quick` operations unless MODEL_OPERATIONS is set, in sequences of up to `length`."""
    wanted = int(os.environ.get("MODEL_OPERATIONS", quick))
    machine.operations = 0
    for batch in itertools.count():
        if (left := wanted - machine.operations) <= 0:
            break
        settings = hypothesis.settings(
            max_examples=min(left // length + 2, 100),
            stateful_step_count=length,
            deadline=None,
            database=None,
            derandomize=False,
            report_multiple_bugs=False,
            phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        seeded = hypothesis.seed(SEED * 1000 + batch)(machine)
        stateful.run_state_machine_as_test(seeded, settings=settings)
    print(f"{machine.__name__}: {machine.operations} operations with no violation")
