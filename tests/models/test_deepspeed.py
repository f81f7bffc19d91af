"""A real DeepSpeed engine on two ranks resumes as if it had never stopped, or is refused."""

import importlib
import os

import pytest

import models
import ranks
import weightsync
from reference import assert_same, frozen

CASES = {}
case = ranks.adding_to(CASES)
PRECISIONS = {"fp32": {}, "bf16": {"bf16": {"enabled": True}}}


def set_up_rank():
    os.environ["DS_ACCELERATOR"] = "cpu"
    # Its collectives through shared memory would be compiled first. Gloo's take their place.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    return "gloo"


def engine_for(model, stage, precision):
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    config |= PRECISIONS[precision]
    return deepspeed.initialize(model=model, optimizer=models.optimizer_for(model), config=config)[
        0
    ]


def train(engine, seeds):
    losses = []
    for seed in seeds:
        engine.backward(loss := models.loss_of(engine, seed))
        engine.step()
        losses.append(loss.item())
    return losses


def save(model, folder, state):
    with weightsync.Publisher(model, checkpoints=folder) as publisher:
        publisher.save(2, state=state)


@case((0, "bf16"), (1, "fp32"), (1, "bf16"), (2, "fp32"), (2, "bf16"))
def an_optimizer_with_master_weights_is_refused(stage, precision, folder):
    engine = engine_for(models.llama(), stage, precision)
    train(engine, range(2))
    with pytest.raises(weightsync.CheckpointError, match="is an optimizer of DeepSpeed's"):
        save(engine.module, folder, {"optimizer": engine.optimizer})
    with pytest.raises(weightsync.CheckpointError):
        save(engine.module, folder, {"optimizer": engine.basic_optimizer})
    save(engine.module, folder, {})

    fresh = engine_for(models.llama(1), stage, precision)
    before = frozen(fresh.module)
    for model in (fresh, fresh.module):
        for weights_only in (False, True):
            with pytest.raises(weightsync.CheckpointError, match="DeepSpeed has initialised"):
                weightsync.resume(folder, model, weights_only=weights_only)
    assert_same(fresh.module, before)

    # As the error advises.
    weightsync.resume(folder, model := models.llama(1), weights_only=True)
    warm = engine_for(model, stage, precision)
    assert train(warm, [2]) == train(engine, [2])


@case()
def zero_3_is_refused(folder):
    save(models.llama(), folder, {})
    with pytest.raises(weightsync.Error, match="DeepSpeed"):
        weightsync.resume(folder, engine_for(models.llama(1), 3, "fp32").module)


@case()
def an_engine_without_zero_goes_on_bit_for_bit(folder):
    first, second = (engine_for(models.llama(seed), 0, "fp32") for seed in (0, 1))
    train(first, range(2))
    save(first.module, folder, {"optimizer": first.optimizer})
    assert weightsync.resume(folder, second.module, state={"optimizer": second.optimizer}) == 2
    assert train(second, range(2, 5)) == train(first, range(2, 5))


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name):
    ranks.assert_passes(__name__, 2, name)
