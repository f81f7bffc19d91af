"""Real PEFT models. test_wrappings.py shards them."""

import peft
import pytest
import torch
from torch import nn

import models
import weightsync
from reference import assert_same, frozen, weights_of

HALF = torch.bfloat16


def assert_computes_as(engine, model):
    tokens = torch.arange(10)[None]
    torch.testing.assert_close(engine(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-4)


def test_a_bf16_base_keeps_every_bit_through_200_versions(receive, publish_to):
    model, engine = models.with_lora(models.llama().to(HALF)), models.llama(1).to(HALF)
    base = {name: tensor for name, tensor in frozen(model).items() if "lora_" not in name}
    publisher = publish_to(model, receive(engine))
    for step in range(200):
        models.perturb(model)
        update = publisher.publish(step)
    update.wait()
    assert_same({name: model.state_dict()[name] for name in base}, base)
    assert_same(engine, weights_of(model, HALF))


def test_the_engine_follows_what_the_trainer_computes(receive, publish_to):
    patterns = {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"up_proj": 1}}
    model = models.with_lora(models.llama(tie_word_embeddings=False), **patterns)
    engine = models.llama(1, tie_word_embeddings=False)
    publisher = publish_to(model, receive(engine))

    def check():
        before = engine(torch.arange(10)[None]).logits
        publisher.publish(1).wait()
        assert_computes_as(engine, model)
        return not torch.allclose(before, engine(torch.arange(10)[None]).logits, atol=1e-3)

    assert check()
    with peft.helpers.rescale_adapter_scale(model, 0.25):
        assert check()
    with model.disable_adapter():
        assert check()
    other = peft.LoraConfig(
        r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    )
    model.add_adapter("other", other)
    model.set_adapter("other")
    models.perturb(model)
    assert check()
    model.set_adapter("default")
    assert check()
    model.merge_adapter()
    assert not check()  # the adapter counts once


def test_an_adapter_added_after_the_publisher_is_merged(receive, publish_to):
    base, engine = models.llama(), models.llama(1)
    publisher = publish_to(base, receive(engine))
    publisher.publish(1).wait()
    model = models.with_lora(base)
    publisher.publish(2).wait()
    assert_same(engine, weights_of(model, torch.float32))


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_an_adapter_on_one_of_two_tied_weights_unties_them(receive, publish_to):
    model = models.with_lora(models.llama(), target_modules=["embed_tokens"])
    with pytest.raises(weightsync.Mismatch, match="Load the engine's model untied"):
        publish_to(model, receive(models.llama(1))).publish(1)
    engine = models.llama(1, tie_word_embeddings=False)
    publish_to(model, receive(engine)).publish(1).wait()
    assert_computes_as(engine, model)


def test_nan_in_a_factor_names_the_weight(publish_to):
    model = models.with_lora(models.llama())
    model.get_base_model().model.layers[1].mlp.up_proj.lora_A.default.weight.data[0, 0] = torch.nan
    with pytest.raises(weightsync.NonFinite, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        publish_to(model).publish(1)


TARGET = {"target_modules": ["q_proj"]}


@pytest.mark.parametrize(
    "config,name",
    [
        (
            peft.LoraConfig(alora_invocation_tokens=[1], task_type="CAUSAL_LM", **TARGET),
            "q_proj uses ALora",
        ),
        (peft.IA3Config(feedforward_modules=[], **TARGET), "IA3"),
        (peft.LoHaConfig(**TARGET), "LoHa"),
        (peft.AdaLoraConfig(total_step=9, **TARGET), "AdaLora"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
    ],
)
def test_another_kind_of_adapter_is_refused_by_name(config, name):
    with pytest.raises(weightsync.Error, match=f"{name}.*cannot merge"):
        weightsync.Publisher(peft.get_peft_model(models.llama(), config))


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
def test_lora_on_a_grouped_convolution_is_refused_by_name():
    model = models.with_lora(nn.Sequential(nn.Conv2d(3, 3, 3, groups=3)), target_modules=["0"])
    with pytest.raises(weightsync.Error, match=r"0 uses .* with groups=3"):
        weightsync.Publisher(model)


def test_an_engine_with_a_live_adapter_is_refused_and_one_with_a_fresh_one_is_not(
    receive, publish_to
):
    model = models.with_lora(models.llama())
    with pytest.raises(weightsync.Error, match="active LoRA adapter in the engine"):
        publish_to(model, receive(models.with_lora(models.llama(1))))
    engine = models.with_lora(models.llama(1), init_lora_weights=True)
    publish_to(model, receive(engine)).publish(1).wait()
    assert_computes_as(engine, model)


def test_a_generator_s_tensors_count_as_they_were_when_yielded(receive, publish_to):
    model, engine = models.with_lora(models.llama()), models.llama(1)

    def merged_for_the_moment():
        model.merge_adapter()
        yield from ((name, p.data) for name, p in model.named_parameters() if "lora_" not in name)
        model.unmerge_adapter()

    publish_to(merged_for_the_moment, receive(engine)).publish(1).wait()
    assert_computes_as(engine, model)


def test_a_head_hung_on_the_wrapper_is_refused_and_not_left_out():
    model = models.with_lora(models.llama())
    model.v_head = nn.Linear(28, 1)
    with pytest.raises(weightsync.Error, match=r"v_head\.weight belongs to the PeftModel"):
        weightsync.Publisher(model)
