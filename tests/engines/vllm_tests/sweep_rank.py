"""One of two tensor-parallel ranks, which sync each architecture that vLLM and transformers share.

There is no server, as most architectures need operators that a CPU lacks. Each rank has vLLM's own
model, and the plugin's plan and loader. It is also a rank of the trainer. The arguments are the
rank, a folder, and optionally the model types. Rank 0 writes the outcomes to the folder.
"""

import contextlib
import gc
import json
import sys
import types
import warnings
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import EngineArgs, ModelRegistry, distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from weightsync._vllm.slice_loader import SliceLoader

import small
import weightsync
from weightsync._vllm.backend import Backend

RANK, ROOT = int(sys.argv[1]), Path(sys.argv[2])
# Layers look these operators up as they are built. No forward pass runs here.
ACTIVATIONS = "gelu_new", "gelu_fast", "gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"


class Outcome(Exception):
    pass


@contextlib.contextmanager
def on_both(outcome):
    """A failure on either rank ends the architecture on both."""
    failures = [None, None]
    try:
        yield
        failure = None
    except Exception as error:
        failure = f"{outcome}: {type(error).__name__}: {error}"[:400]
    dist.all_gather_object(failures, failure)
    if any(failures):
        raise Outcome(failures[0] or failures[1])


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


def reload(backend, version):
    backend.weights.current = version
    with set_current_vllm_config(backend.vllm_config):
        backend.start_weight_update()
        backend.update_weights({})
        backend.finish_weight_update()


def reload_whole(backend, folder):
    """With no plan, vLLM's loader gets whole tensors."""
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    reload(backend, types.SimpleNamespace(load_into=lambda it: it.load_weights(stored.items())))


def sync(trainer, backend, name):
    def load(step):
        reload(backend, backend.weights.staged)

    loader = SliceLoader(backend._plan, backend.weights, None)
    workers = weightsync.Workers(RANK, 2, name=f"{ROOT}/{name}")
    with (
        weightsync.Receiver(
            loader, listen="127.0.0.1:0", workers=workers, on_commit=load
        ) as engine,
        weightsync.Publisher(trainer, engines=engine.url) as publisher,
    ):
        publisher.publish(1).wait()


def save(model, folder):
    if any("e_score_correction_bias" in name for name in model.state_dict()):
        model.config.topk_method = "noaux_tc"  # DeepSeek's checkpoints have it, and vLLM needs it
    model.save_pretrained(folder)


def check(case):
    kind, _, variant = case.partition("+")
    folders = ROOT / case / "start", ROOT / case / "trained"
    width = 32 if variant == "padded" else 64  # vLLM pads narrow experts on a CPU
    small.SIZE_OF |= {name: width for name in small.SIZE_OF if name.endswith("intermediate_size")}
    with on_both("not built"):
        # vLLM would start a process to inspect a class that it has not imported.
        name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
        build = small.build(kind)
        trainer = build(1)
        for parameter in trainer.parameters():  # norms and biases start out alike
            parameter.data += torch.randn_like(parameter) * 0.1
        for model, folder in zip((build(0), trainer), folders, strict=True):
            save(model, folder)
    with on_both("not built"):
        config, model = cold_start(folders[0])
        expected = dict(cold_start(folders[1])[1].named_parameters())
    with on_both("does not start"):
        before = {name: each.clone() for name, each in model.named_parameters()}
        backend = Backend(config.weight_transfer_config, config, torch.device("cpu"), model)
    with on_both("wrong"):
        assert_equal(model, before)
    with on_both("refused"):
        if backend._plan:
            sync(trainer, backend, case)
        for folder in () if backend._plan else folders:
            reload_whole(backend, folder)
    with on_both("wrong"):
        assert_equal(model, expected)
    return "right" if backend._plan else f"right with no plan: {backend._why_no_plan}"


def assert_equal(model, expected):
    found = dict(model.named_parameters())
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert torch.equal(bits(found[name]), bits(value)), name


def bits(tensor):
    return tensor.data.contiguous().view(-1).view(torch.uint8)


def main():
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    hf.logging.disable_progress_bar()
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(2, RANK, f"file://{ROOT}/store", RANK, "gloo")
        distributed.initialize_model_parallel(2)
    for activation in ACTIVATIONS:
        setattr(torch.ops._C, activation, None)
    known = ModelRegistry.get_supported_archs()
    shared = [kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in known]
    outcomes = {}
    for kind in sys.argv[3:] or ["mixtral+padded", *shared]:
        try:
            outcomes[kind] = check(kind)
        except Outcome as outcome:
            outcomes[kind] = str(outcome)
        gc.collect()
        if RANK == 0:
            (ROOT / "outcomes.json").write_text(json.dumps(outcomes, indent=0))


if __name__ == "__main__":
    main()
