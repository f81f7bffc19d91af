"""With merge=False, an adapter goes to the engine's adapter of the same name."""

import peft
import pytest
import torch

import models
import weightsync
from architectures import assert_computes, logits_of


def with_adapters(seed, **settings):
    """Over one base, with the first adapter active."""
    model = models.llama(tie_word_embeddings=False)
    torch.manual_seed(seed)
    for name, own in settings.items():
        config = peft.LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | own)
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, name)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data.normal_()
    return model.eval()


def logits_under(model, adapter):
    model.set_adapter(adapter)
    return logits_of(model, "llama")


HEAD = {"modules_to_save": ["lm_head"]}


@pytest.mark.parametrize(
    ("alice", "bob"),
    [({}, {}), ({}, {"r": 2, "target_modules": ["v_proj"]}), (HEAD, HEAD), ({}, HEAD), (HEAD, {})],
)
def test_each_publisher_writes_its_own_adapter(alice, bob, receive, publish_to):
    model, engine = (with_adapters(seed, alice=alice, bob=bob) for seed in (0, 1))
    receiver = receive(engine)
    alices = logits_of(engine, "llama")
    with weightsync.Publisher(model, engines=receiver.url, adapter="bob", merge=False) as publisher:
        publisher.publish(1).wait()
    assert logits_of(engine, "llama").equal(alices)
    publish_to(model, receiver, merge=False).publish(2).wait()
    for adapter in ("alice", "bob"):
        assert logits_under(engine, adapter).equal(logits_under(model, adapter))


def test_the_engine_may_switch_and_add_adapters_while_it_serves(receive, publish_to):
    model, engine = (with_adapters(seed, alice={}, bob={}) for seed in (0, 1))
    publisher = publish_to(model, receive(engine), merge=False)
    engine.add_adapter("carol", peft.LoraConfig(target_modules=["q_proj"]))
    bobs = logits_under(engine, "bob")
    publisher.publish(1).wait()
    assert logits_of(engine, "llama").equal(bobs)
    assert logits_under(engine, "alice").equal(logits_under(model, "alice"))


def test_an_adapter_of_another_name_goes_to_the_active_one(receive, publish_to):
    model, engine = with_adapters(0, default={}), with_adapters(1, alice={}, bob={})
    publish_to(model, receive(engine), merge=False).publish(1).wait()
    assert_computes(engine, "llama", logits_of(model, "llama"))


def test_an_inactive_adapter_of_another_scale_is_refused(receive, publish_to):
    model = with_adapters(0, bob={"lora_alpha": 1})
    receiver = receive(with_adapters(1, alice={"lora_alpha": 1}, bob={"lora_alpha": 2}))
    with pytest.raises(weightsync.Mismatch, match="lora_scale"):
        publish_to(model, receiver, merge=False).publish(1).wait()
