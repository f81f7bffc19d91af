"""The unmerged trainer's forward pass against the engine's, and against its checkpoint's."""

import functools

import peft
import pytest
import torch
import torch.distributed as dist

import architectures
import ranks
import weightsync
from architectures import assert_computes, logits_of
from lora_models import ALL, ATTENTION, DORA, TRAINERS, trained
from reference import assert_same
from wrappings import fsdp1, fsdp2


@functools.cache
def this_rank_alone():
    return dist.new_subgroups(1)[0]


def check(name, wrap, folder):
    architecture = TRAINERS[name][0]
    model = trained(*TRAINERS[name])
    expected = logits_of(model, architecture)
    assert not torch.allclose(
        logits_of(architectures.build(architecture), architecture), expected, atol=1e-2
    )
    alone = dict(weightsync.full_tensors(model, group=this_rank_alone()))
    model = wrap(model)
    assert_same(dict(weightsync.full_tensors(model)), alone)  # whatever the sharding

    engine = architectures.build(architecture, seed=1)
    with (
        ranks.engine_on_rank_0(engine) as url,
        weightsync.Publisher(model, engines=url, checkpoints=folder) as publisher,
    ):
        saved = publisher.publish(1, save=True).wait().checkpoint
    if dist.get_rank() == 0:
        assert_computes(engine, architecture, expected)
        assert_same(alone, architectures.as_saved(engine, ties=alone))
        assert_computes(type(engine).from_pretrained(saved), architecture, expected)


def unwrapped(model):
    return model


CASES = {
    f"{name}-{wrap.__name__}": functools.partial(check, name, wrap)
    for name in TRAINERS
    # PEFT ties the head's factors as transposed views, and FSDP would part them.
    for wrap in ((unwrapped,) if name == "tied_embeddings" else (fsdp1, fsdp2))
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("world", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_on_every_rank(world, case):
    ranks.assert_passes(__name__, world, case)


def test_one_model_feeds_a_policy_another_adapter_and_the_bare_base(receive, publish_to):
    extras = {"modules_to_save": ["lm_head"], "trainable_token_indices": [3]}
    model = trained("llama", DORA | extras | ATTENTION, ALL)
    expected = {}
    for name in ("0", "1"):
        model.set_adapter(name)
        expected[name] = logits_of(model, "llama")
    expected[False] = logits_of(architectures.build("llama"), "llama")
    for choice, logits in expected.items():
        engine = architectures.build("llama", seed=1)
        with model.disable_adapter():
            publish_to(model, receive(engine), adapter=choice).publish(1).wait()
        assert_computes(engine, "llama", logits)
        assert_same(dict(weightsync.full_tensors(model, adapter=choice)), engine.state_dict())


def test_an_adapter_that_is_absent_or_under_a_merged_one_is_refused():
    model = trained("llama", ALL, ALL)
    with pytest.raises(weightsync.Error, match=r"no adapter 'policy'\. It has '0', '1'"):
        weightsync.Publisher(model, adapter="policy")
    with pytest.raises(weightsync.Error, match="adapter must be"):
        weightsync.Publisher(model, adapter=True)
    model.merge_adapter(["0"])
    weightsync.Publisher(model, adapter="0").close()
    for choice in ("1", False):
        with pytest.raises(weightsync.Error, match="merged in for the moment"):
            weightsync.Publisher(model, adapter=choice)


@pytest.mark.parametrize("scale", [1e-15, 1e-6, 1, 1e6])
def test_dora_is_right_to_a_rounding_at_any_size_of_weight(scale):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["0"], use_dora=True, init_lora_weights=False)
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(70_001, 3)), config)
    layer = model.base_model.model[0]
    layer.weight.data.mul_(scale)
    layer.lora_B.default.weight.data.mul_(scale)
    merged = layer.weight.double() + layer.get_delta_weight("default").double()
    gains = layer.lora_magnitude_vector.default.weight.double() / merged.norm(dim=1)
    found = dict(weightsync.full_tensors(model))["0.weight"]
    torch.testing.assert_close(found, (gains[:, None] * merged).float(), rtol=1e-6, atol=1e-8)


def test_an_engine_with_a_fresh_dora_is_refused_as_it_would_rescale_the_weights(
    receive, publish_to
):
    engine = peft.get_peft_model(architectures.build("llama"), peft.LoraConfig(**DORA))
    with pytest.raises(weightsync.Error, match="active LoRA adapter in the engine"):
        publish_to(architectures.build("llama"), receive(engine)).publish(1).wait()


def test_weights_that_stay_tied_when_their_source_has_left_them_are_saved(publish_to, tmp_path):
    model = trained("t5", {"target_modules": ["q"], "modules_to_save": ["shared"]})
    saved = publish_to(model, checkpoints=tmp_path).save(1).wait().checkpoint
    assert_computes(
        type(model.get_base_model()).from_pretrained(saved), "t5", logits_of(model, "t5")
    )


@pytest.mark.parametrize(
    ("trainer", "cause"),
    [
        (("llama", ATTENTION | {"lora_bias": True}, DORA), "q_proj uses DoRA on top of lora_bias"),
        (("qwen3", ATTENTION | {"lora_bias": True}), "q_proj uses lora_bias on a layer with no"),
    ],
)
def test_a_mixture_that_no_plain_weights_compute_is_refused_by_name(trainer, cause):
    with pytest.raises(weightsync.Error, match=cause):
        weightsync.Publisher(trained(*trainer))


class Scaled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Standardised(torch.nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight / weight.std(), bias)


class Normed(torch.nn.Embedding):
    def forward(self, x):
        return torch.nn.functional.normalize(super().forward(x))


@pytest.mark.parametrize(
    ("layer", "tokens", "cause"),
    [
        (Scaled(4, 4), False, "LoRA on a Scaled, with its own forward"),
        (Standardised(4, 4, 1), False, "LoRA on a Standardised"),
        (Normed(4, 4), False, "LoRA on a Normed"),
        (Normed(4, 4), True, "trainable tokens on a Normed"),
        (torch.nn.Embedding(4, 4, max_norm=1.0), False, "LoRA on an embedding with max_norm"),
    ],
)
def test_a_layer_that_may_not_be_linear_in_its_weight_is_refused(layer, tokens, cause):
    kind = functools.partial(peft.TrainableTokensConfig, token_indices=[1])
    config = (kind if tokens else peft.LoraConfig)(target_modules=["0"])
    with pytest.raises(weightsync.Error, match=f"0 uses {cause}"):
        weightsync.Publisher(peft.get_peft_model(torch.nn.Sequential(layer), config))


def test_merged_tokens_that_the_next_forward_pass_would_unmerge_are_refused():
    model = trained("llama", ATTENTION | {"trainable_token_indices": [3]}, ATTENTION)
    model.set_adapter("1")
    model.merge_adapter(["0"])
    with pytest.raises(weightsync.Error, match="embed_tokens has an adapter merged in"):
        weightsync.Publisher(model)
