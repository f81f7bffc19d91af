"""A steady version walks no model, and yet no change to a model is missed."""

import copy
import gc
import random
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import architectures
import lora_models
import models
import weightsync
from counted_walks import counted_walks
from model_changes import CHANGES
from reference import assert_same, weights_of
from weightsync._engine import slots
from weightsync._model import fingerprints


@pytest.fixture(params=["dlpack", "methods"])
def reader(request, monkeypatch):
    """Older releases of torch lack DLPack's C API, so tensors are read through their methods."""
    if request.param == "methods":
        monkeypatch.setattr(fingerprints, "_DLPACK", None)


@pytest.fixture
def any_engine(receive):
    """Makes an engine that takes whatever tensors a trainer has, and returns it with these."""

    def any_engine():
        held = {}

        def load_weights(weights):
            held.clear()
            held.update((name, tensor.clone()) for name, tensor in weights)

        return receive(load_weights), held

    return any_engine


def outcome_of(publish, held):
    """Returns the version's digest and tensors, or else the last words of the refusal."""
    try:
        return publish().version_id.rpartition("-")[2], dict(held)
    except weightsync.Error as error:
        return None, str(error)[-40:]


class Comparison:
    """Publishes a model with one lasting publisher, and each time with a new one too."""

    def __init__(self, model, any_engine, publish_to):
        self.model, self.step, self.published = model, 0, 0
        engine, self.held = any_engine()
        self.lasting = publish_to(model, engine, dtype=torch.float32)
        self.other, self.expected = any_engine()

    def publish_anew(self):
        with weightsync.Publisher(self.model, engines=self.other.url, dtype=torch.float32) as new:
            return new.publish(self.step).wait()

    def check(self, history):
        self.step += 1
        digest, found = outcome_of(lambda: self.lasting.publish(self.step).wait(), self.held)
        expected_digest, expected = outcome_of(self.publish_anew, self.expected)
        if expected_digest is None or digest is None:
            assert found == expected, history
        else:
            assert_same(found, expected)
            assert digest == expected_digest, history
            self.published += 1

    def after(self, change, chance, history):
        history.append(change.__name__)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            second_half = change(self.model, chance)
        self.check(history)
        if second_half:
            second_half()
            self.check(history)


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_each_change_gives_what_a_new_publisher_gives(change, reader, any_engine, publish_to):
    model = models.llama()
    if "adapter" in change.__name__:
        model = models.with_lora(model, target_modules=["q_proj", "up_proj"])
        model.add_adapter("other", model.peft_config["default"])
    comparison, chance = Comparison(model, any_engine, publish_to), random.Random(0)
    comparison.check([])
    for _ in range(3):
        comparison.after(change, chance, [])
    assert comparison.published == comparison.step


@pytest.mark.parametrize("seed", range(6))
def test_random_changes_give_what_a_new_publisher_gives(seed, any_engine, publish_to):
    model, chance, history = models.llama(seed), random.Random(seed), []
    changes = CHANGES
    if seed % 2:
        model = models.with_lora(model, target_modules=["q_proj", "up_proj"])
        changes = [each for each in CHANGES if "pruning" not in each.__name__]
        changes = [each for each in changes if "parametrization" not in each.__name__]
    comparison = Comparison(model, any_engine, publish_to)
    for _ in range(40):
        comparison.after(chance.choice(changes), chance, history)
    assert comparison.published > 30


def assert_steady(trainer, engine, publisher):
    for step in range(3):  # an engine that flips walks once in each of its buffers
        models.perturb(trainer)
        publisher.publish(step).wait()
    with counted_walks() as walked:
        for step in range(3, 6):
            models.perturb(trainer)
            trainer.train(step % 2 == 0)
            models.loss_of(trainer, step).backward()
            models.loss_of(engine, step)
            publisher.publish(step).wait()
    assert not walked


@pytest.mark.parametrize("build", [models.llama, models.oddities])
def test_a_steady_version_walks_neither_model(build, reader, swap, transport, receive, publish_to):
    trainer, engine = build(), build(1)
    publisher = publish_to(trainer, receive(engine, swap=swap), transport=transport)
    assert_steady(trainer, engine, publisher)
    assert_same(engine, trainer)


@pytest.mark.parametrize("name", ["dora", "lora_bias", "tokens", "several"])
@pytest.mark.parametrize("merge", [True, False])
def test_a_steady_version_of_an_adapter_walks_neither_model(name, merge, receive, publish_to):
    architecture, *settings = lora_models.TRAINERS[name]
    settings = settings if merge else settings[:1]
    trainer = lora_models.trained(architecture, *settings)
    engine = lora_models.trained(architecture, *settings)
    engine = engine.unload() if merge else engine
    assert_steady(trainer, engine, publish_to(trainer, receive(engine), merge=merge))
    assert models.loss_of(engine, 0).item() == pytest.approx(
        models.loss_of(trainer.eval(), 0).item(), rel=1e-4
    )


def idle_adapters(count, active, settings=lora_models.ATTENTION):
    engine = lora_models.trained("llama", settings)
    for name in range(1, count):
        engine.add_adapter(str(name), copy.deepcopy(engine.peft_config["0"]))
    engine.base_model.set_adapter(list(engine.peft_config)[:active])
    for name, parameter in engine.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    return engine


@pytest.mark.parametrize("swap", ["copy", "in_place"])
@pytest.mark.parametrize(("count", "active"), [(1, 1), (2, 1), (2, 2)])
def test_an_engine_with_idle_adapters_is_not_walked_but_is_refused_once_one_is_trained(
    count, active, swap, receive, publish_to
):
    trainer, engine = architectures.build("llama"), idle_adapters(count, active)
    publisher = publish_to(trainer, receive(engine, swap=swap))
    assert_steady(trainer, engine, publisher)
    engine.base_model.model.model.layers[1].self_attn.q_proj.lora_B["0"].weight.data += 1
    with pytest.raises(weightsync.Error, match=r"1\.self_attn\.q_proj\.weight has an active LoRA"):
        publisher.publish(9).wait()


@pytest.mark.parametrize("swap", ["copy", "in_place"])
@pytest.mark.parametrize("disables", [False, True])
def test_merged_weights_never_go_to_a_saved_module_that_is_not_in_use(
    disables, swap, receive, publish_to
):
    settings = lora_models.ATTENTION | {"modules_to_save": ["lm_head"]}
    trainer, engine = architectures.build("llama", 1), idle_adapters(2, 1, settings)
    publisher = publish_to(trainer, receive(engine, swap=swap))
    publisher.publish(1).wait()
    engine.base_model.disable_adapter_layers() if disables else engine.set_adapter("1")
    with pytest.raises(weightsync.Error, match="computes with another copy"):
        publisher.publish(2).wait()
    engine.base_model.enable_adapter_layers() if disables else engine.set_adapter("0")
    models.perturb(trainer)
    publisher.publish(3).wait()
    architectures.assert_computes(engine, "llama", architectures.logits_of(trainer, "llama"))


def test_weights_that_have_moved_are_followed_without_a_walk(reader, receive, publish_to):
    trainer, engine = models.with_lora(models.llama()), models.llama(1)
    publisher = publish_to(trainer, receive(engine, swap="copy"))
    publisher.publish(1).wait()
    old = [parameter.data for parameter in trainer.parameters()]
    for parameter in trainer.parameters():
        parameter.data = parameter.data + 0.5
    for values in old:
        values.fill_(torch.nan)
    with counted_walks() as walked:
        publisher.publish(2).wait()
    assert not walked
    assert_same(engine, weights_of(trainer, torch.float32))


def test_a_publisher_keeps_no_replaced_weight_alive(receive, publish_to):
    trainer = models.llama()
    publish_to(trainer, receive(models.llama(1))).publish(1).wait()
    layer, norm = trainer.model.layers[0], trainer.model.norm
    replaced = [weakref.ref(each) for each in (layer.mlp, layer.mlp.up_proj.weight, norm.weight)]
    layer.mlp, norm.weight = nn.Identity(), nn.Parameter(torch.ones(28))
    gc.collect()
    assert [each() for each in replaced] == [None] * 3


def test_a_receiver_that_is_released_keeps_no_earlier_version(receive, publish_to):
    engine = models.llama(1)
    receiver = receive(engine, swap="flip")
    publisher = publish_to(models.llama(), receiver, transport="tcp", delta=False)
    for step in range(4):
        earlier = StorageWeakRef(engine.model.norm.weight.untyped_storage())
        publisher.publish(step).wait()
    receiver.release()
    assert earlier.expired()


def test_a_changed_config_is_refused_although_no_tensor_has_changed(receive, publish_to):
    trainer = models.llama()
    publisher = publish_to(trainer, receive(models.llama(1)))
    publisher.publish(1).wait()
    trainer.config.rms_norm_eps = 0.5
    with pytest.raises(weightsync.Mismatch, match="rms_norm_eps"):
        publisher.publish(2)


@pytest.mark.parametrize(
    ("view", "dtype"),
    [
        (torch.conj, torch.complex64),
        (torch._neg_view, torch.complex64),
        (torch._neg_view, torch.float32),
    ],
)
def test_a_lazy_view_of_the_same_memory_is_refused(view, dtype, reader, receive, publish_to):
    trainer = {"w": torch.randn(4, dtype=dtype)}
    publisher = publish_to(trainer, receive({"w": torch.zeros(4, dtype=dtype)}))
    publisher.publish(1).wait()
    trainer["w"] = view(trainer["w"])
    with pytest.raises(weightsync.Error, match="negated or conjugated"):
        publisher.publish(2)


def test_a_negated_imaginary_part_is_refused(reader, receive, publish_to):
    values = torch.randn(1, 4, dtype=torch.complex64)
    trainer = {"w": values.imag}
    publisher = publish_to(trainer, receive({"w": torch.zeros(1, 4)}))
    publisher.publish(1).wait()
    trainer["w"] = values.conj().imag
    with pytest.raises(weightsync.Error, match="negated or conjugated"):
        publisher.publish(2)


def test_the_config_of_a_replaced_backbone_is_read(receive, publish_to):
    def with_head(backbone):
        return nn.ModuleDict({"backbone": backbone, "head": nn.Linear(2, 2)})

    trainer = with_head(models.llama())
    publisher = publish_to(trainer, receive(with_head(models.llama(1))))
    publisher.publish(1).wait()
    trainer["backbone"] = models.llama()
    trainer["backbone"].config.rms_norm_eps = 0.5
    with pytest.raises(weightsync.Mismatch, match="rms_norm_eps"):
        publisher.publish(2)


def test_new_strings_and_skipped_sparse_tensors_cause_no_walk(swap, receive, publish_to):
    def entries():
        return {"".join(["wei", "ght"]): weight, "cache": cache}

    weight, cache, engine = torch.randn(4), torch.eye(2).to_sparse(), {"weight": torch.zeros(4)}
    trainer = entries()
    publisher = publish_to(trainer, receive(engine, swap=swap), skip=["cache"])
    for step in range(6):
        with counted_walks() as walked:
            trainer.clear()
            trainer.update(entries())
            weight += 1
            publisher.publish(step).wait()
    assert not walked
    assert torch.equal(engine["weight"], weight)


def test_an_engine_with_weight_norm_is_not_walked(receive, publish_to):
    def build():
        return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))

    trainer, engine = build(), build()
    publisher = publish_to(trainer, receive(engine, swap="copy"))
    publisher.publish(1).wait()
    models.perturb(trainer)
    with counted_walks() as walked:
        publisher.publish(2).wait()
    assert engine not in walked
    assert_same(engine, trainer)


@pytest.mark.parametrize("transposes", [False, True])
def test_memory_that_a_weight_had_only_during_a_walk_is_not_written_later(
    transposes, monkeypatch, receive, publish_to
):
    trainer, engine = nn.Linear(4, 4), nn.Linear(4, 4)
    own, view_of = engine.weight.data, slots.view_of
    temporary = own.t() if transposes else own.clone()

    def view_while_a_request_runs(tensor, name):
        engine.weight.data = temporary
        view = view_of(tensor, name)
        engine.weight.data = own
        return view

    with monkeypatch.context() as patched:
        patched.setattr(slots, "view_of", view_while_a_request_runs)
        receiver = receive(engine, swap="copy")
    publish_to(trainer, receiver).publish(1).wait()
    assert_same(engine, trainer)


@pytest.mark.parametrize("swap", ["flip", "copy"])
def test_an_adapter_that_was_disabled_for_a_moment_still_refuses_merged_weights(
    swap, receive, publish_to
):
    engine = models.with_lora(models.llama(1))
    with engine.disable_adapter():
        publisher = publish_to(models.llama(), receive(engine, swap=swap))
        publisher.publish(1).wait()
    with pytest.raises(weightsync.Error, match="active LoRA adapter"):
        publisher.publish(2).wait()


def test_an_engine_that_moves_to_shared_memory_gets_every_version(
    swap, transport, receive, publish_to
):
    trainer, engine = nn.Linear(4, 4), nn.Linear(4, 4)
    publisher = publish_to(trainer, receive(engine, swap=swap), transport=transport)
    for step in range(8):
        models.perturb(trainer)
        publisher.publish(step).wait()
        assert_same(engine, trainer)
        if step in (0, 3):
            engine.share_memory()


@pytest.mark.parametrize("factor", ["lora_A", "lora_B"])
def test_a_bias_that_is_added_to_a_lora_factor_is_refused(factor, receive, publish_to):
    trainer = models.with_lora(models.llama())
    publisher = publish_to(trainer, receive(models.llama(1)))
    publisher.publish(1).wait()
    linear = getattr(trainer.base_model.model.model.layers[0].mlp.up_proj, factor)["default"]
    linear.bias = nn.Parameter(torch.ones(linear.out_features))
    with pytest.raises(weightsync.Error, match="a bias on a LoRA factor"):
        publisher.publish(2)


def replace_a_parameter(layer):
    layer.weight = nn.Parameter(torch.zeros_like(layer.weight))


def assign_new_data(layer):
    layer.weight.data = torch.zeros_like(layer.weight)


def transpose_within_the_same_memory(layer):
    layer.weight.data = layer.weight.data.t()


def add_a_hook_for_loading(layer):
    layer.loads = 0
    layer.register_load_state_dict_post_hook(
        lambda module, keys: setattr(module, "loads", module.loads + 1)
    )


@pytest.mark.parametrize("seed", range(2))
def test_an_engine_that_changes_its_model_gets_every_version(seed, swap, receive, publish_to):
    trainer, engine, chance = models.llama(), models.llama(1), random.Random(seed)
    receiver = receive(engine, swap=swap)
    publisher = publish_to(trainer, receiver, delta=False)
    changes = replace_a_parameter, assign_new_data, transpose_within_the_same_memory
    for step in range(30):
        attention = chance.choice(engine.model.layers).self_attn
        is_new = chance.random() < 0.1
        if is_new:
            attention.q_proj = nn.Linear(28, 28, bias=False)
            add_a_hook_for_loading(attention.q_proj)
        elif chance.random() < 0.3:
            chance.choice(changes)(attention.q_proj)
        models.perturb(trainer)
        publisher.publish(step).wait()
        assert_same(engine, trainer)
        assert not is_new or attention.q_proj.loads == 1
