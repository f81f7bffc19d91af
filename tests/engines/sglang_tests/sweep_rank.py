"""One of two tensor-parallel ranks, which sync the architectures of SGLang and transformers.

There is no server, as most architectures need kernels that a CPU lacks. Each rank has SGLang's own
model, loader and weight updater, and the plugin's plan. It is also a rank of the trainer. The
arguments are the rank, a folder, and optionally the cases.
"""

import sys
import types
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.model_execution import (
    ModelRole,
    model_role_scope,
    resolve_model_execution_configs,
)
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.quantization import fp8
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import small
import sweeping
import weightsync
from sweeping import assert_equal, on_both
from weightsync._plugin.slice_loader import SliceLoader
from weightsync._plugin.weight_state import WeightState
from weightsync._sglang import backend, planning

RANK, ROOT = int(sys.argv[1]), Path(sys.argv[2])
ON_THE_HUB = {"moe_layer_freq": 1, "scoring_func": "sigmoid", "first_k_dense_replace": 1}
ON_THE_HUB |= {"hidden_act": "gelu_pytorch_tanh", "full_attention_interval": 4}


def configure(folder, **options):
    attention = "torch_native" if "lfm2" in str(folder) else "triton"  # which never runs here
    options |= {"device": "cpu", "tp_size": 2, "attention_backend": attention}
    options |= {"skip_tokenizer_init": True, "disable_radix_cache": True}
    dtype = "bfloat16" if ".fp8" in str(folder) else "float32"
    settings = ServerArgs(model_path=str(folder), dtype=dtype, **options)
    ranks = runtime_context.SpawnRanks(world_rank=RANK, dp_rank=None, gpu_id=RANK)
    runtime_context.publish(settings, role="scheduler", ranks=ranks)
    if not torch.distributed.is_initialized():
        bootstrap.init_parallel_runtime(server_args=settings, device="cpu", dist_port=0)
    initialize_moe_config()
    return settings


def cold_start(folder, has_draft=False):
    """Returns the main model's runner, and the draft's."""
    drafting = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(folder)}
    settings = configure(folder, **drafting if has_draft else {})
    roles = list(ModelRole)[: 1 + has_draft]
    configs = {
        role: ModelConfig.from_server_args(settings, is_draft_model=bool(i))
        for i, role in enumerate(roles)
    }
    bootstrap.init_layer_runtime(model_config=configs[roles[0]])
    runtime_context.install_model_execution_configs(resolve_model_execution_configs(configs))
    planning._traces.clear()
    main, *drafts = runners = [runner_of(*each) for each in configs.items()]
    for draft in drafts:  # as SGLang's EAGLE worker does
        draft.model.set_embed_and_head(*main.model.get_embed_and_head())
    return runners


def runner_of(role, config):
    """Has what the plugin uses of SGLang's ModelRunner."""
    loader = DefaultModelLoader(LoadConfig())
    with model_role_scope(role):
        model = loader.load_model(model_config=config, device_config=DeviceConfig("cpu"))
    unused = "custom_weight_loaders update_model_fields recapture_cuda_graph get_model_runner"
    updater = WeightUpdater(
        **dict.fromkeys(unused.split()),
        tp_rank=RANK,
        gpu_id=RANK,
        device="cpu",
        model_config=config,
        get_model=lambda: model,
        weight_scope=lambda: model_role_scope(role),
    )
    return types.SimpleNamespace(
        model=model, model_config=config, loader=loader, device="cpu", weight_updater=updater
    )


def tensors_of(runners):
    """Includes what SGLang derives from the weights, such as DeepSeek's w_kc."""
    return {
        f"{i}.{prefix}.{name}": value.data.clone()
        for i, runner in enumerate(runners)
        for prefix, module in runner.model.named_modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if torch.is_tensor(value)
    }


def with_draft(build):
    """Its last layer becomes the draft, with the further tensors of a DeepSeek checkpoint."""

    def built(seed):
        model = build(seed)
        model.config.num_nextn_predict_layers, width = 1, model.config.hidden_size
        draft = model.model.layers[-1]
        draft.enorm, draft.hnorm = torch.nn.RMSNorm(width), torch.nn.RMSNorm(width)
        draft.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        draft.shared_head = torch.nn.ModuleDict({"norm": torch.nn.RMSNorm(width)})
        model.config.num_hidden_layers -= 1
        return model

    return built


def as_on_the_hub(build):
    """Adds settings that real checkpoints have and SGLang reads, but transformers does not need."""

    def built(seed):
        config = (model := build(seed)).config
        for name, value in ON_THE_HUB.items():
            vars(config).setdefault(name, value)
        if config.model_type.startswith(("deepseek", "glm4_moe_lite")):
            scaling = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
            config.rope_parameters |= scaling
            config.max_position_embeddings = 128
        return model

    return built


def save(kind, variant, folders):
    """Returns the trainer."""
    sizes = {name: 64 for name in small.SIZE_OF if name.endswith("intermediate_size")}
    if variant == "fp8":  # each rank holds whole blocks
        sizes = dict.fromkeys([*sizes, "hidden_size"], 256) | {"head_dim": 128}
    with mock.patch.dict(small.SIZE_OF, sizes):
        build = as_on_the_hub(small.build(kind))
        trainer = sweeping.save_two(with_draft(build) if variant == "draft" else build, folders)
    torch.distributed.barrier()
    for i, folder in enumerate(folders if variant == "fp8" else ()):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        stored = weightsync.Checkpoints(folder.with_suffix(".fp8"), dtype=weightsync.Fp8("block"))
        with weightsync.Publisher(model, checkpoints=stored) as publisher:
            folders[i] = Path(publisher.save(0).wait().checkpoint)
    if variant == "draft":
        return safetensors.torch.load_file(folders[1] / "model.safetensors")
    return trainer


def check(case):
    kind, _, variant = case.partition("+")
    folders = [ROOT / case / "start", ROOT / case / "trained"]
    with on_both("not built"):
        trainer = save(kind, variant, folders)
    with on_both("not built"), mock.patch.object(planning, "trace"):
        expected, first = (
            tensors_of(cold_start(each, variant == "draft")) for each in folders[::-1]
        )
        unloaded = [name for name, each in first.items() if "weight" in name and each.isnan().all()]
        assert not unloaded, f"SGLang's loader passes over {unloaded[0]}"
    with on_both("does not start"):
        main, *drafts = runners = cold_start(folders[0], variant == "draft")
    with on_both("changed by tracing"):
        assert_equal(tensors_of(runners), first)
    with on_both("refused"):
        plan, weights = planning.plan_for(main, drafts).plan, WeightState("SGLang", "")
    with on_both("fails"):

        def load(step):
            backend.update(main, plan.main.placement, weights.staged.load_into)
            for draft in drafts:
                backend.update(draft, plan.draft.placement, weights.staged.load_draft_into)

        for turn in (1, 2):  # post-processing must give the same again
            loader = SliceLoader(plan, weights, None)
            sweeping.sync(trainer, loader, load, f"{ROOT}/{case}/{turn}")
    with on_both("wrong"):
        found = tensors_of(runners)
        assert_equal(found, expected)
    trace = plan.main.placement._trace
    held = sum(each.nbytes for runner in runners for each in runner.model.parameters())
    way = "right" if trace.direct else "right through the loader"
    return f"{way}: {len(trace.fed or ())} fed, {sum(plan.sizes()) / held:.2f} of its parameters"


def main():
    load_plugins()
    torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty then gives NaN
    torch.cuda.synchronize = torch.cpu.synchronize  # which a draft calls, whatever its device
    fp8._is_cpu = False  # its CPU branch needs AMX, so this runs the post-processing of a GPU
    small.build("llama")(0).save_pretrained(ROOT / f"first-{RANK}")
    configure(ROOT / f"first-{RANK}")
    known = ModelRegistry.get_supported_archs()
    shared = [kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in known]
    variants = ["deepseek_v3+draft", "glm4_moe+draft", "qwen3+fp8", "qwen3_moe+fp8"]
    sweeping.check_each(sys.argv[3:] or [*variants, *shared], check, ROOT)


if __name__ == "__main__":
    main()
