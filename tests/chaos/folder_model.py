"""What docs/checkpoints.md promises of a run's folder, written without weightsync's code."""

import dataclasses


@dataclasses.dataclass
class Saved:
    name: str
    weights: int
    run: int
    attempt: int  # counts starts and resumes, over all runs
    step: int
    has_state: bool
    loss: int | None
    is_named: bool
    is_copy: bool = False  # of a checkpoint, where the user's link to it was
    is_linked_to: bool = False
    is_write_protected: bool = False

    @property
    def is_the_users(self):
        return self.is_copy or self.is_linked_to or self.is_write_protected


@dataclasses.dataclass(frozen=True)
class Keep:
    last: int | None = None
    every: int | None = None
    best: int | None = None

    def __bool__(self):
        return bool(self.last or self.every or self.best)


def by_age(folder):
    """A run's last checkpoint has its latest attempt, and the run with the latest one is newest."""
    own = [each for each in folder if not each.is_copy]

    def age(saved):
        attempts = [each.attempt for each in own if each.run == saved.run]
        of_copies = max(each.attempt for each in folder if each.run == saved.run)
        run = bool(attempts), max(attempts, default=of_copies)
        return run, saved.attempt, saved.step, not saved.is_copy

    return sorted(folder, key=age)


def to_resume(folder):
    return next((each for each in reversed(by_age(folder)) if each.has_state), None)


def _run_of(saved, folder):
    return [each for each in by_age(folder) if each.run == saved.run and not each.is_copy]


def is_best(saved, folder, keep):
    rated = [each for each in _run_of(saved, folder) if each.loss is not None]
    return saved in sorted(rated, key=lambda each: each.loss)[: keep.best or 0]


def is_last_with_state(saved, folder):
    return saved is to_resume(_run_of(saved, folder))


def is_wanted(saved, folder, keep):
    """Whether pruning must leave it."""
    if not keep or saved.is_the_users or saved.is_named:
        return True
    run = _run_of(saved, folder)
    reached = [each for each in run if each.step <= run[-1].step]
    at_its_step = [each for each in run if each.step == saved.step and not each.is_named]
    return (
        saved not in reached
        or saved in reached[-(keep.last or 1) :]
        or (bool(keep.every) and saved.step % keep.every == 0 and saved is at_its_step[-1])
        or is_best(saved, folder, keep)
        or is_last_with_state(saved, folder)
    )


def may_replace(new, old, folder, keep, overwrites):
    """`folder` has both."""
    if (old.step, old.is_named) != (new.step, new.is_named) or old.is_write_protected:
        return False
    if old.is_copy or (old.run != new.run and not overwrites):
        return False
    if overwrites and new.is_named:
        return True
    is_needed = old.run == new.run and is_last_with_state(old, folder)
    return not (old.is_named or old.is_linked_to or is_best(old, folder, keep) or is_needed)
