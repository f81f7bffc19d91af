"""A swap looks to the engine's model as load_state_dict does."""

import gc
import random

import pytest
import torch
import transformers as hf
from torch import nn

import models
import outside
import plain
import weightsync
from reference import assert_same, frozen


class Widening(nn.Linear):
    """It keeps a wider copy of its weight until the weight's version moves."""

    kept = (None, None)

    def forward(self, x):
        if self.kept[0] != self.weight._version:
            self.kept = self.weight._version, self.weight.detach().double()
        return x.double() @ self.kept[1].T


class ClearedByAHook(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.kept = None
        self.register_load_state_dict_post_hook(lambda module, _: setattr(module, "kept", None))

    def forward(self, x):
        self.kept = self.weight.detach().double() if self.kept is None else self.kept
        return x.double() @ self.kept.T


class ClearedOnLoad(nn.Linear):
    kept = None
    forward = ClearedByAHook.forward

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == self._version
        state[f"{prefix}weight"] = state[f"{prefix}weight"].T.clone()  # which a swap must not do
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.kept = None


@pytest.mark.parametrize("layer", [Widening, ClearedByAHook, ClearedOnLoad])
def test_what_a_layer_has_derived_is_made_anew(layer, receive, publish_to, swap):
    model, engine, x = nn.Linear(64, 64), layer(64, 64), torch.ones(64)
    publisher = publish_to(model, receive(engine, swap=swap), delta=True, transport="tcp")
    for step in (1, 2, 3):
        engine(x)
        model.weight.data[step, 0] += 1
        publisher.publish(step).wait()
        assert engine(x).equal(x.double() @ model.weight.double().T)


def test_the_versions_of_dicts_and_slots_move_too(receive, publish_to):
    model, by_dict, by_slot = nn.Linear(4, 4, False), Widening(4, 4, False), Widening(4, 4, False)
    slots = [weightsync.Slot("weight", by_slot.weight[:2], shape=(4, 4))]
    slots += [weightsync.Slot("weight", by_slot.weight[2:], shape=(4, 4), offsets=(2, 0))]
    publisher = publish_to(model, receive(by_dict.state_dict()), receive(slots))
    for engine in (by_dict, by_slot):
        engine(torch.eye(4))
    publisher.publish(1).wait()
    for engine in (by_dict, by_slot):
        assert engine(torch.eye(4)).equal(model.weight.double().T)


@torch.no_grad()
def test_levit_forgets_its_attention_biases(receive, publish_to):
    sizes = {"image_size": 64, "hidden_sizes": [16, 16, 16], "num_attention_heads": [1, 1, 1]}
    config = hf.LevitConfig(**sizes, depths=[1, 1, 1], key_dim=[8, 8, 8])
    model, engine = hf.LevitModel(config).eval(), hf.LevitModel(config).eval()
    for name, parameter in model.named_parameters():
        parameter.normal_(std=5 if "attention_biases" in name else 0.3)
    pixels = torch.randn(1, 3, 64, 64)
    engine(pixels)
    publish_to(model, receive(engine)).publish(1).wait()
    assert engine(pixels).last_hidden_state.equal(model(pixels).last_hidden_state)


@pytest.mark.parametrize("seed", range(4))
def test_a_view_of_a_weight_shows_the_served_version(seed, receive, publish_to, transport):
    """Views come and go at random. With none, the swap is a flip again."""
    model, engine, chance = models.llama(), models.llama(1), random.Random(seed)
    receiver = receive(engine)
    publisher = publish_to(model, receiver, transport=transport, delta=transport == "tcp")
    views = [torch.nn.Module.state_dict, lambda it: {"lm_head.weight": it.lm_head.weight.T.T}]
    views += [lambda it: {"model.norm.weight": it.model.norm.weight.detach().numpy()}]
    kept = {}
    for step in range(1, 14):
        if chance.random() < 0.4:
            kept = chance.choice(views)(engine) if not kept else {}
        address = engine.lm_head.weight.data_ptr()
        for parameter in model.parameters():
            parameter.data.view(-1)[step] += 1
        publisher.publish(step).wait()
        expected = model.state_dict()
        assert_same(frozen(engine), frozen(model))
        assert all(torch.as_tensor(view).equal(expected[name]) for name, view in kept.items())
        assert (engine.lm_head.weight.data_ptr() == address) == bool(kept)
    publisher.close()
    receiver.close()
    gc.collect()
    assert all(torch.as_tensor(view).equal(expected[name]) for name, view in kept.items())


def test_a_view_follows_a_rollback(receive, publish_to):
    model, engine = plain.model(), plain.model()
    receiver = receive(engine)
    publisher = publish_to(model, receiver)
    for step in (1, 2):
        plain.send(publisher, model, step).wait()
    kept = engine.state_dict()
    assert receiver.rollback() == 1
    assert {float(each.max()) for each in kept.values()} == {1.0}
    assert outside.run("verify", receiver.url).returncode == 0


def test_a_trainer_that_shares_the_engines_memory_is_not_written(receive, publish_to):
    base, engine = models.llama(), models.llama(1)
    engine.load_state_dict(base.state_dict(), assign=True)
    engine.tie_weights()
    model = models.with_lora(base)
    before = frozen(model)
    publish_to(model, receive(engine)).publish(1).wait()
    assert_same(frozen(model), before)
    torch.testing.assert_close(models.loss_of(engine, 0), models.loss_of(model, 0))
