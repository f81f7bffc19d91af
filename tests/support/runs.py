"""A training run with every kind of state that resuming must bring back."""

import random

import numpy
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torchdata.stateful_dataloader import StatefulDataLoader

import models
import weightsync


def with_two_adapters(model):
    model = models.with_lora(model, modules_to_save=["norm"], lora_dropout=0.2)
    model.add_adapter("reference", model.peft_config["default"])
    return model


BUILDS = {
    "full": lambda seed: models.llama(seed, attention_dropout=0.2),
    "lora": lambda seed: with_two_adapters(models.llama(seed)),
    "oddities": models.oddities,
}


class Run:
    def __init__(self, model, seed=0, optimizer=models.optimizer_for):
        rank = dist.get_rank() if dist.is_initialized() else 0
        for seed_with in (torch.manual_seed, random.seed, numpy.random.seed):
            seed_with(100 * seed + rank)
        self.model, self.optimizer = model, optimizer(model)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3], 0.5)
        self.loader = StatefulDataLoader(range(100 + rank, 200))
        self.state = {"optimizer": self.optimizer, "scheduler": self.scheduler, "seen": []}
        self.state["loader"] = weightsync.PerRank(self.loader)
        self._batches = None

    def train(self, steps):
        """Returns the losses."""
        self._batches = self._batches or iter(self.loader)
        losses = []
        for _ in range(steps):
            self.state["seen"].append(int(next(self._batches)))
            seed = self.state["seen"][-1] + random.randrange(99) + numpy.random.randint(99)
            losses.append(models.train_step(self.model, self.optimizer, seed))
            self.scheduler.step()
        return losses

    def save(self, folder, step, **options):
        with weightsync.Publisher(self.model, checkpoints=folder, **options) as publisher:
            return publisher.publish(step, save=True, state=self.state).wait().checkpoint

    def resume(self, folder, **options):
        return weightsync.resume(folder, self.model, state=self.state, **options)

    def local_tensors(self):
        found = {str(i): p for i, p in enumerate(self.model.parameters())}
        for i, group in enumerate(self.optimizer.param_groups):
            for j, parameter in enumerate(group["params"]):
                state = self.optimizer.state.get(parameter, {}).items()
                found |= {f"{i}.{j}.{key}": each for key, each in state if torch.is_tensor(each)}
        return {
            n: (t.to_local() if isinstance(t, DTensor) else t).clone() for n, t in found.items()
        }


def flip_a_bit(path, at=-1):
    with path.open("r+b") as file:
        file.seek(at, 2 if at < 0 else 0)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
