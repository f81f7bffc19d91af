"""A real vLLM gets only the model that it would compute as the trainer does."""

import json

import pytest

import same_model
import weightsync
from same_model import THETA, YARN
from servers import PLUGIN, serving


@pytest.mark.parametrize("flags", [PLUGIN, ()], ids=["plugin", "stock"])
def test_its_overrides_count_as_its_config(flags, versions, tmp_path):
    same_model.save_plain(versions, tmp_path)
    # vLLM replaces all RoPE parameters with these, and falls back to its default for theta.
    overrides = f"--hf-overrides={json.dumps({'rope_scaling': YARN, 'rms_norm_eps': 0.01})}"
    with serving(tmp_path, *flags, overrides, VLLM_RELOAD_MODE="layerwise") as vllm:
        changes = {"rms_norm_eps": 0.01, "rope_parameters": YARN | {"rope_theta": THETA}}
        with pytest.raises(weightsync.Mismatch, match=r"rope_theta is 50000.* but 10000"):
            weightsync.Publisher(same_model.loaded(tmp_path, **changes), engines=vllm.url)
        changes["rope_parameters"]["rope_theta"] = 10000.0
        same_model.assert_takes_only(versions, vllm, tmp_path, changes)


def test_a_router_that_its_checkpoint_has_in_fp32_is_not_rounded(versions, tmp_path):
    tensors = same_model.save_with_fp32_router(versions, tmp_path)
    with serving(tmp_path, dtype="bfloat16", VLLM_RELOAD_MODE="layerwise") as vllm:
        same_model.assert_keeps_the_router(vllm, tmp_path, tensors)
