"""One of two tensor-parallel ranks, which sync each architecture that vLLM and transformers share.

There is no server, as most architectures need operators that a CPU lacks. Each rank has vLLM's own
model, and the plugin's plan and loader. It is also a rank of the trainer. The arguments are the
rank, a folder, and optionally the model types.
"""

import sys
from pathlib import Path

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import EngineArgs, ModelRegistry, distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model

import small
import sweeping
from sweeping import assert_equal, on_both
from weightsync._plugin.slice_loader import SliceLoader
from weightsync._vllm.backend import Backend

RANK, ROOT = int(sys.argv[1]), Path(sys.argv[2])
# Layers look these operators up as they are built. No forward pass runs here.
ACTIVATIONS = "gelu_new", "gelu_fast", "gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"


def cold_start(folder):
    config = EngineArgs(
        str(folder),
        dtype="float32",
        tensor_parallel_size=2,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=16,
        model_impl="vllm",
        weight_transfer_config={"backend": "weightsync"},
    ).create_engine_config()
    with set_current_vllm_config(config):
        return config, get_model(vllm_config=config)


def sync(trainer, backend, name):
    def load(step):
        backend.weights.take_staged()
        with set_current_vllm_config(backend.vllm_config):
            backend.start_weight_update()
            backend.update_weights({})
            backend.finish_weight_update()

    loader = SliceLoader(backend._worker.plan, backend.weights, None)
    sweeping.sync(trainer, loader, load, f"{ROOT}/{name}")


def check(case):
    kind, _, variant = case.partition("+")
    folders = ROOT / case / "start", ROOT / case / "trained"
    width = 32 if variant == "padded" else 64  # vLLM pads narrow experts on a CPU
    small.SIZE_OF |= {name: width for name in small.SIZE_OF if name.endswith("intermediate_size")}
    with on_both("not built"):
        # vLLM would start a process to inspect a class that it has not imported.
        name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
        trainer = sweeping.save_two(small.build(kind), folders)
    with on_both("not built"):
        config, model = cold_start(folders[0])
        expected = dict(cold_start(folders[1])[1].named_parameters())
    with on_both("does not start"):
        before = {name: each.clone() for name, each in model.named_parameters()}
        backend = Backend(config.weight_transfer_config, config, torch.device("cpu"), model)
    with on_both("wrong"):
        assert_equal(dict(model.named_parameters()), before)
    with on_both("refused"):
        sync(trainer, backend, case)
    with on_both("wrong"):
        assert_equal(dict(model.named_parameters()), expected)
    return f"right by tracing: {why}" if (why := backend._why_no_load_plan) else "right"


def main():
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(2, RANK, f"file://{ROOT}/store", RANK, "gloo")
        distributed.initialize_model_parallel(2)
    for activation in ACTIVATIONS:
        setattr(torch.ops._C, activation, None)
    known = ModelRegistry.get_supported_archs()
    shared = [kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in known]
    sweeping.check_each(sys.argv[3:] or ["mixtral+padded", *shared], check, ROOT)


if __name__ == "__main__":
    main()
