"""The model config that vLLM runs with."""

import json
from typing import Any

from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from weightsync import _native
from weightsync._model.configs import native_config


def config_in_vllm(model: Any) -> _native.Config:
    """Returns the config to compare with the trainer's. `model` is vLLM's ModelConfig.

    It prefers config.json, with vLLM's overrides applied, to `model.hf_config`. That object may be
    of one of vLLM's own classes, and vLLM's models write to it, so it can differ from the config of
    a trainer that has loaded the same checkpoint.
    """
    stored = None
    if not callable(model.hf_overrides):
        source = model.hf_config_path or model.model
        stored = get_hf_file_to_dict("config.json", source, model.revision)
    if stored is None:
        return native_config(model.hf_config)
    names = "hf_overrides", "disable_sliding_window", "max_model_len"
    settings = {name: getattr(model, name) for name in names}
    return _native.config_in_vllm(json.dumps(stored), json.dumps(settings, default=str))
