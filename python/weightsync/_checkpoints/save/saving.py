"""A publisher's checkpoint settings and callbacks, which binding/checkpoints.cc reads."""

import functools
import hashlib
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from weightsync import _native
from weightsync._checkpoints.export.sidecars import Sidecars
from weightsync._checkpoints.export.whole_model import export_naming, export_walk
from weightsync._checkpoints.name_template import name_from, require_name
from weightsync._checkpoints.options import Checkpoints, bytes_in, listed, local_folder
from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.resumed import last_for
from weightsync._checkpoints.save.capture import StateCapturer
from weightsync._checkpoints.state.holdings import Holdings
from weightsync._checkpoints.upload.uploads import Uploads
from weightsync._errors import CheckpointError, Error, require_utf8
from weightsync._model.describe import Description, Model
from weightsync._model.hf_layout.names import Naming
from weightsync._model.peft.adapters import Choice
from weightsync._model.tensors import PARAMETER
from weightsync._model.walk import Walk

Metrics = Mapping[str, Any]


def _trainable_walk(model: Model, *_: object) -> Walk:
    walk = Walk({})
    trainable = Holdings(model).trainable()
    walk.entries = [(each.peft_name, each.shard, PARAMETER, ()) for each in trainable]
    if not walk.entries:
        raise CheckpointError("export='trainable' finds no parameter that requires a gradient")
    return walk


class SaveContext:
    """Prepares a publisher's saves. The constructor is collective.

    Only rank 0's `checkpoints` is used, and other ranks may pass None. The binding reads
    `checkpoints`, `folder`, `shard_bytes`, `uploads`, `on_export`, `checksums` and `resumed` by
    name.
    """

    def __init__(
        self,
        checkpoints: Checkpoints | None,
        ranks: Ranks,
        model: Model,
        adapter: Choice,
        naming: Naming,
        merges: bool,
        copies: bool,
    ) -> None:
        self.checkpoints = checkpoints
        self.folder = os.fsencode(local_folder(checkpoints)) if checkpoints else b""
        self.shard_bytes = bytes_in(checkpoints.shard_size) if checkpoints else 0
        self.uploads: Uploads | None = None
        self.on_export: Callable[[bytes], None] | None = None
        self.checksums: Callable[[bytes, list[str]], dict[str, bytes]] | None = None
        self._export, locations = ranks.run_on_rank_zero(self._set_up)
        as_sent = "model" if merges else "adapter"
        if self._export == "auto":
            self._export = as_sent
        is_loaded = self._export in ("model", "adapter")
        own_naming = export_naming(model, adapter, naming, ranks) if is_loaded else None
        if self._export is None or (self._export == as_sent and own_naming is None):
            # Export the tensors that the engines get, which needs no second capture.
            self._export = "auto"
        self._export_naming = own_naming or naming.with_same_rules()
        self._export_sidecars = Sidecars(checkpoints, self._export_naming)
        hardlinks = _native.HardlinkIndex(list(map(os.fsencode, locations))) if locations else None
        self._capturer = StateCapturer(ranks, hardlinks, copies)

    def _set_up(self) -> tuple[str | None, list[str]]:
        """Runs on rank 0. Returns the kind of export, and the folders to search for hard links.

        The kind is None if there is no checkpoint folder. A save hard-links its frozen weights to
        an identical file in one of those folders.
        """
        given = self.checkpoints
        if given is None:
            return None, []
        folder = local_folder(given)
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            # Warn now, because the first save may be hours into the run.
            message = f"saving to {folder} will fail: {nearest} is not a folder that can be written"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        if given.upload or given.mlflow:
            self.uploads = Uploads(given, folder)
        if given.on_export:
            self.on_export = functools.partial(_run_on_export, given.on_export)
        if given.checksums:
            self.checksums = functools.partial(_checksums, listed(given.checksums))
        share = _native.is_in_memory(os.fsencode(nearest)) if given.share is None else given.share
        locations = [] if share is False else [folder]
        if not isinstance(share, bool):
            locations.insert(0, local_folder(share))
        return given.export, list(map(str, locations))

    def resumed(self) -> _native.Resumed | None:
        assert self.checkpoints is not None
        return last_for(self.checkpoints, Path(os.fsdecode(self.folder)))

    def export_separately(self) -> None:
        """Captures exports separately, because the engines get other tensors than an export has."""
        if self._export == "auto":
            self._export = "model"

    def release(self) -> None:
        self._capturer.release()

    def make_save_args(
        self,
        model: Model,
        adapter: Choice,
        step: int,
        state: Mapping[str, Any] | None,
        metrics: Metrics | None,
        epoch: float | None,
        name: str | None = None,
    ) -> _native.SaveArgs:
        if self.uploads:
            self.uploads.prepare()
        description: Description | None = None
        if self._export == "trainable":
            description = Description(model, None, Naming((), (), ()), new_walk=_trainable_walk)
        elif self._export in ("model", "adapter"):
            naming, merges = self._export_naming, self._export == "model"
            description = Description(model, adapter, naming, merges, new_walk=export_walk)
        if epoch is not None and not 0 <= (epoch := _number("epoch", epoch)) < 2**53:
            raise Error(f"epoch must be a number from 0, not {epoch!r}")
        capturer = self._capturer
        return _native.SaveArgs(
            epoch=epoch,
            exports=self._export != "none",
            exported=description,
            sidecars=description and functools.partial(self._export_sidecars, description),
            label=functools.partial(self._label, step, metrics or {}, epoch, name),
            state=None if state is None else functools.partial(capturer, model, state),
            check_state=None if state is None else functools.partial(capturer.check, model, state),
        )

    def _label(
        self, step: int, metrics: Metrics, epoch: float | None, name: str | None
    ) -> _native.CheckpointLabel:
        """Returns the checkpoint's name, whether the caller chose it, and the finite metrics."""
        assert self.checkpoints is not None
        if not isinstance(metrics, Mapping) or not all(type(key) is str for key in metrics):
            raise CheckpointError("metrics must be a dict of numbers, by their names")
        for key in metrics:
            require_utf8("the name of a metric", key, CheckpointError)
        numbers = {key: _number(key, value) for key, value in metrics.items()}
        if numbers and (self.checkpoints.metric or next(iter(numbers))) not in numbers:
            message = (
                f"step {step} has no metric {self.checkpoints.metric!r}, so keep_best skips it"
            )
            warnings.warn(f"weightsync: {message}", RuntimeWarning, stacklevel=1)
        own = name_from(self.checkpoints.name, step, epoch, numbers) if name is None else str(name)
        require_name(own)
        finite = {key: value for key, value in numbers.items() if math.isfinite(value)}
        return _native.CheckpointLabel(own, name is not None, None, finite)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, str | bytes):
        try:
            return float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            pass
    raise CheckpointError(f"{name} must be a number, not {value!r}")


def _run_on_export(function: Callable[[Path], object], draft: bytes) -> None:
    folder = Path(os.fsdecode(draft))
    try:
        function(folder)
    except Exception as error:  # this is the user's own code
        raise CheckpointError(f"on_export failed with {type(error).__name__}: {error}") from error
    for path in folder.rglob("*"):
        require_utf8("the name of a file that on_export made", path.name, CheckpointError)


def _checksums(kinds: Sequence[str], draft: bytes, names: list[str]) -> dict[str, bytes]:
    """Returns the files SHA256SUMS or MD5SUMS for the files `names` in the folder `draft`."""
    lines = dict.fromkeys(kinds, "")
    for name in names:
        hashes = {kind: hashlib.new(kind, usedforsecurity=False) for kind in lines}
        with Path(os.fsdecode(draft), name).open("rb") as file:
            while block := file.read(4 << 20):
                for each in hashes.values():
                    each.update(block)
        shown = name.replace("\\", "\\\\").replace("\n", "\\n")
        mark = "" if shown == name else "\\"  # coreutils marks an escaped name in this way
        for kind, each in hashes.items():
            lines[kind] += f"{mark}{each.hexdigest()}  {shown}\n"
    return {f"{kind.upper()}SUMS": text.encode() for kind, text in lines.items()}
