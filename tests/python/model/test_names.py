"""Names and layouts, against what save_pretrained writes."""

import json

import lightning
import peft
import pytest
import safetensors.torch
import torch
from transformers import conversion_mapping as mapping
from transformers import core_model_loading as loading

import architectures
import outside
import weightsync
from architectures import as_saved, assert_computes, build, logits_of
from hadamard import HADAMARD, HadamardLinear
from reference import assert_same

CONVERTED = ["mixtral", "qwen3_moe", "qwen2_5_vl", "llava"]


def zeros(tensors):
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


def stored(checkpoint):
    return safetensors.torch.load_file(f"{checkpoint}/model.safetensors")


@pytest.mark.parametrize("name", CONVERTED)
def test_every_consumer_gets_the_names_and_bytes_of_the_disk(
    name, transport, swap, receive, publish_to, tmp_path
):
    model, engine = build(name), build(name, seed=1)
    expected = as_saved(model)
    by_name = zeros(expected)
    receivers = receive(engine, swap=swap), receive(by_name)
    publisher = publish_to(model, *receivers, transport=transport, checkpoints=tmp_path)
    saved = publisher.publish(1, save=True).wait().checkpoint
    for found in (stored(saved), by_name, dict(weightsync.full_tensors(model))):
        assert_same(found, expected)
    assert_same(engine, model)
    assert outside.run("verify", saved, receivers[0].url).returncode == 0


def test_fused_experts_flip_to_the_snapshot_with_no_copy(receive, publish_to):
    model, engine = build("mixtral"), build("mixtral", seed=1)
    publish_to(model, receive(engine), transport="shm").publish(1).wait()
    address = engine.model.layers[0].mlp.experts.gate_up_proj.data_ptr()
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:" in line]
    assert any(int(start, 16) <= address < int(end, 16) for start, end in spans)


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("name", ["mixtral", "llava"])
def test_a_folder_in_either_form_can_be_pushed(name, original, receive, tmp_path):
    model, engine = build(name), build(name, seed=1)
    model.save_pretrained(tmp_path, save_original_format=original)
    pushed = outside.run("push", tmp_path, receive(engine).url)
    assert pushed.returncode == 0, pushed.stderr
    assert_same(engine, model)


@pytest.mark.parametrize("name", ["mixtral", "llava"])
def test_a_state_dict_stands_in_for_the_module_on_either_side(name, receive, publish_to, tmp_path):
    model, engine = build(name), build(name, seed=1)
    publish_to(model.state_dict(), receive(engine)).publish(1).wait()
    assert_same(engine, model)
    state = zeros(model.state_dict())
    report = publish_to(model, receive(state), checkpoints=tmp_path).publish(1, save=True).wait()
    assert_same(state, model)
    assert_same(stored(report.checkpoint), as_saved(model))


def test_a_model_that_was_loaded_and_one_that_was_built_fit_each_other(
    receive, publish_to, tmp_path
):
    build("llava").save_pretrained(tmp_path)
    old = {n.replace("tower.", "tower.vision_model."): t for n, t in stored(tmp_path).items()}
    safetensors.torch.save_file(old, tmp_path / "model.safetensors")
    loaded, built = type(build("llava")).from_pretrained(tmp_path), build("llava", seed=1)
    assert_same(dict(weightsync.full_tensors(loaded)), old)
    publish_to(loaded, receive(built)).publish(1).wait()
    assert_same(built, loaded)
    publish_to(build("llava", seed=2), receive(loaded)).publish(1).wait()
    assert_same(loaded, build("llava", seed=2))


def with_rule(model, stored_as, in_memory, *operations):
    model._weight_conversions = [loading.WeightConverter(stored_as, in_memory, list(operations))]
    return model


PROJECTIONS = ["q_proj.weight", "k_proj.weight", "v_proj.weight"]
RULES = {
    "transposed": ("q_proj.weight", "q_proj.weight", loading.Transpose()),
    "interleaved": ("q_proj.weight", "q_proj.weight", loading.Interleave(dim=1)),
    "rotary": ("q_proj.weight", "q_proj.weight", loading.PermuteForRope()),
    "joined": ("qkv.weight", PROJECTIONS, loading.Chunk()),
    "woven": ("qkv.weight", PROJECTIONS[:2], loading.Interleave(), loading.Chunk()),
    "halved": (["left.weight", "right.weight"], "q_proj.weight", loading.Concatenate(dim=1)),
}


@pytest.mark.parametrize("rule", RULES)
def test_each_kind_of_rule_is_followed(rule, transport, receive, publish_to, tmp_path):
    model, engine = (with_rule(build("llama", seed), *RULES[rule]) for seed in (0, 1))
    publisher = publish_to(model, receive(engine), transport=transport, checkpoints=tmp_path)
    assert_same(stored(publisher.publish(1, save=True).wait().checkpoint), as_saved(model))
    assert_same(engine, model)


def test_a_dict_that_could_be_in_either_layout_is_refused(receive):
    model = with_rule(build("llama"), *RULES["transposed"])
    for trainer, engine in ((model, zeros(model.state_dict())), (model.state_dict(), model)):
        like_trainer = model if isinstance(engine, dict) else zeros(model.state_dict())
        urls = [receive(engine).url, receive(like_trainer).url]
        for engines in (urls[:1], urls[::-1]):
            with pytest.raises(weightsync.Mismatch, match=r"q_proj\.weight has one layout in mem"):
                weightsync.Publisher(trainer, engines=engines)


def test_a_rule_that_computes_is_refused():
    class Doubling(loading.Transpose):
        reverse_op = property(lambda self: self)

        def convert(self, *arguments, **options):
            return {k: 2 * v for k, v in super().convert(*arguments, **options).items()}

    with pytest.raises(weightsync.Error, match=r"how transformers stores a LlamaForC.*aten\.mul"):
        weightsync.Publisher(with_rule(build("llama"), "q.weight", "q_proj.weight", Doubling()))


def test_rules_that_a_user_registers_with_transformers_count(monkeypatch):
    mapping.get_checkpoint_conversion_mapping("llama")
    rules = [loading.WeightRenaming("attention.", "self_attn.")]
    monkeypatch.setitem(mapping._checkpoint_conversion_mapping_cache, "llama", rules)
    found = dict(weightsync.full_tensors(build("llama")))
    assert "model.layers.0.attention.q_proj.weight" in found
    assert_same(found, as_saved(build("llama")))


def test_renames_apply_in_order_and_skipped_tensors_stay_as_they_are(receive, publish_to):
    model = build("mixtral")
    rules = {
        "rename": [(r"^model\.", "net."), (r"^net\.layers\.(\d+)", r"block\1")],
        "skip": [r"^lm_head\.", r"experts\.1\."],
    }
    expected = {
        name.replace("model.layers.", "block").replace("model.", "net."): tensor
        for name, tensor in as_saved(model).items()
        if "lm_head" not in name and "experts.1." not in name
    }
    assert_same(dict(weightsync.full_tensors(model, **rules)), expected)
    engine, before = build("mixtral", seed=1), as_saved(build("mixtral", seed=1))
    publish_to(model, receive(engine, **rules), **rules).publish(1).wait()
    skipped = {n: t for n, t in before.items() if "lm_head" in n or "experts.1." in n}
    assert_same(as_saved(engine), as_saved(model) | skipped)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"skip": "("}, "not a regular expression"),
        ({"skip": 3}, "skip must be a list"),
        ({"skip": "."}, "has no tensors"),
        ({"rename": ["ab"]}, "a pattern and its replacement"),
        ({"rename": {"a": r"\2"}}, "cannot replace"),
        ({"rename": {"k_proj": "q_proj"}}, "two tensors are named"),
        ({"wrappers": [HadamardLinear]}, "must be weightsync.Wrappers"),
    ],
)
def test_a_bad_rule_is_refused(options, cause):
    with pytest.raises(weightsync.Error, match=cause):
        weightsync.Publisher(build("llama"), **options)


class Learner(lightning.LightningModule):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)


@pytest.mark.parametrize("holder", [Learner, lambda **children: torch.nn.ModuleDict(children)])
def test_a_model_is_found_in_a_trainer_s_own_module(holder, receive, publish_to, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    policy, engine = peft.get_peft_model(build("mixtral"), config), build("mixtral", seed=1)
    model = holder(policy=policy, reference=build("mixtral", seed=2), loss=torch.nn.MSELoss())
    with pytest.raises(weightsync.Mismatch, match=r"the prefix 'policy\.'"):
        publish_to(model, receive(engine))
    publisher = publish_to(model, receive(engine), skip=r"^reference\.", checkpoints=tmp_path)
    saved = publisher.publish(1, save=True).wait().checkpoint
    for found in (engine, type(engine).from_pretrained(saved)):
        assert_computes(found, "mixtral", logits_of(policy, "mixtral"))


def test_lightning_may_hold_any_module_or_be_the_model():
    net = torch.nn.Sequential(torch.nn.Linear(2, 2))
    assert_same(dict(weightsync.full_tensors(Learner(net=net))), net)
    own = Learner(encoder=net, decoder=torch.nn.Linear(2, 2))
    assert_same(dict(weightsync.full_tensors(own)), own)


def rotated(seed, size=8):
    model = build("llama", seed)
    for index, layer in enumerate(model.model.layers):
        layer.mlp.down_proj = HadamardLinear(layer.mlp.down_proj, size, seed=index)
    return model


def test_a_wrapper_is_saved_under_its_layer_s_name_and_restored(receive, publish_to, tmp_path):
    config = peft.LoraConfig(target_modules=["linear", "q_proj"], init_lora_weights=False)
    model, engine = peft.get_peft_model(rotated(0), config), rotated(1)
    receiver = receive(engine, wrappers=[HADAMARD])
    publisher = publish_to(model, receiver, wrappers=[HADAMARD], checkpoints=tmp_path)
    saved = publisher.publish(1, save=True).wait().checkpoint
    assert stored(saved).keys() == build("llama").state_dict().keys()
    assert json.loads((tmp_path / "step-1/hadamard_config.json").read_text()) == {
        f"model.layers.{i}.mlp.down_proj": {"size": 8, "seed": i} for i in range(2)
    }
    restored = HADAMARD.restore(type(engine).from_pretrained(saved), saved)
    for found in (engine, restored):
        assert_computes(found, "llama", logits_of(model, "llama"))
    with pytest.raises(weightsync.Error, match="wrapped in a HadamardLinear already"):
        HADAMARD.restore(restored, saved)


@pytest.mark.parametrize("sizes", [(8, None), (None, 8), (8, 4)])
def test_an_engine_that_is_wrapped_otherwise_is_refused(sizes, receive):
    model, engine = (rotated(0, size) if size else build("llama") for size in sizes)
    url = receive(engine, wrappers=[HADAMARD]).url
    with pytest.raises(weightsync.Mismatch, match="down_proj is not wrapped in the engine as"):
        weightsync.Publisher(model, engines=url, wrappers=[HADAMARD])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read"),
        (b"{", "cannot read"),
        (b"[]", "must hold an object"),
        (b'{"model.nothing": {}}', "which the model lacks"),
        (b'{"lm_head": {"size": "4"}}', "has settings for lm_head that fail"),
        (b'\xef\xbb\xbf{\r\n"lm_head": {"size": 4}}\r\n', None),
    ],
)
def test_a_sidecar_is_read_as_people_save_it_or_refused(text, cause, tmp_path):
    if text:
        (tmp_path / "hadamard_config.json").write_bytes(text)
    if cause is None:
        assert HADAMARD.restore(architectures.build("llama"), tmp_path).lm_head.size == 4
        return
    with pytest.raises(weightsync.CheckpointError, match=cause):
        HADAMARD.restore(architectures.build("llama"), tmp_path)
