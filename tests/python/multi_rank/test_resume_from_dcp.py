"""A run that torch.distributed.checkpoint has saved goes on as if it had never stopped."""

import argparse

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import models
import ranks
import weightsync
from reference import assert_same, frozen
from wrappings import WRAPPINGS

CASES = {}
case = ranks.adding_to(CASES)


class Training:
    def __init__(self, wrapping, seed, lora=False):
        model = models.llama(seed)
        self.model = WRAPPINGS[wrapping](models.with_lora(model) if lora else model)
        trained = [each for each in self.model.parameters() if each.requires_grad]
        groups = [{"params": trained[:3]}, {"params": trained[3:], "weight_decay": 0.3}]
        self.optimizer = torch.optim.AdamW(groups, lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5)
        self.state = {"optimizer": self.optimizer, "scheduler": self.scheduler, "tokens": 0}

    def train(self, seeds):
        losses = []
        for seed in seeds:
            losses.append(models.train_step(self.model, self.optimizer, seed))
            self.scheduler.step()
        return losses

    def save(self, folder, layout="nested", **more):
        options = StateDictOptions(flatten_optimizer_state_dict=layout == "flat")
        model, optimizer = get_state_dict(self.model, self.optimizer, options=options)
        more |= {"scheduler": self.scheduler.state_dict(), "tokens": 70}
        if layout == "flat":  # as torchtitan saves
            dcp.save(
                {**model, "optimizer": optimizer, "train_state": {"step": 2}, **more},
                checkpoint_id=folder,
            )
        else:  # as PyTorch's tutorial saves
            dcp.save({"app": {"model": model, "optim": optimizer, **more}}, checkpoint_id=folder)

    def resume(self, folder, **options):
        with pytest.warns(RuntimeWarning, match="saved by torch.distributed.checkpoint"):
            return weightsync.resume(folder, self.model, state=self.state, **options)


@case(
    ("fsdp2", "fsdp2", "nested", False),
    ("fsdp2", "fsdp1", "flat", False),
    ("ddp", "fsdp2", "flat", True),
)
def the_run_goes_on_with_its_optimizer_and_scheduler(saving, resuming, layout, lora, folder):
    first, second = Training(saving, 0, lora), Training(resuming, 1, lora)
    first.train(range(2))
    first.save(folder / "old", layout)
    assert second.resume(folder / "old") == 2
    assert second.state["tokens"] == 70
    assert second.train(range(2, 6)) == first.train(range(2, 6))


@case()
def the_step_is_in_the_folders_name_and_a_new_run_begins(folder):
    first, second = Training("fsdp2", 0), Training("fsdp2", 1)
    first.train(range(2))
    first.save(folder / "global_step_40")
    with pytest.raises(
        weightsync.CheckpointError, match=r"global_step_40 is not.*pass that folder"
    ):
        weightsync.resume(folder, second.model)
    assert second.resume(folder, name="global_step_40") == 40
    with weightsync.Publisher(second.model, checkpoints=folder / "new") as publisher:
        publisher.save(41, state=second.state)
    whole = models.llama(2)
    weightsync.resume(folder / "global_step_40", whole, weights_only=True)
    assert_same(whole, dict(weightsync.full_tensors(first.model)))


@case()
def what_does_not_fit_is_refused_before_anything_changes(folder):
    first, model = Training("fsdp2", 0), models.llama(1)
    first.train(range(2))
    first.save(folder, arguments=argparse.Namespace(rate=1))
    before = frozen(model)
    for state, text in [
        ({"optimizer": torch.optim.SGD(model.parameters())}, "saved as another kind"),
        ({"arguments": None}, "app.arguments is a pickled object"),
        ({"loader": 0}, r"state\['loader'\] was not saved"),
    ]:
        with pytest.raises(weightsync.Mismatch, match=text):
            weightsync.resume(folder, model, state=state)
    with pytest.raises(weightsync.Mismatch, match=r"the model has no model\.layers\.1"):
        weightsync.resume(folder, models.llama(num_hidden_layers=1))
    dist.barrier()
    if dist.get_rank() == 0:
        file = folder / "__1_0.distcp"
        file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(weightsync.CheckpointError, match=r"__1_0\.distcp is cut short"):
        weightsync.resume(folder, model)
    assert_same(model, before)


SCHEDULERS = {
    "cosine": lambda each: transformers.get_cosine_schedule_with_warmup(each, 3, 9),
    "milestones": lambda each: torch.optim.lr_scheduler.MultiStepLR(each, [3, 5]),
    "sequence": lambda each: torch.optim.lr_scheduler.SequentialLR(
        each, [SCHEDULERS["cosine"](each), SCHEDULERS["milestones"](each)], [3]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_with_empty_dicts_or_numbers_as_keys_goes_on(kind, tmp_path):
    first, second = Training("plain", 0), Training("plain", 1)
    for each in (first, second):
        each.scheduler = each.state["scheduler"] = SCHEDULERS[kind](each.optimizer)
    first.train(range(2))
    first.save(tmp_path)
    second.resume(tmp_path)
    assert second.train(range(2, 9)) == first.train(range(2, 9))
    assert second.scheduler.get_last_lr() == first.scheduler.get_last_lr()


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name):
    ranks.assert_passes(__name__, 2, name)
