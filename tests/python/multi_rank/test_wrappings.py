"""Every model in every wrapping, trained for real, against a one-process reference."""

import functools
import itertools

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import models
import ranks
import weightsync
from reference import assert_same, weights_of
from wrappings import WRAPPINGS, gathered_into

untied_llama = functools.partial(models.llama, tie_word_embeddings=False)

# The engine's model, and what the trainer adds to it.
MODELS = {
    "llama": (models.llama, None),
    "oddities": (models.oddities, None),
    "llama_lora": (models.llama, {}),
    "gpt2_lora": (models.gpt2, {"fan_in_fan_out": True, "use_rslora": True}),
    "embedding_lora": (
        untied_llama,
        {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head"]},
    ),
}


def check(model_name, wrapping, transport, folder):
    build, lora = MODELS[model_name]

    def trainable():
        return build() if lora is None else models.with_lora(build(), **lora)

    model = WRAPPINGS[wrapping](trainable())
    optimizer = models.optimizer_for(model)
    engine = build(seed=1).bfloat16()
    tied = getattr(engine, "all_tied_weights_keys", {})
    with (
        ranks.engine_on_rank_0(engine) as url,
        weightsync.Publisher(model, engines=[url], checkpoints=folder, transport=transport) as sync,
    ):
        sync.publish(0).wait()  # before FSDP has started up
        if dist.get_rank() == 0:
            assert_same(engine, weights_of(trainable(), torch.bfloat16))
        for step in (1, 2):
            if dist.get_world_size() == 1 and "fsdp1" in wrapping and lora is not None and tied:
                models.perturb(model)  # on one rank, FSDP1 loses a frozen tie in its backward pass
            else:
                # Compiling takes seconds, and the wrapper is what matters here.
                models.train_step(getattr(model, "_orig_mod", model), optimizer, step)
            report = sync.publish(step, save=step == 2).wait()

    twin = gathered_into(trainable(), model)
    expected = weights_of(twin, torch.bfloat16)
    if dist.get_rank() == 0:
        assert_same(engine, expected)
    assert report.engines[0].transport == transport
    saved = safetensors.torch.load_file(report.checkpoint / "model.safetensors")
    assert_same(saved, {name: value for name, value in expected.items() if name not in tied})
    full = dict(weightsync.full_tensors(model, dtype=torch.float16))
    assert_same(full, weights_of(twin, torch.float16))


CASES = {
    f"{model}-{wrapping}-{transport}": functools.partial(check, model, wrapping, transport)
    for model, wrapping, transport in itertools.product(MODELS, WRAPPINGS, ("shm", "tcp"))
    # FSDP1 cannot make a unit of the ParameterDict that holds an embedding's factors.
    if (model, wrapping) != ("embedding_lora", "fsdp1_flat")
}


def check_stale_gathered_copy(wrapping, folder):
    """A forward pass with no backward pass leaves the root unit gathered during the next step."""
    tokens = torch.arange(8).view(1, 8)
    model, unsharded = WRAPPINGS[wrapping](models.llama()), models.llama()
    for each in (model, unsharded):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.05)
        each(tokens, labels=tokens).loss.backward()
        with torch.no_grad():
            each(tokens)
        optimizer.step()
    found = dict(weightsync.full_tensors(model, dtype=torch.float32))
    torch.testing.assert_close(found, {name: unsharded.state_dict()[name] for name in found})


CASES |= {
    f"stale_gathered_copy-{wrapping}": functools.partial(check_stale_gathered_copy, wrapping)
    for wrapping in ("fsdp1", "fsdp2")
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("world", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3))])
def test_engine_checkpoint_and_full_tensors_equal_the_reference(world, case):
    ranks.assert_passes(__name__, world, case)
