"""A real vLLM that decodes speculatively, with a draft (MTP) layer in the model's checkpoint."""

import urllib.error

import pytest
import safetensors.torch
import torch
import transformers

import models
import weightsync
from servers import PLUGIN, has_plain_operators, serving

DRAFTING = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}')
WIDTH = 128


def small_glm(tokenizer):
    """DeepSeek's draft layer has the same names, but its attention needs more operators."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 256, "moe_intermediate_size": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    sizes |= {"num_hidden_layers": 2, "n_routed_experts": 4, "num_experts_per_tok": 2}
    config = transformers.Glm4MoeConfig(
        vocab_size=len(tokenizer), initializer_range=0.1, num_nextn_predict_layers=1, **sizes
    )
    return transformers.Glm4MoeForCausalLM(config).eval()


def save_with_draft(model, versions, folder):
    """The draft layer is the same each time."""
    versions.save_small(folder, model)
    stored = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    last = "model.layers.1."
    shapes = {name.removeprefix(last): t.shape for name, t in stored.items() if last in name}
    shapes |= {f"{name}.weight": [WIDTH] for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes["eh_proj.weight"] = [WIDTH, 2 * WIDTH]
    torch.manual_seed(1)
    draft = {f"model.layers.2.{name}": torch.randn(shapes[name]) * 0.1 for name in sorted(shapes)}
    safetensors.torch.save_file(stored | draft, folder / "model.safetensors", {"format": "pt"})
    return folder


def serving_with_draft(folder, *flags):
    if not has_plain_operators():
        return serving(folder, *DRAFTING, *flags)
    flags += ("--kernel-config", '{"enable_jit_warmup": false}')
    return serving(folder, *DRAFTING, *flags, TRITON_INTERPRET="1")


def proposals(vllm):
    """The tokens that its draft proposes during one greedy request."""
    vllm.ask("/reset_prefix_cache", {})
    vllm.ask("/collective_rpc", {"method": "record_proposals"})
    vllm.complete(prompt=[5, 600, 700])
    return vllm.ask("/collective_rpc", {"method": "recorded_proposals"})["results"][0]


@pytest.fixture(scope="module")
def trained(versions):
    model = small_glm(versions.tokenizer)
    models.perturb(model)
    return model


@pytest.fixture(scope="module")
def stock(trained, versions):
    """A cold start from the trained model."""
    with serving_with_draft(save_with_draft(trained, versions, versions.root / "glm-1")) as vllm:
        vllm.proposed_at_start = proposals(vllm)
        yield vllm


@pytest.fixture(scope="module")
def plugin(versions):
    folder = save_with_draft(small_glm(versions.tokenizer), versions, versions.root / "glm-0")
    with serving_with_draft(folder, *PLUGIN) as vllm:
        vllm.proposed_at_start = proposals(vllm)
        yield vllm


def test_after_a_version_the_draft_proposes_what_it_does_in_a_cold_start(
    plugin, stock, trained, versions
):
    with weightsync.Publisher(trained, engines=plugin.url) as publisher:
        publisher.publish(1).wait()
    versions.assert_computes(plugin, trained)
    assert proposals(plugin) == stock.proposed_at_start != plugin.proposed_at_start


@pytest.mark.parametrize("restored_by", ["waking", "a reload", "a version"])
def test_the_draft_is_restored_after_a_deep_sleep(restored_by, plugin, stock, trained, versions):
    with weightsync.Publisher(trained, engines=plugin.url) as publisher:
        publisher.publish(1).wait()
        plugin.sleep_and_forget()
        plugin.ask("/wake_up?tags=weights", {})
        if restored_by == "a reload":
            plugin.reload_weights()
        if restored_by == "a version":
            publisher.publish(2).wait()
        plugin.ask("/wake_up?tags=kv_cache", {})
    versions.assert_computes(plugin, trained)
    assert proposals(plugin) == stock.proposed_at_start


def test_a_version_that_has_the_draft_updates_it(plugin, stock, trained, versions):
    stored = safetensors.torch.load_file(versions.root / "glm-1/model.safetensors")
    other = {name: each.flip(0) if ".layers.2." in name else each for name, each in stored.items()}
    partial = {name: each for name, each in other.items() if "eh_proj" not in name}
    with (
        weightsync.Publisher(partial, engines=plugin.url) as publisher,
        pytest.raises(weightsync.Mismatch, match=r"but not model\.layers\.2\.eh_proj"),
    ):
        publisher.publish(1).wait()
    assert not plugin.is_paused()
    with weightsync.Publisher(other, engines=plugin.url) as publisher:
        publisher.publish(2).wait()
    assert (changed := proposals(plugin)) != stock.proposed_at_start
    with weightsync.Publisher(trained, engines=plugin.url) as publisher:
        publisher.publish(3).wait()
    assert proposals(plugin) == changed
    with weightsync.Publisher(stored, engines=plugin.url) as publisher:
        publisher.publish(4).wait()
        plugin.sleep_and_forget()
        plugin.ask("/wake_up", {})
    assert proposals(plugin) == stock.proposed_at_start


def test_stock_vllm_is_refused_as_a_folder_would_fail_on_its_draft(stock, trained, tmp_path):
    with pytest.raises(weightsync.EngineError, match="holds no draft layers"):
        weightsync.Publisher(trained, engines=stock.url)
    assert proposals(stock) == stock.proposed_at_start

    trained.save_pretrained(tmp_path)
    with pytest.raises(urllib.error.HTTPError, match="500"):
        stock.reload(tmp_path)
    assert "model.layers.2.eh_proj.weight" in stock.log.read_text()  # among the missing tensors
