"""One of verl's actor workers, as a trainer rank."""

import contextlib
import dataclasses
import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from verl.utils.device import get_device_name

from weightsync._checkpoints.options import Checkpoints
from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.resumed import remember_trainers_resume
from weightsync._errors import EngineError, Error
from weightsync._model.describe import Model
from weightsync._model.frameworks.megatron import Megatron, is_megatron
from weightsync._model.module_kinds import is_pretrained
from weightsync._remote.store import Store
from weightsync._trainer.callbacks import checked_options
from weightsync._trainer.full_tensors import full_tensors
from weightsync._trainer.publisher import Publisher
from weightsync._trainer.update import Report
from weightsync._verl.host_copy import Layout

# The options that apply to a colocated engine too.
_OF_THE_MODEL = ("adapter", "rename", "dtype", "timeout")
_log = logging.getLogger("weightsync")
_VERLS_TIMEOUT = 600  # the ranks wait for each other while one of them wakes the engine


class Actor:
    """All actor workers call each method together. `options` are a Publisher's."""

    def __init__(self, worker: Any, options: Mapping[str, Any]) -> None:
        self._engine = engine = worker.actor.engine
        dtype = getattr(torch, worker.config.rollout.dtype)
        self._options = checked_options({"dtype": dtype, "timeout": _VERLS_TIMEOUT, **options})
        self._checkpoints = self._options["checkpoints"] = _checkpoints_in(
            options, engine.model_config
        )
        if isinstance(store := options.get("store"), Mapping):
            self._options["store"] = Store(**store)
        self._model = _model_of(engine, self._options)
        self._publisher: Publisher | None = None
        self._checker: Publisher | None = None  # it has no engines, so it only checks the values
        self._is_checked = False  # whether `publish` has checked the values of this colocated sync
        self._urls: list[str] = []
        self._layout: Layout = {}
        self._step, self._token = 0, ""
        self._logged: set[str] = set()
        # For a colocated engine, verl's worker wakes the engine, and feeds it from this method.
        engine.get_per_tensor_param = self._whole_tensors

    def _of_the_model(self) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name in _OF_THE_MODEL}

    def _whole_tensors(self, **_: Any) -> tuple[Iterator[tuple[str, torch.Tensor]], None]:
        self._move(get_device_name())  # verl offloads it again
        # verl loads each tensor as it comes, so NaN must be found before the first one.
        if not self._is_checked:
            self._check_values()
        self._is_checked = False
        # With FSDP2's offload_policy, the model stays on the CPU.
        tensors = full_tensors(self._model, **self._of_the_model())
        return ((name, tensor.to(get_device_name())) for name, tensor in tensors), None

    def _check_values(self) -> None:
        if self._checker is None:
            self._checker = Publisher(self._model, snapshot=False, **self._of_the_model())
        self._checker.publish(self._step).wait()
        self._checker.release()

    def _move(self, device: str) -> None:
        if self._engine.is_param_offload_enabled:
            self._engine.to(device, model=True, optimizer=False, grad=False)

    @contextlib.contextmanager
    def _on_its_device(self) -> Iterator[None]:
        self._move(get_device_name())
        try:
            yield
        finally:
            self._move("cpu")

    def layout(self) -> tuple[Layout, str]:
        """Returns a version's tensors, and the token that their receivers must ask for."""
        if not self._layout:
            with self._on_its_device(), Publisher(self._model, **self._of_the_model()) as publisher:
                self._layout = dict(publisher.explain().tensors)
            given = self._options.get("token") or os.environ.get("WEIGHTSYNC_TOKEN")
            self._token = given or secrets.token_hex(16)
        return self._layout, self._token

    def publish(self, urls: list[str] | None, token: str | None, step: int | None) -> None:
        """`urls` are the nodes' copies, or None for colocated engines."""
        is_colocated, urls = urls is None, self._urls if urls is None else urls
        # verl's separate mode also syncs its colocated engines, at a step that it has just sent.
        is_repeated = is_colocated and bool(urls) and step == self._step
        self._step = self._step if step is None else step
        with self._on_its_device():
            if self._publisher is None or urls != self._urls:
                self.close()
                self._publisher, self._urls = self._publisher_for(urls, token), urls
                Ranks(self._publisher._ranks).run_on_rank_zero(self._continue_the_run)
            if not is_repeated:
                report = self._publish_with_retry(self._publisher)
                self._log_transports(report)
                # A step that saves may check only the tensors that it saves.
                self._is_checked = is_colocated and report.checkpoint is None
            # A colocated engine needs the GPU memory, but a store's next delta needs the snapshot.
            if is_colocated and not self._options.get("store"):
                self._publisher.release()
            # verl never closes a backend, so the uploads must end before the run can.
            if uploads := self._publisher._saving.uploads:
                uploads.wait()
                uploads.check()

    def _publisher_for(self, urls: list[str], token: str | None) -> Publisher:
        others = self._options.get("engines", ())
        engines = [*urls, *([others] if isinstance(others, str) else others)]
        own: dict[str, Any] = {"engines": engines}
        if urls:
            own["token"] = token or self._token
            # Only now is it known that verl runs in its separate mode.
            if self._options.get("require", "all") != "all":
                raise Error(
                    "verl's rollout workers load whatever their node has received, so every "
                    "engine must take each version. Leave out the option `require`"
                )
        return Publisher(self._model, **self._options | own)

    def _publish_with_retry(self, publisher: Publisher) -> Report:
        """Tries a failed transfer once more, because any error ends verl's job.

        The second try reconnects, on another transport if needed, and does not save again.
        """
        update = publisher.publish(self._step)
        try:
            update.wait("serving")
        except EngineError as error:
            if torch.distributed.get_rank() == 0:
                _log.warning("the sync is tried once more: %s", error)
            update.wait("saved")
            update.wait("stored")
            update = publisher.publish(self._step, save=False)
        return update.wait()

    def _log_transports(self, report: Report) -> None:
        """verl's users see no report, and by default no log message below a warning."""
        for engine in report.engines if torch.distributed.get_rank() == 0 else ():
            way = ", with ".join(filter(None, (engine.transport, engine.backend)))
            text = "; ".join((f"the weights reach {engine.name} over {way}", *engine.notes))
            if text not in self._logged:
                self._logged.add(text)
                _log.warning("%s", text)

    def _continue_the_run(self) -> None:
        if self._checkpoints is not None:
            remember_trainers_resume(self._checkpoints, self._step, at_any_step=True)

    def close(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher is not None:
            publisher.close()


def _checkpoints_in(options: Mapping[str, Any], config: Any) -> Checkpoints | None:
    given = options.get("checkpoints")
    if not (given is None or isinstance(given, Checkpoints)):
        given = Checkpoints(**given) if isinstance(given, Mapping) else Checkpoints(given)
    if given is not None and (given.final or given.register == "final"):
        raise Error(
            'verl does not tell weightsync when the run ends, so final and register="final" would '
            "have no effect. Choose an `every` that divides the number of steps"
        )
    if given is None or given.tokenizer or given.processor:
        return given
    return dataclasses.replace(given, tokenizer=config.tokenizer, processor=config.processor)


def _model_of(engine: Any, options: Mapping[str, Any]) -> Model:
    config = engine.model_config
    if (config.lora_rank or config.lora.get("rank")) and not config.lora.get("merge"):
        raise Error(
            "weightsync merges LoRA, and verl's engines would still ask for the adapter. Set "
            "actor_rollout_ref.model.lora.merge=True"
        )
    if options.get("merge") is False:
        raise Error("verl's engines take a whole model from weightsync, so leave out merge=False")
    if options.get("skip"):
        raise Error(
            "verl's engines start with random weights, and would keep those for a tensor that is "
            "skipped. Leave out the option `skip`"
        )
    if getattr(engine, "_qat_enabled", False):
        raise Error("weightsync cannot quantise weights as verl's QAT does. Use another backend")
    if is_megatron(engine.module):
        if config.lora.get("rank"):
            raise Error("weightsync cannot merge Megatron-Bridge's LoRA. Use another backend")
        return Megatron(engine.module, config=config.hf_config)
    is_fsdp = "FSDPEngine" in (cls.__name__ for cls in type(engine).__mro__)
    if not is_fsdp or not any(map(is_pretrained, engine.module.modules())):
        raise Error(
            f"weightsync reads verl's FSDP and Megatron engines, not {type(engine).__name__}"
        )
    return engine.module  # type: ignore[no-any-return]
