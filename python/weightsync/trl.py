"""Drop-in replacements for TRL's trainers, which update vLLM through weightsync."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, cast
from unittest import mock

import torch
import trl
from transformers import TrainerCallback
from trl.generation import vllm_generation
from trl.generation.vllm_client import VLLMClient

from weightsync._engine.loaders import Named
from weightsync._engine.receiver import Receiver
from weightsync._errors import Error, Mismatch
from weightsync._trainer.callbacks import TrainerSaves, checked_options, metrics_at_this_step
from weightsync._trainer.publisher import Publisher

__all__ = ["AsyncGRPOTrainer", "GRPOTrainer", "RLOOTrainer"]


class _Publishing:
    """Gives a trainer a Publisher for as long as it trains. It comes before TRL's class."""

    model: Any
    state: Any

    def __init__(
        self, *arguments: Any, weightsync: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        """`weightsync` holds Publisher options. Engines listed there also get each version."""
        self._publisher_options = checked_options(dict(weightsync or {}))
        if self._publisher_options.get("merge") is False:
            raise Error("TRL asks vLLM for its base model, so the adapter must be merged")
        self._publishing = contextlib.ExitStack()
        self._publisher: Publisher | None = None
        self._published_model: object = None
        self._saver = _SaveCallback()
        with _without_trls_own_transfer():
            super().__init__(*arguments, **options)
        cast(Any, self).add_callback(self._saver)

    def train(self, *arguments: Any, **options: Any) -> Any:
        try:
            with self._publishing:
                return cast(Any, super()).train(*arguments, **options)
        finally:
            self._publisher = self._saver.saves = None

    def _connect(self) -> tuple[str | Receiver, dict[str, Any]]:
        """Returns TRL's vLLM, and the defaults of the Publisher's options for it."""
        raise NotImplementedError

    def _publish(self, releases: bool = False) -> None:
        # The model is sharded only once training has begun.
        if self._publisher is None or self._published_model is not self.model:
            self._publishing.close()
            engine, options = self._connect()
            options |= self._publisher_options
            others = options.pop("engines", ())
            engines = [engine, *([others] if isinstance(others, str | Receiver) else others)]
            publisher = Publisher(self.model, engines=engines, **options)
            self._publisher = self._publishing.enter_context(publisher)
            self._published_model = self.model
            self._saver.saves = TrainerSaves(publisher, self.state.global_step, releases)
        self._publisher.publish(self.state.global_step, epoch=self.state.epoch or 0).wait("serving")
        if releases:
            self._publisher.release()


class _Synchronous(_Publishing):
    """For the trainers that generate through TRL's VLLMGeneration, between two steps."""

    vllm_generation: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        if not torch.accelerator.is_available():
            # vLLM's direct reload fails midway on the weights that its CPU backend has repacked.
            os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")
        super().__init__(*arguments, **options)
        if not hasattr(getattr(self, "vllm_generation", None), "sync_weights"):
            raise Error("the trainer has no vLLM to sync. Set use_vllm=True")
        self.vllm_generation.sync_weights = self._sync_weights

    def _sync_weights(self) -> None:
        generation = self.vllm_generation
        if generation.mode == "colocate" and generation.enable_sleep_mode:
            torch.cuda.empty_cache()
            generation.llm.wake_up(tags=["weights"])
            generation._llm_weights_sleeping = False
        self._publish(releases=generation.mode == "colocate")

    def _connect(self) -> tuple[str | Receiver, dict[str, Any]]:
        generation = self.vllm_generation
        if generation.mode == "server":
            url = generation.server_base_url or _url_of(generation)
            return url, {"connect_timeout": generation.server_timeout or None}
        loader = _ColocatedVllmLoader(generation.llm)
        receiver = self._publishing.enter_context(Receiver(loader, listen=None))
        return receiver, {"dtype": generation.llm.llm_engine.model_config.dtype}


class GRPOTrainer(_Synchronous, trl.GRPOTrainer):  # type: ignore[misc]
    pass


class RLOOTrainer(_Synchronous, trl.RLOOTrainer):  # type: ignore[misc]
    pass


class _Missing:
    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise Error(f"TRL {trl.__version__} has no AsyncGRPOTrainer. Install a newer release")


class AsyncGRPOTrainer(_Publishing, getattr(trl, "AsyncGRPOTrainer", _Missing)):  # type: ignore[misc]
    """vLLM goes on generating during the transfer, and keeps its requests across the swap."""

    def _init_lora_sync(self, model: Any) -> bool:
        return False  # the adapter is merged

    def _connect(self) -> tuple[str | Receiver, dict[str, Any]]:
        timeout = self.args.vllm_server_timeout or None
        return self.args.vllm_server_base_url, {"connect_timeout": timeout, "in_flight": "keep"}

    def _sync_weight_merged(self, began: float) -> tuple[float, float, float]:
        """Returns when TRL's phases ended: its pause and its barrier take no time here."""
        self._publish()
        # A rollout that began during the swap counts as one version older than it may be.
        if self.accelerator.is_main_process:
            self.model_version += 1
            self.rollout_worker.update_model_version(self.model_version)
        return began, began, time.time()


class _SaveCallback(TrainerCallback):  # type: ignore[misc]
    saves: TrainerSaves | None = None

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.saves:
            self.saves.save(state.global_step, state.epoch, metrics_at_this_step(state))

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not (args.load_best_model_at_end and state.best_model_checkpoint):
            self.on_save(args, state, control)


def _url_of(generation: Any) -> str:
    host = "127.0.0.1" if generation.server_host == "0.0.0.0" else generation.server_host
    return f"http://{host}:{generation.server_port}"


@contextlib.contextmanager
def _without_trls_own_transfer() -> Iterator[None]:
    """Stops TRL's constructor from setting up its own weight transfer.

    That setup also refuses configurations that weightsync supports.
    """
    with contextlib.ExitStack() as patches:
        for owner, name in (
            (VLLMClient, "init_communicator"),
            (VLLMClient, "_check_weight_transfer"),
            (vllm_generation, "select_adapter_sync"),
            (sys.modules.get("trl.trainer.async_grpo_trainer"), "WeightTransferClient"),
        ):
            if hasattr(owner, name):  # each TRL release has only some of them
                patches.enter_context(mock.patch.object(owner, name, return_value=None))
        yield


class _ColocatedVllmLoader:
    """A `load_weights` function for a vLLM in the trainer's process.

    It calls vLLM's `reload_weights`, which unlike the model's `load_weights` also rebuilds fused
    and repacked weights.
    """

    def __init__(self, llm: Any) -> None:
        from weightsync._vllm.config import config_in_vllm

        self._llm = llm
        self.config = config_in_vllm(llm.llm_engine.model_config)

    def __call__(self, tensors: Iterator[Named]) -> None:
        engine = self._llm.llm_engine
        if getattr(engine.model_config.hf_text_config, "tie_word_embeddings", False):
            tensors = _without_the_head(tensors)
        engine.model_executor.driver_worker.reload_weights(weights_iterator=tensors)
        engine.reset_encoder_cache()
        if self._llm.reset_prefix_cache() is False:
            raise Error("vLLM could not clear its prefix cache")


def _without_the_head(tensors: Iterator[Named]) -> Iterator[Named]:
    """Drops lm_head.weight, which must be the same tensor as the one just before it."""
    last = None
    for name, tensor in tensors:
        if not name.endswith("lm_head.weight"):
            yield name, tensor
        elif tensor is not last:
            raise Mismatch(f"vLLM ties {name} to the embeddings, but the trainer does not")
        last = tensor
