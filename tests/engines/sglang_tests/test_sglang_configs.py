"""A real SGLang gets only the model that it would compute as the trainer does."""

import json

import pytest

import same_model
from same_model import THETA, YARN
from servers import ADMIN_KEY, serving_sglang


@pytest.mark.parametrize("plugin", [True, False])
def test_its_overrides_count_as_its_config(plugin, versions, tmp_path):
    same_model.save_plain(versions, tmp_path)
    overrides = json.dumps({"rope_scaling": YARN, "rms_norm_eps": 0.01})
    with serving_sglang(
        tmp_path, f"--json-model-override-args={overrides}", plugin=plugin
    ) as sglang:
        changes = {"rms_norm_eps": 0.01, "rope_parameters": YARN | {"rope_theta": THETA}}
        same_model.assert_takes_only(versions, sglang, tmp_path, changes, token=ADMIN_KEY)


def test_a_router_that_its_checkpoint_has_in_fp32_is_not_rounded(versions, tmp_path):
    tensors = same_model.save_with_fp32_router(versions, tmp_path)
    with serving_sglang(tmp_path, dtype="bfloat16") as sglang:
        same_model.assert_keeps_the_router(sglang, tmp_path, tensors, token=ADMIN_KEY)
