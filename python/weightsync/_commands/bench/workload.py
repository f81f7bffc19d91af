"""The benchmark's model: SmolLM2-135M's shape, with random weights."""

import dataclasses
import functools
import warnings
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

RANKS = 2


@dataclasses.dataclass(frozen=True)
class Case:
    fsdp: int
    lora: bool
    dora: bool = False
    nf4: bool = False
    fp8: bool = False
    merge: bool = True

    def __str__(self) -> str:
        return f"FSDP{self.fsdp}{', LoRA r=16' if self.lora else ''}"


CASES = [Case(fsdp, lora) for lora in (False, True) for fsdp in (1, 2)]


def llama(tiny: bool, dtype: torch.dtype) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=512 if tiny else 49152,
        hidden_size=72 if tiny else 576,
        intermediate_size=192 if tiny else 1536,
        num_hidden_layers=2 if tiny else 30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def with_lora(model: Any, case: Case) -> Any:
    lora = peft.LoraConfig(
        r=16, target_modules="all-linear", init_lora_weights=False, use_dora=case.dora
    )
    return peft.get_peft_model(model, lora)


def _in_nf4(model: Any) -> Any:
    """Quantises to NF4. FSDP needs the codes stored in the dtype of the other parameters."""
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage=torch.float32,
    )
    transformers.logging.disable_progress_bar()
    return type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=model.state_dict(),
        quantization_config=nf4,
        device_map="cpu",
    )


def sharded(case: Case, tiny: bool) -> Any:
    model = llama(tiny, torch.float32)
    if case.nf4:
        model = _in_nf4(model)
    layers = list(model.model.layers)
    if case.lora:
        model = with_lora(model, case)
    if case.fsdp == 1:
        warnings.filterwarnings("ignore", ".* has both parameters with requires_grad")
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([type(layers[0])]),
            use_orig_params=True,
            device_id=torch.device("cpu"),
        )
    return fsdp2(model, layers)


def fsdp2(model: Any, layers: list[Any]) -> Any:
    shard = functools.partial(fully_shard, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    for layer in layers:
        shard(layer)
    return shard(model)


def is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether the tensors are equal to within one bf16 rounding."""
    return torch.allclose(found, expected, rtol=2**-7, atol=1e-5)
