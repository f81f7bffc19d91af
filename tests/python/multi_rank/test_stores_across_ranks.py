"""Real ranks that write to a store, or resume from a URL."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers

import models
import ranks
import weightsync
from reference import assert_same, weights_of
from runs import Run, flip_a_bit
from stores import await_step, entries_of, nudge
from weightsync._checkpoints.downloads import CheckpointDownload
from wrappings import WRAPPINGS, gathered_into

CASES = {}
case = ranks.adding_to(CASES)


def build(seed, lora=False):
    model = models.llama(seed, hidden_size=128, vocab_size=2101)
    return models.with_lora(model) if lora else model


@case(("fsdp2", False), ("fsdp1_flat", False), ("ddp", False), ("fsdp2", True))
def each_rank_writes_a_part_and_an_engine_gets_the_whole(wrapping, lora, folder):
    trainer, engine = WRAPPINGS[wrapping](build(0, lora)), build(1).bfloat16()
    store = weightsync.Store(folder, anchor_every=3)
    with (
        weightsync.Receiver(engine, listen=None, follow=store) as receiver,
        weightsync.Publisher(trainer, store=store, dtype=torch.bfloat16) as publisher,
    ):
        for step, kind in enumerate(["anchor", "delta", "delta", "anchor"]):
            nudge(trainer, step)
            assert publisher.publish(step).wait().stored == kind
            await_step(receiver, step)
            expected = weights_of(gathered_into(build(2, lora), trainer), torch.bfloat16)
            assert_same(engine, expected)
    record = json.loads(entries_of(folder)[-1].read_text())
    assert [part["blocks"] > 0 for part in record["deltas"][-1]["parts"]] == [
        True
    ] * dist.get_world_size()
    anchor = folder / "anchors" / record["anchor"]
    assert len(list(anchor.glob("*.safetensors"))) >= 2
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(anchor, dtype="auto"), expected)


@case()
def a_folder_that_the_ranks_do_not_share_is_refused(folder):
    with pytest.raises(weightsync.StoreError, match="rank 1 does not see what rank 0 has written"):
        weightsync.Publisher(build(0), store=folder / str(dist.get_rank()), timeout=2)


@case(("fsdp2",), ("ddp",))
def from_a_url_each_rank_downloads_only_its_part_and_damage_is_passed_over(wrapping, folder):
    first = Run(WRAPPINGS[wrapping](models.llama()))
    with weightsync.Publisher(first.model, checkpoints=folder) as publisher:
        for step in (1, 2):
            losses = first.train(1)
            publisher.save(step, state=first.state)
    if dist.get_rank() == 0:
        flip_a_bit(folder / "step-2/resume/optimizer-1.safetensors")
    dist.barrier()
    second, fetched, fetch = (
        Run(WRAPPINGS[wrapping](models.llama(1)), seed=1),
        set(),
        CheckpointDownload.fetch,
    )

    def noting(self, names, only_headers=False):
        fetched.update(() if only_headers else names)
        return fetch(self, names, only_headers)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(CheckpointDownload, "fetch", noting)
        with pytest.warns(RuntimeWarning, match=r"passing over step-2, .*optimizer-1"):
            assert second.resume(f"local://{folder}") == 1
    assert second.train(1) == losses
    owners = {name.split("-")[1][0] for name in fetched if "optimizer" in name or "weights" in name}
    rank = dist.get_rank()
    everyones = set(map(str, range(dist.get_world_size()))) if rank == 0 else set()
    assert owners == ({str(rank)} if wrapping == "fsdp2" else everyones)
    assert all(name.startswith("resume/") for name in fetched)


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name):
    ranks.assert_passes(__name__, 2, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_on_three_ranks(name):
    ranks.assert_passes(__name__, 3, name)
