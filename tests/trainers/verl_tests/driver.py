"""Drives verl's real workers and manager on Ray. Arguments: a model's folder, and one for results.

It must run in a network namespace that has only loopback.
"""

import json
import os
import socket
import sys
from pathlib import Path
from unittest import mock

import hydra
import ray
import torch
import verl
from omegaconf import OmegaConf
from verl.checkpoint_engine.base import CheckpointEngineManager, CheckpointEngineWorker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker

import weightsync
from verl_on_cpu import StandInReplica

TOKENS = [[5, 9, 2, 40, 7]]


class Worker(ActorRolloutRefWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train_a_step(self):
        """Returns the trainer's logits after a step of verl's optimizer."""
        engine, tokens = self.actor.engine, torch.tensor(TOKENS)
        engine.module(input_ids=tokens + self.rank).logits.square().mean().backward()
        engine.optimizer_step()
        engine.optimizer_zero_grad()
        return self.logits()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def drop_the_publisher(self):
        """Leaves the backend as a restart of the job does."""
        self.checkpoint_engine._actor.close()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def fail_the_next_transfer(self):
        """A stand-in for a network that fails once: the next wait raises the error."""
        wait = weightsync.Update.wait

        def fail(update, *arguments):
            weightsync.Update.wait = wait
            wait(update, *arguments)
            raise weightsync.EngineError("the connection was reset")

        weightsync.Update.wait = fail

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def record_publishes(self):
        publish, self.published = weightsync.Publisher.publish, []

        def record(publisher, step, **options):
            if publisher is self.checkpoint_engine._actor._publisher:
                self.published.append(step)
            return publish(publisher, step, **options)

        weightsync.Publisher.publish = record

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def published_steps(self):
        return self.published

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def refusal_of(self, urls, options):
        """Returns the error of a sync by a new backend. `urls` is None for colocated engines."""
        try:
            backend = type(self.checkpoint_engine)(0, is_master=self.rank == 0, **options)
            backend.publish(urls, "token", 9)
            self.actor.engine.get_per_tensor_param()
        except weightsync.Error as error:
            return str(error)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def checks_in_a_colocated_sync(self, options):
        """Returns how often a new backend publishes, as each publish checks all the values."""
        backend = type(self.checkpoint_engine)(0, is_master=self.rank == 0, **options)
        publish = weightsync.Publisher.publish
        with mock.patch.object(
            weightsync.Publisher, "publish", autospec=True, side_effect=publish
        ) as spy:
            backend.publish(None, "token", 9)
            self.actor.engine.get_per_tensor_param()
        backend._actor.close()
        return spy.call_count

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def spoil_the_last_tensor(self):
        self.actor.engine.module.get_decoder().norm.weight.data.to_local()[0] = torch.nan

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def logits(self):
        with torch.no_grad():
            return self.actor.engine.module(input_ids=torch.tensor(TOKENS)).logits.tolist()


def config_for(model, results):
    overrides = [
        f"model.path={model}",
        "+model.override_config.attn_implementation=sdpa",
        "model.use_remove_padding=False",
        "model.enable_gradient_checkpointing=False",
        "model.lora_rank=4",
        "model.lora.merge=True",
        "actor.strategy=fsdp2",
        "actor.use_torch_compile=False",
        "actor.fsdp_config.use_torch_compile=False",
        "+actor.fsdp_config.mixed_precision={param_dtype:fp32}",
        "actor.ppo_micro_batch_size_per_gpu=1",
        "actor.optim.lr=0.05",
        "actor.optim.total_training_steps=10",
        "rollout.name=stand_in",
        "rollout.dtype=float32",
        "rollout.tensor_model_parallel_size=1",
        "rollout.log_prob_micro_batch_size_per_gpu=1",
        "rollout.checkpoint_engine.backend=weightsync",
        f"+rollout.checkpoint_engine.engine_kwargs.weightsync.checkpoints={{folder:{results}/ckpt,every:1}}",
    ]
    prefixed = [
        "+" * each.startswith("+") + "actor_rollout_ref." + each.lstrip("+") for each in overrides
    ]
    with hydra.initialize_config_dir(
        str(Path(verl.__file__).parent / "trainer/config"), version_base=None
    ):
        config = hydra.compose("ppo_trainer", prefixed)
    OmegaConf.resolve(config)
    return config.actor_rollout_ref


def group_of(cls, count, name, **arguments):
    pool = RayResourcePool([count], use_gpu=False, name_prefix=name, max_colocate_count=1)
    return RayWorkerGroup(
        pool, RayClassWithInitArgs(ray.remote(cls), **arguments), use_gpu=False, device_name="cpu"
    )


def main(model, results):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    ray.init(
        num_cpus=4,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _temp_dir=os.environ["RAY_TMPDIR"],
    )
    config = config_for(model, results)
    actors = group_of(Worker, 2, "actor", config=config, role="actor_rollout")
    rollout = omega_conf_to_dataclass(config.rollout)
    replicas = [
        StandInReplica(
            group_of(
                CheckpointEngineWorker,
                1,
                f"rollout{rank}",
                rollout_config=rollout,
                model_config=None,
                replica_rank=rank,
            ).workers
        )
        for rank in (1, 2)
    ]
    actors.init_model()
    manager = CheckpointEngineManager(rollout.checkpoint_engine, actors, replicas[:1])
    found = {"logits": {}, "after": {}}
    actors.record_publishes()
    for step in (1, 2, 3, 4):
        found["logits"][step] = actors.train_a_step()[0]
        if step == 2:
            manager.add_replicas(replicas[1:])
        if step == 3:
            actors.fail_the_next_transfer()
        if step == 4:
            manager.backend = "naive"  # as verl's trainers do for colocated engines
        found.setdefault("metrics", manager.update_weights(step))
        found["after"][step] = actors.logits()[0]
    manager.update_weights(4)  # verl's separate mode syncs its colocated engines at a sent step
    found["published"] = actors.published_steps()[0]
    found["calls"] = replicas[0].calls
    actors.drop_the_publisher()
    for step in (1, 2):  # as after a resume from verl's own checkpoint of step 1
        manager.update_weights(step)
    rarely = {"folder": f"{results}/rarely", "every": 100}
    found["checks"] = actors.checks_in_a_colocated_sync({"checkpoints": rarely})[0]
    actors.spoil_the_last_tensor()
    manager.config.engine_kwargs.clear()  # with no checkpoints, verl's own sync is all that runs
    try:
        manager.update_weights(5)
    except Exception as error:
        found["refusal"] = str(error)
    found["refusals"] = {
        name: actors.refusal_of(["http://127.0.0.1:1"], {name: value})[0]
        for name, value in (("skip", ["lm_head"]), ("require", 1))
    }
    trainable = {"folder": f"{results}/trainable", "every": 1, "export": "trainable"}
    for name, checkpoints in (("trainable", trainable), ("unsaved", rarely)):
        found["refusals"][name] = actors.refusal_of(None, {"checkpoints": checkpoints})[0]
    Path(results, "found.json").write_text(json.dumps(found))
    ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
