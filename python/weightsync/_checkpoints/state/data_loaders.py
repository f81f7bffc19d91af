"""Saves and restores the position and order of torchdata's and Accelerate's data loaders."""

from collections.abc import Iterator
from typing import Any

from torch.utils import data

from weightsync._errors import CheckpointError
from weightsync._model.module_kinds import derives

_ORDER = "weightsync_order"  # the key that is added to a loader's state dict
_TORCHDATA = "torchdata.stateful_dataloader"
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def _is_accelerates(loader: Any) -> bool:
    return derives(type(loader), "accelerate.data_loader", "DataLoaderAdapter")


def _is_seedable(sampler: Any) -> bool:
    return derives(type(sampler), "accelerate.data_loader", "SeedableRandomSampler")


def is_data_loader(value: Any) -> bool:
    return _is_accelerates(value) or derives(type(value), _TORCHDATA, "StatefulDataLoader")


def _samplers_of(loader: Any) -> Iterator[Any]:
    """Yields the nested samplers, from the outermost to the one that decides the order."""
    inner = loader
    while True:
        parts = (getattr(inner, name, None) for name in ("batch_sampler", "sampler"))
        if (inner := next((each for each in parts if each is not None), None)) is None:
            return
        yield inner


def _unrecorded_shuffle(loader: Any) -> Any:
    """Returns the sampler, if any, that shuffles with a seed that is not saved anywhere."""
    is_asked = True  # whether the loader asks this sampler for its state
    # Accelerate's loader may have begun its first epoch before the seedable sampler was put in.
    has_begun_early = loader.num_workers > 0
    for sampler in _samplers_of(loader):
        is_torchdatas = derives(type(sampler), f"{_TORCHDATA}.sampler", "RandomSampler")
        if is_asked and (is_torchdatas or hasattr(sampler, "state_dict")):
            return None
        if _is_seedable(sampler) and not has_begun_early:
            return None
        is_grouped = derives(type(sampler), "transformers.trainer_pt_utils", "LengthGroupedSampler")
        if is_torchdatas or is_grouped or isinstance(sampler, _SHUFFLING):
            return sampler
        is_asked &= derives(type(sampler), f"{_TORCHDATA}.sampler", "BatchSampler")
        has_begun_early |= is_asked
    return None


class DataLoaderState:
    """Gets and sets a data loader's state, adding the epoch and seed that its state dict lacks.

    The constructor refuses a loader whose order could not be restored.
    """

    def __init__(self, path: str, loader: Any) -> None:
        self._loader, self._is_accelerates = loader, _is_accelerates(loader)
        if self._is_accelerates and not getattr(loader, "use_stateful_dataloader", False):
            raise CheckpointError(
                f"state[{path!r}] is a data loader of Accelerate's that does not record its "
                "position. Create the Accelerator with "
                "dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)"
            )
        self._base = loader.base_dataloader if self._is_accelerates else loader
        if (sampler := _unrecorded_shuffle(self._base)) is not None:
            advice = (
                "Give the loader sampler=DistributedSampler(dataset, num_replicas=1, rank=0) in "
                "place of shuffle=True, which Accelerate still splits over the ranks"
                if self._is_accelerates
                else "Pass shuffle=True, or a sampler that has state_dict and load_state_dict"
            )
            raise CheckpointError(
                f"state[{path!r}] shuffles with a {type(sampler).__name__} whose order is not "
                f"recorded, so a resumed run would repeat some samples and skip others. {advice}"
            )
        self._by_epoch = [
            each
            for each in _samplers_of(self._base)
            if _is_seedable(each) or isinstance(each, data.DistributedSampler)
        ]

    def get(self) -> dict[str, Any]:
        state = dict(self._loader.state_dict())
        order: dict[str, int] = {}
        for sampler in self._by_epoch:
            order["epoch"] = sampler.epoch
            if _is_seedable(sampler):
                order["seed"] = sampler.initial_seed
        if self._is_accelerates:
            loader = self._loader
            # Accelerate counts an epoch only when it is asked for a batch beyond the last.
            is_running = any(each is loader for each in loader.gradient_state.dataloader_references)
            order["epoch"] = loader.iteration + (is_running and loader.end_of_dataloader)
            # A rank that receives dispatched batches still has the flag from the last epoch.
            if is_running:
                state["_iterator_finished"] = loader.end_of_dataloader
        return state | {_ORDER: order}

    def mismatch(self, saved: Any) -> str | None:
        """Returns why `saved` cannot be restored exactly, or None."""
        is_shuffled = any(getattr(each, "shuffle", True) for each in self._by_epoch)
        if self._is_accelerates and is_shuffled and _ORDER not in saved:
            return "was saved without the epoch that its order depends on"
        return None

    def set(self, saved: dict[str, Any]) -> None:
        state = dict(saved)
        order = state.pop(_ORDER, {})
        for sampler in self._by_epoch:
            sampler.set_epoch(order.get("epoch", sampler.epoch))
            if _is_seedable(sampler):
                sampler.initial_seed = order.get("seed", sampler.initial_seed)
        if self._is_accelerates:
            self._loader.set_epoch(order.get("epoch", self._loader.iteration))
            self._loader.dl_state_dict = state  # state_dict returns this until the next batch
        self._loader.load_state_dict(state)
        # Create the iterator now, because that draws from torch's generator.
        self._base.state_dict()
        _correct_count(self._base._iterator, state)


def _correct_count(iterator: Any, saved: dict[str, Any]) -> None:
    """Works around torchdata, which counts skipped batches twice if the dataset has no state.

    After a second resume, the loader would otherwise skip too many batches.
    """
    if "_num_yielded" in saved:
        iterator._num_yielded = saved["_num_yielded"]
    elif "_snapshot" in saved:  # a loader with worker processes
        count = saved["_snapshot"]["_snapshot_step"] + saved["_steps_since_snapshot"]
        iterator._snapshot["_snapshot_step"] -= iterator._num_yielded - count
        iterator._num_yielded = count
