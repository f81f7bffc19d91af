"""The Publisher: checks its options, and runs each call in the C++ core."""

import contextlib
import operator
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Literal

import torch.distributed as dist

from weightsync import _forks, _logging, _native
from weightsync._checkpoints.export.sidecars import Sidecars
from weightsync._checkpoints.options import Checkpoints
from weightsync._checkpoints.options import listed as listed_locations
from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.save.saving import Metrics, SaveContext
from weightsync._engine import outside_views
from weightsync._errors import Error, Mismatch, seconds
from weightsync._group import group_for
from weightsync._model.describe import Description, DescriptionState, Model
from weightsync._model.fp8 import DType, encoding_of
from weightsync._model.hf_layout.names import Naming, Renames, Skips, refuse_unmatched
from weightsync._model.peft.adapters import Choice, checked_choice
from weightsync._model.user_wrappers import Wrapper
from weightsync._remote.locations import Location, StoreAccess, access_to, location_of
from weightsync._remote.store import Store
from weightsync._trainer import full_tensors
from weightsync._trainer.engines import Engines, EnginesOption, requirement_of
from weightsync._trainer.explanation import Explanation, explanation_of
from weightsync._trainer.update import Update


class Publisher:
    """Sends versions of a model's weights to engines, and saves them.

    Every rank of `group` creates it, and makes all calls in the same order. Only one thread at a
    time may be in a call, and a forked child cannot use it. docs/api.md describes the options.
    """

    _forked = False
    # The commands that publish from files, and not from a trainer, set these before __init__.
    _on_bucket: Callable[[float], None] | None = None
    _force = False

    def __init__(
        self,
        model: Model,
        *,
        engines: EnginesOption = (),
        checkpoints: str | os.PathLike[str] | Checkpoints | None = None,
        store: Location | Store | None = None,
        adapter: Choice = None,
        merge: bool = True,
        serve_as: str | None = None,
        rename: Renames = (),
        skip: Skips = (),
        wrappers: Iterable[Wrapper] = (),
        ignore_config: str | Iterable[str] = (),
        dtype: DType = None,
        transport: str = "auto",
        snapshot: bool = True,
        delta: Literal["auto"] | bool = "auto",
        fan_out: Literal["auto"] | bool = "auto",
        in_flight: Literal["finish", "keep", "abort"] = "finish",
        require: Literal["all"] | float = "all",
        backlog: Literal["wait", "skip"] = "wait",
        run_id: str | None = None,
        group: dist.ProcessGroup | None = None,
        token: str | None = None,
        timeout: float = 60,
        connect_timeout: float | None = None,
        drain_timeout: float | None = None,
    ) -> None:
        timeout = seconds("timeout", timeout)
        connect_seconds = timeout if connect_timeout is None else connect_timeout
        connect_seconds = seconds("connect_timeout", connect_seconds)
        if drain_timeout is not None:
            drain_timeout = seconds("drain_timeout", drain_timeout)
        ranks = group_for(group, timeout + connect_seconds + _native.GRACE_SECONDS)
        listed = Engines(engines, ranks.rank if ranks else 0)
        if listed.has_clients and dtype is None:
            raise Error("a client does not tell its engine's dtype. Give it as dtype=")
        if not (checkpoints is None or isinstance(checkpoints, Checkpoints)):
            checkpoints = Checkpoints(checkpoints)
        if not (store is None or isinstance(store, Store)):
            store = Store(store)
        store_access = _access_to(store, checkpoints, timeout) if store else None
        for name, flag in (("merge", merge), ("snapshot", snapshot)):
            if not isinstance(flag, bool):
                raise Error(f"{name} must be True or False, not {flag!r}")
        for name, setting in (("delta", delta), ("fan_out", fan_out)):
            if not (isinstance(setting, bool) or setting == "auto"):
                raise Error(f'{name} must be "auto", True or False, not {setting!r}')
        if not (run_id is None or (isinstance(run_id, str) and run_id and run_id.isprintable())):
            raise Error(f"run_id must be a name, not {run_id!r}")
        if serve_as is not None:
            listed.require_can_serve_as(serve_as, merge, in_flight)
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
        self._saving = SaveContext(
            checkpoints, Ranks(ranks), model, self._adapter, self._naming, merge, copies=snapshot
        )
        self._sidecars = Sidecars(checkpoints, self._naming)
        self._last_save_args: tuple[Any, ...] | None = None  # kept for the final save

        def connect(describe: Description) -> _native.Publisher:
            return _native.Publisher(
                group=ranks,
                describe=describe,
                urls=listed.urls,
                list_urls=listed.list_urls,
                receivers=listed.receivers,
                sinks=listed.sinks,
                checkpoints=self._saving if checkpoints else None,
                sidecars=self._sidecars.for_current_call,
                dtype=encoding_of(dtype),
                checkpoint_dtype=encoding_of(checkpoints.dtype if checkpoints else None),
                transport=str(transport),
                snapshot=snapshot,
                bucket_bytes=full_tensors.BUCKET_BYTES,
                in_flight=str(in_flight),
                require=requirement_of(require),
                backlog=str(backlog),
                delta=delta if isinstance(delta, bool) else None,
                fan_out=fan_out if isinstance(fan_out, bool) else None,
                run_id=run_id or "",
                serve_as=serve_as or "",
                token=token,
                timeout=timeout,
                connect_timeout=connect_seconds,
                drain_timeout=drain_timeout,
                on_bucket=self._on_bucket,
                force=self._force,
                store=store,
                store_access=store_access,
            )

        self._native = self._connect_with_fallback(connect, bool(listed.sinks))
        outside_views.register(self, model)
        _forks.guard(self)
        self._pid = os.getpid()
        self._abandon = weakref.finalize(self, _finalize, self._native, self._lock, self._pid)

    def _require_skips_to_match(self) -> None:
        """Refuses unused `skip` patterns. Collective, as a pattern may match on only one stage."""
        description = self._description()
        with contextlib.suppress(Exception):
            description.read()
        # If the model cannot be read, the error is reported later, when the publisher connects.
        unmatched = sorted(self._naming.unmatched) if hasattr(description, "names") else []
        refuse_unmatched(
            set.intersection(*map(set, Ranks(self._ranks).run_on_all(lambda: unmatched)))
        )

    def _connect_with_fallback(
        self, connect: Callable[[Description], _native.Publisher], has_sinks: bool
    ) -> _native.Publisher:
        """Connects to the engines, with a second attempt for models that have computed weights.

        The first attempt offers the computed weights (see _model/computed.py). An engine that is
        built like the trainer needs their source tensors instead. So after a Mismatch, the ranks
        agree on whether to offer those.
        """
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
        gathered = zip(*Ranks(self._ranks).run_on_all(lambda: mine), strict=True)
        has_computed, has_sinks, cannot_compute, exports = map(any, gathered)
        if not has_computed or has_sinks or (exports and cannot_compute):
            raise refusal
        self._description_state.computes = False
        self._saving.export_separately()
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
        """Returns once the weights are captured, so that training can continue.

        If `save` is None, the `checkpoints` option decides whether to save this version. A
        checkpoint that is saved with `state` can be resumed from.
        """
        with self._call() as describe:
            step, save = _checked_step(step), None if save is None else bool(save)
            with self._save_args(step, state, metrics, epoch) as save_args:
                return Update(self._native.publish(describe, save_args, step, save))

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
            step = _checked_step(step)
            with self._save_args(step, state, metrics, epoch, name) as save_args:
                return Update(self._native.save(describe, save_args, step))

    @contextlib.contextmanager
    def _save_args(self, *given: Any) -> Iterator[_native.SaveArgs]:
        yield self._saving.make_save_args(self._model, self._adapter, *given)
        if self._saving.checkpoints and self._saving.checkpoints.final:
            self._last_save_args = given[:4]

    def explain(self) -> Explanation:
        """Reports what `publish` would do now, or raises its mismatch. It sends no weights."""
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
            last, self._last_save_args = self._last_save_args, None
            try:
                if last is not None:
                    self._save_final(describe, last)
                if self._saving.uploads:
                    self._saving.uploads.has_run_ended = True
            finally:
                self._saving.release()
                self._native.close(True)

    def _save_final(self, describe: Description, last: tuple[Any, ...]) -> None:
        save_args = self._saving.make_save_args(self._model, self._adapter, *last)
        if not self._native.save_final(describe, save_args):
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
        elif self._abandon.detach():  # no collective, as the other ranks may never get here
            _abandon(self._native, self._lock, self._pid, issubclass(kind, KeyboardInterrupt))

    def _description(self) -> Description:
        return Description(
            self._model, self._adapter, self._naming, self._merges, self._description_state
        )

    @contextlib.contextmanager
    def _call(self) -> Iterator[Description]:
        """Locks the publisher for one call, and yields a Description for the core to read.

        If reading the model raised an exception that is not ours, that exception becomes the cause
        of the core's error.
        """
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


def _access_to(store: Store, checkpoints: Checkpoints | None, timeout: float) -> StoreAccess:
    access = access_to("store", store.url, timeout)
    taken = [checkpoints.folder, *listed_locations(checkpoints.upload)] if checkpoints else []
    if location_of(store.url) in map(location_of, taken):
        raise Error("the store and the checkpoints need a folder each, as each prunes its own")
    return access


def _checked_step(step: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(step, bool) and 0 <= operator.index(step) < 2**63:
            return operator.index(step)
    raise Error(f"step must be a whole number from 0 to 2**63 - 1, not {step!r}")


def _finalize(*arguments: Any) -> None:
    # The garbage collector may run on one of the core's threads, and closing waits for those.
    if threading.current_thread().name.startswith("Dummy-"):
        threading.Thread(target=_abandon, args=arguments, daemon=False).start()
    else:
        _abandon(*arguments)


def _abandon(
    native: _native.Publisher, lock: threading.Lock, pid: int, interrupted: bool = False
) -> None:
    """Closes without a collective, and warns of a failure. After Ctrl-C, only saves are awaited."""
    # A daemon thread may be in a call as the program ends.
    if os.getpid() != pid or not lock.acquire(timeout=_native.GRACE_SECONDS):
        return
    try:
        if interrupted or _ends_by_ctrl_c():
            native.cancel()
        native.close(False)
    except Error as error:
        warnings.warn(f"weightsync: {error}", RuntimeWarning, stacklevel=1)
    except BaseException:
        _forks.leak(native)  # its destructor would block while holding the GIL
        raise
    finally:
        lock.release()


def _ends_by_ctrl_c() -> bool:
    is_ending = not threading.main_thread().is_alive()
    return is_ending and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
