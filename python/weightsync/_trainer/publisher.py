import contextlib
import operator
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Literal, Protocol

import torch.distributed as dist

from weightsync import _forks, _logging, _native
from weightsync._checkpoints.export.sidecars import Sidecars
from weightsync._checkpoints.options import Checkpoints
from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.save.saving import Metrics, Saving
from weightsync._engine import outside_views
from weightsync._errors import Error, Mismatch, seconds
from weightsync._group import group_for
from weightsync._model.describe import Described, Description, DescriptionState, Model
from weightsync._model.fp8 import DType, encoding_of
from weightsync._model.hf_layout.names import Naming, Renames, Skips, refuse_unmatched
from weightsync._model.peft.adapters import Choice, checked_choice
from weightsync._model.user_wrappers import Wrapper
from weightsync._trainer import full_tensors
from weightsync._trainer.engines import Engines, Listed, requirement_of
from weightsync._trainer.explanation import Explanation, explanation_of
from weightsync._trainer.update import Update

# How much longer ranks wait for each other than for an engine, so that its failure reaches all.
_GRACE_SECONDS = 5


class Tool(Protocol):
    """A command that publishes files, and is no trainer."""

    force: bool

    def on_bucket(self, done: float) -> None: ...


class Publisher:
    """Sends versions of a model's weights to engines, and saves them.

    Every rank of `group` creates it, and makes all calls in the same order.
    docs/api.md describes the options.
    """

    _forked = False
    _tool: Tool | None = None

    def __init__(
        self,
        model: Model,
        *,
        engines: Listed = (),
        checkpoints: str | os.PathLike[str] | Checkpoints | None = None,
        adapter: Choice = None,
        merge: bool = True,
        rename: Renames = (),
        skip: Skips = (),
        wrappers: Iterable[Wrapper] = (),
        ignore_config: str | Iterable[str] = (),
        dtype: DType = None,
        transport: str = "auto",
        snapshot: bool = True,
        delta: Literal["auto"] | bool = "auto",
        in_flight: Literal["finish", "keep", "abort"] = "finish",
        require: Literal["all"] | float = "all",
        backlog: Literal["wait", "skip"] = "wait",
        run_id: str | None = None,
        group: dist.ProcessGroup | None = None,
        token: str | None = None,
        timeout: float = 60,
        connect_timeout: float | None = None,
    ) -> None:
        timeout = seconds("timeout", timeout)
        patience = timeout if connect_timeout is None else connect_timeout
        patience = seconds("connect_timeout", patience)
        ranks = group_for(group, timeout + patience + _GRACE_SECONDS)
        listed = Engines(engines, ranks.rank if ranks else 0)
        if listed.has_clients and dtype is None:
            raise Error("a client does not tell its engine's dtype. Give it as dtype=")
        if not (checkpoints is None or isinstance(checkpoints, Checkpoints)):
            checkpoints = Checkpoints(checkpoints)
        for name, flag in (("merge", merge), ("snapshot", snapshot)):
            if not isinstance(flag, bool):
                raise Error(f"{name} must be True or False, not {flag!r}")
        if not (isinstance(delta, bool) or delta == "auto"):
            raise Error(f'delta must be "auto", True or False, not {delta!r}')
        if not (run_id is None or (isinstance(run_id, str) and run_id and run_id.isprintable())):
            raise Error(f"run_id must be a name, not {run_id!r}")
        _logging.start()

        self._ranks = ranks
        self._model = model
        self._merges = merge
        self._naming = Naming(rename, skip, wrappers)
        self._adapter = checked_choice(adapter)
        self._description_state = DescriptionState(ignore_config)
        self._lock = threading.Lock()
        if self._naming.has_skips:
            self._require_skips_to_match()
        self._saving = Saving(
            checkpoints, Ranks(ranks), model, self._adapter, self._naming, merge, copies=snapshot
        )
        self._sidecars = _OfTheCall(Sidecars(checkpoints, self._naming))
        self._last: tuple[Any, ...] | None = None  # the last call's occasion, for a final save

        def connect(describe: Description) -> _native.Publisher:
            return _native.Publisher(
                group=ranks,
                describe=describe,
                urls=listed.urls,
                list_urls=listed.list_urls,
                receivers=listed.receivers,
                sinks=listed.sinks,
                checkpoints=self._saving if checkpoints else None,
                sidecars=self._sidecars,
                dtype=encoding_of(dtype),
                checkpoint_dtype=encoding_of(checkpoints.dtype if checkpoints else None),
                transport=str(transport),
                snapshot=snapshot,
                bucket_bytes=full_tensors.BUCKET_BYTES,
                in_flight=str(in_flight),
                require=requirement_of(require),
                backlog=str(backlog),
                delta=delta if isinstance(delta, bool) else None,
                run_id=run_id or "",
                token=token,
                timeout=timeout,
                connect_timeout=patience,
                tool=self._tool,
            )

        self._native = self._connected(connect, bool(listed.sinks))
        outside_views.register(self, model)
        _forks.guard(self)
        self._pid = os.getpid()
        self._abandon = weakref.finalize(self, _finalize, self._native, self._lock, self._pid)

    def _require_skips_to_match(self) -> None:
        """Collective, as a pattern may match on one pipeline stage alone."""
        description = self._description()
        with contextlib.suppress(Exception):
            description.read()
        # A model that cannot be read is refused as the publisher connects.
        unmatched = sorted(self._naming.unmatched) if hasattr(description, "names") else []
        refuse_unmatched(set.intersection(*map(set, Ranks(self._ranks).poll(lambda: unmatched))))

    def _connected(
        self, connect: Callable[[Description], _native.Publisher], has_sinks: bool
    ) -> _native.Publisher:
        """Engines that do not take the computed weights may compute them as the trainer does."""
        try:
            with self._call() as describe:
                return connect(describe)
        except Mismatch as error:
            refusal = error
        checkpoints = self._saving.checkpoints
        exports = checkpoints is not None and checkpoints.export in ("auto", "model")
        mine = (
            self._description_state.has_computed,
            has_sinks,
            describe.failure is not None,
            exports,
        )
        told = zip(*Ranks(self._ranks).poll(lambda: mine), strict=True)
        has_computed, has_sinks, cannot_compute, exports = map(any, told)
        if not has_computed or has_sinks or (exports and cannot_compute):
            raise refusal
        self._description_state.computes = False
        self._saving.export_apart()
        try:
            with self._call() as describe:
                return connect(describe)
        except Mismatch as error:
            raise Mismatch(
                f"{refusal}\nThe tensors as they are do not fit either: {error}"
            ) from None

    def publish(
        self,
        step: int,
        *,
        save: bool | None = None,
        state: Mapping[str, Any] | None = None,
        metrics: Metrics | None = None,
        epoch: float | None = None,
    ) -> Update:
        """Returns once the weights are captured, and training may go on.

        With no `save`, the checkpoints' policy decides. With `state`, a checkpoint can be resumed.
        """
        with self._call() as describe:
            step, save = _checked(step), None if save is None else bool(save)
            with self._occasion(step, state, metrics, epoch) as occasion:
                return Update(self._native.publish(describe, step, save, occasion))

    def save(
        self,
        step: int,
        *,
        state: Mapping[str, Any] | None = None,
        metrics: Metrics | None = None,
        epoch: float | None = None,
        name: str | None = None,
    ) -> Update:
        """Writes a checkpoint in the background, and touches no engine."""
        with self._call() as describe:
            step = _checked(step)
            with self._occasion(step, state, metrics, epoch, name) as occasion:
                return Update(self._native.save(describe, step, occasion))

    @contextlib.contextmanager
    def _occasion(self, *given: Any) -> Iterator[tuple[Any, ...]]:
        yield self._saving.occasion(self._model, self._adapter, *given)
        if self._saving.checkpoints and self._saving.checkpoints.final:
            self._last = given[:4]

    def explain(self) -> Explanation:
        """Says what `publish` would do now, and refuses what would not fit. It sends nothing."""
        with self._call() as describe:
            return explanation_of(self._model, describe, self._native.preview(describe))

    def release(self) -> None:
        """Finishes pending work, and frees the memory that both sides keep for the next version."""
        with self._call():
            self._native.release()
            self._saving.release()
            if self._ranks is not None:
                self._ranks.release()

    def close(self) -> None:
        """Finishes pending work, and raises a failure that no `wait` has reported."""
        if self._forked:
            return
        with self._call() as describe:
            last, self._last = self._last, None
            try:
                if last is not None:
                    self._save_final(describe, last)
            finally:
                self._saving.release()
                self._native.close(True)

    def _save_final(self, describe: Callable[[], Described], last: tuple[Any, ...]) -> None:
        occasion = self._saving.occasion(self._model, self._adapter, *last)
        if not self._native.save_final(describe, occasion):
            message = f"the model has changed since step {last[0]}, so it is saved as 'final'"
            warnings.warn(f"weightsync: {message}", RuntimeWarning, stacklevel=3)

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        elif self._abandon.detach():  # with no collective, as the other ranks may not be coming
            _abandon(self._native, self._lock, self._pid, issubclass(kind, KeyboardInterrupt))

    def _description(self) -> Description:
        return Description(
            self._model, self._adapter, self._naming, self._merges, self._description_state
        )

    @contextlib.contextmanager
    def _call(self) -> Iterator[Description]:
        _forks.require_unforked(self)
        if not self._lock.acquire(blocking=False):
            raise Error("another thread is in a call of this publisher")
        description = self._description()
        self._sidecars.description = description
        try:
            yield description
        except Error as error:
            if description.failure is None or isinstance(description.failure, Error):
                raise
            raise error from description.failure
        finally:
            self._sidecars.description = None
            self._lock.release()


class _OfTheCall:
    """The sidecars of the model, as the call in progress has described it."""

    def __init__(self, sidecars: Sidecars) -> None:
        self._sidecars = sidecars
        self.description: Description | None = None

    def __call__(self, *form: Any) -> Any:
        assert self.description is not None
        return self._sidecars(self.description, *form)


def _checked(step: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(step, bool) and 0 <= operator.index(step) < 2**63:
            return operator.index(step)
    raise Error(f"step must be a whole number from 0 to 2**63 - 1, not {step!r}")


def _finalize(*arguments: Any) -> None:
    # The collector may run on a thread of the core's, which closing waits for.
    if threading.current_thread().name.startswith("Dummy-"):
        threading.Thread(target=_abandon, args=arguments, daemon=False).start()
    else:
        _abandon(*arguments)


def _abandon(
    native: _native.Publisher, lock: threading.Lock, pid: int, hurries: bool = False
) -> None:
    """Closes with no collective, and warns of a failure. After Ctrl-C, it waits for saves alone."""
    # A daemon thread may be in a call as the program ends.
    if os.getpid() != pid or not lock.acquire(timeout=_GRACE_SECONDS):
        return
    try:
        if hurries or _ends_by_ctrl_c():
            native.cancel()
        native.close(False)
    except Error as error:
        warnings.warn(f"weightsync: {error}", RuntimeWarning, stacklevel=1)
    except BaseException:
        _forks.keep_for_good(native)  # its destructor would wait, and with the GIL
        raise
    finally:
        lock.release()


def _ends_by_ctrl_c() -> bool:
    is_ending = not threading.main_thread().is_alive()
    return is_ending and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
