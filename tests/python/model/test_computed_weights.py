"""Layers that compute their weight, and adapters that a parent passes by."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchao.quantization.qat import FakeQuantizedLinear, IntxFakeQuantizeConfig

import architectures
import models
import weightsync
from architectures import assert_computes, logits_of
from reference import assert_same, frozen

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")


class Scaled(nn.Linear):
    """It holds a third of the weight that it computes with, and saves the whole."""

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        self.register_state_dict_post_hook(Scaled.save)
        self.register_load_state_dict_pre_hook(Scaled.load)

    def forward(self, x):
        return nn.functional.linear(x, 3 * self.weight)

    def save(self, state, prefix, _):
        state[f"{prefix}weight"] = 3 * state[f"{prefix}weight"]

    def load(self, state, prefix, *_):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] / 3


def fake_quantised(linear, inputs=None, dtype=torch.int4):
    weights = IntxFakeQuantizeConfig(dtype, group_size=8)
    return FakeQuantizedLinear.from_linear(linear, inputs, weights)


LAYERS = {
    "pruned": lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrized_weight_norm": parametrizations.weight_norm,
    "parametrized_spectral_norm": parametrizations.spectral_norm,
    "hooked": Scaled,
    "fake_quantised": fake_quantised,
}


def llama_with(change, seed=0):
    model = architectures.build("qwen3", seed)
    mlp = model.model.layers[1].mlp
    mlp.down_proj = change(mlp.down_proj)
    return model.eval()


def assert_loads_as(checkpoint, expected):
    loaded, notes = hf.AutoModelForCausalLM.from_pretrained(checkpoint, output_loading_info=True)
    assert not notes["missing_keys"] and not notes["unexpected_keys"]
    assert_computes(loaded, "qwen3", expected)


@pytest.mark.parametrize("is_alike", [False, True], ids=["plain", "alike"])
@pytest.mark.parametrize("layer", LAYERS)
def test_engine_and_checkpoint_compute_the_same(layer, is_alike, receive, publish_to, tmp_path):
    model = llama_with(LAYERS[layer])
    engine = llama_with(LAYERS[layer] if is_alike else lambda linear: linear, 1)
    publisher = publish_to(model.train(), receive(engine), checkpoints=tmp_path)
    for step in (1, 2):
        models.perturb(model.train())
        before = frozen(model)
        saved = publisher.publish(step, save=True).wait().checkpoint
        assert_same(frozen(model), before)
        expected = logits_of(model.eval(), "qwen3")
        assert_computes(engine, "qwen3", expected)
        assert_loads_as(saved, expected)


def test_a_hooked_engine_refuses_the_values_that_its_hook_would_undo(receive, publish_to):
    with pytest.raises(weightsync.Mismatch, match="before its state-dict hook"):
        publish_to(llama_with(Scaled).state_dict(), receive(llama_with(Scaled, 1)))


def test_a_hook_that_the_forward_pass_does_not_match_is_left_out(receive, publish_to):
    def saving_more(linear):
        linear.register_state_dict_post_hook(lambda *given: Scaled.save(*given))
        return linear

    model, engine = llama_with(saving_more), architectures.build("qwen3", 1)
    publish_to(model, receive(engine)).publish(1).wait()
    assert_computes(engine, "qwen3", logits_of(model, "qwen3"))


def test_a_weight_norm_that_the_class_builds_is_saved_as_it_is(publish_to, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"conv_dim": [4], "conv_kernel": [2], "conv_stride": [2], "intermediate_size": 8}
    model = hf.Wav2Vec2Model(hf.Wav2Vec2Config(**sizes, num_conv_pos_embeddings=4))
    saved = publish_to(model, checkpoints=tmp_path).save(1).wait().checkpoint
    assert_same(hf.Wav2Vec2Model.from_pretrained(saved).state_dict(), model.state_dict())


def test_fake_quantised_inputs_need_an_engine_that_has_them_too(receive, publish_to, tmp_path):
    inputs = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    model, engine = (llama_with(lambda it: fake_quantised(it, inputs), seed) for seed in (0, 1))
    told = r"down_proj\.weight is subject to fake quantisation of its layer's inputs"
    with pytest.raises(weightsync.Mismatch, match=told):
        publish_to(model, receive(architectures.build("qwen3")))
    with pytest.raises(weightsync.Mismatch, match=told):
        publish_to(model, checkpoints=tmp_path)
    with pytest.raises(weightsync.Mismatch, match="only a Receiver around a module"):
        publish_to(model, receive(list))
    coarser = llama_with(lambda it: fake_quantised(it, inputs, torch.int2))
    with pytest.raises(weightsync.Mismatch, match=r"weight_fake_quantizer is .*int4.* but .*int2"):
        publish_to(model, receive(coarser))
    publish_to(model, receive(engine)).publish(1).wait()
    assert_computes(engine, "qwen3", logits_of(model, "qwen3"))


@pytest.mark.parametrize("part", ["base_layer", "lora_A.default"])
def test_pruning_under_an_adapter_is_refused_by_name(part):
    model = models.with_lora(models.llama(), target_modules=["q_proj"])
    LAYERS["pruned"](model.get_submodule(f"model.model.layers.0.self_attn.q_proj.{part}"))
    with pytest.raises(weightsync.Error, match=r"q_proj uses LoRA .* pruned or otherwise computed"):
        weightsync.full_tensors(model)


def with_pissa(model, targets):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights="pissa")
    model = peft.get_peft_model(model, config)
    models.perturb(model)
    return model.eval()


def test_an_adapter_on_an_attentions_out_proj_is_not_merged(receive, publish_to):
    model, engine = (nn.TransformerEncoderLayer(8, 2, 16).eval() for _ in range(2))
    model = with_pissa(model, "all-linear")
    assert hasattr(model.self_attn.out_proj, "lora_A")
    publish_to(model, receive(engine)).publish(1).wait()
    x = torch.randn(5, 1, 8)
    torch.testing.assert_close(engine(x), model(x))


def test_an_adapter_on_mambas_dt_proj_is_not_merged(receive, publish_to):
    config = hf.MambaConfig(vocab_size=67, hidden_size=16, num_hidden_layers=2, time_step_rank=4)
    model, engine = (hf.MambaForCausalLM(config).eval() for _ in range(2))
    model = with_pissa(model, ["dt_proj", "in_proj", "x_proj"])
    publish_to(model, receive(engine)).publish(1).wait()
    assert_computes(engine, "mamba", logits_of(model, "mamba"))


class TiedByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(7, 4), nn.Linear(4, 4)

    def forward(self, tokens):
        hidden = self.mix(self.embed(tokens).to(self.mix.weight.dtype))
        return nn.functional.linear(hidden, self.embed.weight)


def test_an_adapter_that_a_users_module_passes_by_is_refused_once_it_counts(receive, publish_to):
    engine, tokens = TiedByHand(), torch.arange(7)
    config = peft.LoraConfig(r=2, target_modules=["embed", "mix"])
    model = peft.get_peft_model(TiedByHand(), config)
    publisher = publish_to(model, receive(engine))
    models.perturb(model.mix)
    publisher.publish(1).wait()
    torch.testing.assert_close(engine(tokens), model(tokens))
    models.perturb(model.embed)
    with pytest.raises(weightsync.Error, match=r"TiedByHand computes with embed\.weight directly"):
        publisher.publish(2)


def rwkv(seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 67, "hidden_size": 8, "num_hidden_layers": 8, "context_length": 16}
    model = hf.RwkvForCausalLM(hf.RwkvConfig(**sizes))
    models.perturb(model)
    return model.eval()


def test_rwkv_is_right_after_either_side_has_rescaled(receive, publish_to, swap, tmp_path):
    model, engine = rwkv(0), rwkv(1)
    publisher = publish_to(model, receive(engine, swap=swap), checkpoints=tmp_path)
    for step in range(1, 5):
        logits_of(engine, "rwkv")
        expected = logits_of(copy.deepcopy(model), "rwkv")
        saved = publisher.publish(step, save=True).wait().checkpoint
        assert_computes(engine, "rwkv", expected)
        assert_computes(hf.RwkvForCausalLM.from_pretrained(saved), "rwkv", expected)
        logits_of(model, "rwkv")
    with pytest.raises(weightsync.Error, match="Set rescale_every=0"):
        weightsync.full_tensors(models.with_lora(rwkv(0), target_modules=["output"]))
