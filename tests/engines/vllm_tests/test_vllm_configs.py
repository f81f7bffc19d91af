"""A real vLLM gets only the model that it would compute as the trainer does."""

import json

import pytest

import same_model
from same_model import THETA, YARN
from servers import PLUGIN, serving


@pytest.mark.parametrize("flags", [PLUGIN, ()], ids=["plugin", "stock"])
def test_its_overrides_count_as_its_config(flags, versions, tmp_path):
    same_model.save_plain(versions, tmp_path)
    changes = {"rms_norm_eps": 0.01, "rope_parameters": YARN | {"rope_theta": THETA}}
    overrides = f"--hf-overrides={json.dumps(changes)}"
    with serving(tmp_path, *flags, overrides, VLLM_RELOAD_MODE="layerwise") as vllm:
        same_model.assert_takes_only(versions, vllm, tmp_path, changes)


def test_a_router_that_its_checkpoint_has_in_fp32_is_not_rounded(versions, tmp_path):
    tensors = same_model.save_with_fp32_router(versions, tmp_path)
    with serving(tmp_path, dtype="bfloat16", VLLM_RELOAD_MODE="layerwise") as vllm:
        same_model.assert_keeps_the_router(vllm, tmp_path, tensors)
