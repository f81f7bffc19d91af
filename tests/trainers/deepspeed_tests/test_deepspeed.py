"""Real DeepSpeed engines. The expected values are those that DeepSpeed itself gathers."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

import models
import ranks
import weightsync
from counted_walks import counted_walks
from deepspeed_on_cpu import OFFLOADED, engine_for, set_up_rank
from reference import assert_same, weights_of

__all__ = ["set_up_rank"]
CASES = {}
case = ranks.adding_to(CASES)
OPTIONS = {"plain": {}, "offloaded": OFFLOADED, "round_robin": {"round_robin_gradients": True}}
ENGINES = [
    (0, "fp32", "plain"),
    (0, "bf16", "plain"),
    (1, "fp32", "plain"),
    (1, "bf16_fp32_grads", "plain"),
    (2, "bf16", "round_robin"),
    (2, "fp16", "offloaded"),
    (3, "fp32", "plain"),
    (3, "bf16", "plain"),
    (3, "bf16", "offloaded"),
]


def build(seed=0, lora=False):
    model = models.llama(seed)
    return models.with_lora(model) if lora else model


def with_two_groups(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": trained[::2]}, {"params": trained[1::2], "lr": 0.003}]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0)  # DeepSpeed may step as it starts


def start(stage, precision, options="plain", seed=0, lora=False):
    model = build(seed, lora)
    return engine_for(model, stage, precision, with_two_groups(model), **OPTIONS[options])


def train(engine, seeds):
    losses = []
    for seed in seeds:
        engine.backward(loss := models.loss_of(engine, 10 * seed + dist.get_rank()))
        engine.step()
        losses.append(loss.item())
    return losses


def gathered(engine):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: each.clone() for name, each in engine.module.state_dict().items()}


def optimizer_state(engine):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if engine.zero_optimization_stage() < 3:  # it links only the first group's moments by itself
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    found = {}
    for name, each in engine.module.named_parameters():
        found[name] = safe_get_full_fp32_param(each).clone()
        for key in ("exp_avg", "exp_avg_sq"):
            found[f"{name}:{key}"] = safe_get_full_optimizer_state(each, key).clone()
    return found


def save(model, folder, state):
    with weightsync.Publisher(model, checkpoints=folder) as publisher:
        publisher.save(2, state=state)


@case(
    *((*each, False) for each in ENGINES[2:]),
    (2, "bf16", "plain", True),
    *[(3, "bf16", each, True) for each in ("plain", "offloaded")],
)
def the_engine_and_the_export_get_the_trainers_weights(stage, precision, options, lora, folder):
    engine, twin = (start(stage, precision, options, lora=lora) for _ in range(2))
    served = models.llama(1)
    with (
        ranks.engine_on_rank_0(served) as url,
        weightsync.Publisher(engine, engines=[url], checkpoints=folder) as publisher,
    ):
        for step in (1, 2):
            assert train(engine, [step]) == train(twin, [step])
            publisher.publish(step, save=True).wait()
    assert_same(state := gathered(engine), gathered(twin))
    whole = build(lora=lora)
    whole.load_state_dict(state)
    if dist.get_rank() == 0:
        expected = weights_of(whole, torch.float32)
        assert_same(served, expected)
        assert_same(transformers.AutoModelForCausalLM.from_pretrained(folder / "latest"), expected)


@case()
def the_engines_logits_are_the_trainers_and_a_steady_model_is_not_walked(folder):
    engine, served, tokens = start(3, "fp32"), models.llama(1), torch.arange(7)[None]
    train(engine, [0])
    with (
        ranks.engine_on_rank_0(served) as url,
        weightsync.Publisher(engine.module, engines=[url]) as publisher,
        counted_walks() as walks,
    ):
        for step in (1, 2):
            train(engine, [step])
            publisher.publish(step).wait()
    assert engine.module not in walks
    with torch.no_grad():
        logits = engine(tokens).logits
        assert dist.get_rank() > 0 or torch.equal(served(tokens).logits, logits)


@case(*((*each, False) for each in ENGINES), (3, "bf16", "plain", True))
def a_resumed_run_goes_on_bit_for_bit(stage, precision, options, lora, folder):
    first, second = (start(stage, precision, options, seed, lora) for seed in (0, 1))
    train(first, range(2))
    train(second, range(stage % 2))  # which leaves moments, and gathered parameters
    save(first, folder, {"optimizer": first.optimizer})
    assert weightsync.resume(folder, second, state={"optimizer": second.optimizer}) == 2
    assert second.global_steps == 2
    assert train(second, range(2, 6)) == train(first, range(2, 6))
    assert_same(gathered(second), gathered(first))
    if precision == "fp16":
        assert second.optimizer.cur_scale == first.optimizer.cur_scale > 2**8


@case((3, 2), (1, 3))
def another_stage_resumes_with_the_master_weights(saving, resuming, folder):
    first, second = start(saving, "bf16"), start(resuming, "bf16", seed=1)
    train(first, range(2))
    train(second, [7])
    save(first.module, folder, {"optimizer": first.basic_optimizer})
    weightsync.resume(folder, second.module, state={"optimizer": second.basic_optimizer})
    assert_same(optimizer_state(second), optimizer_state(first))
    plain = build().bfloat16()
    with pytest.raises(weightsync.Mismatch, match="master weights"):
        weightsync.resume(folder, plain, state={"optimizer": with_two_groups(plain)})


@case((3,), (2,))
def another_number_of_ranks_resumes(stage, folder):
    """The launch with fewer ranks saves, and the one with more resumes."""
    folder, engine = Path(os.environ["SHARED"], str(stage)), start(stage, "bf16")
    train(engine, range(dist.get_world_size()))
    if dist.get_world_size() == 2:
        save(engine, folder, {"optimizer": engine.optimizer})
        torch.save((gathered(engine), optimizer_state(engine)), f"{folder}-{dist.get_rank()}")
        return
    with pytest.warns(RuntimeWarning, match="saved by 2 ranks"):
        weightsync.resume(folder, engine, state={"optimizer": engine.optimizer})
    weights, state = torch.load(f"{folder}-0")
    assert_same(gathered(engine), weights)
    assert_same(optimizer_state(engine), state)


@case((0,), (2,), (3,))
def the_first_step_does_not_undo_a_warm_start(stage, folder):
    save(base := build(), folder, None)
    for each in base.parameters():
        each.data = each.data.bfloat16().float()
    warm = start(stage, "bf16", seed=1)
    cold = engine_for(base, stage, "bf16", with_two_groups(base))
    weightsync.resume(folder, warm.module, weights_only=True)
    assert train(warm, range(3)) == train(cold, range(3))


@case()
def the_engines_scheduler_resumes_and_a_save_within_an_accumulation_is_refused(folder):
    schedule = {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_max_lr": 0.01}}
    settings = {"gradient_accumulation_steps": 2, "scheduler": schedule}
    first, second = (engine_for(build(seed), 3, "bf16", settings=settings) for seed in (0, 1))
    with weightsync.Publisher(first, checkpoints=folder) as publisher:
        train(first, range(5))
        with pytest.raises(weightsync.CheckpointError, match="gradients of 1 of 2 micro-batches"):
            publisher.save(5, state={"optimizer": first.optimizer}).wait()
        train(first, [5])
        publisher.save(6, state={"optimizer": first.optimizer})
    assert weightsync.resume(folder, second, state={"optimizer": second.optimizer}) == 6
    assert train(second, range(6, 13)) == train(first, range(6, 13))


@case()
def what_would_be_wrong_under_zero_3_is_refused(folder):
    import deepspeed

    engine = start(3, "fp32")
    with pytest.raises(weightsync.Error, match="is empty, as in a state dict under ZeRO-3"):
        save(engine.module.state_dict(), folder, None)
    engine.optimizer.zenflow = True  # as its config sets it; ZenFlow's own optimizer is compiled
    with pytest.raises(weightsync.Error, match=r"ZenFlow keeps .* transposed"):
        save(engine, folder, None)
    engine = start(3, "fp32", lora=True)
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        engine.module.merge_adapter()
        with pytest.raises(weightsync.Error, match="Unmerge it first"):
            save(engine, folder, None)


@pytest.fixture(scope="module", autouse=True)
def shared_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("SHARED", str(tmp_path_factory.mktemp("shared")))
        yield


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name):
    ranks.assert_passes(__name__, 2, name)


@pytest.mark.parametrize("stage", [3, 2])
def test_three_ranks_resume_what_two_have_saved(stage, monkeypatch):
    name = f"another_number_of_ranks_resumes-{stage}"
    ranks.assert_passes(__name__, 2, name)
    monkeypatch.setenv("ONLY_CASES", "another_number")
    ranks.assert_passes(__name__, 3, name)
