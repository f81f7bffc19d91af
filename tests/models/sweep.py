"""Publishes every causal language model that transformers can build small.

Each engine answers a request before the publish. With LoRA, the unmerged trainer's logits are the
oracle for the engine's and the checkpoint's, and save_pretrained for the names and bytes. In bf16,
from_pretrained is. Each model is also saved in FP8, and each setting of its config is changed.
Arguments pick model types, and the checks lora, bf16, fp8 and settings.
"""

import collections
import contextlib
import copy
import io
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import settings
import small
import weightsync

LEAST_SHARE = 0.95


class NotBuilt(Exception):
    """transformers itself cannot run the model so."""


def with_lora(model):
    """On each plain linear layer, whether or not the forward pass calls it."""
    head = model.get_output_embeddings()
    targets = [
        name
        for name, layer in model.named_modules()
        if type(layer) in (torch.nn.Linear, hf.pytorch_utils.Conv1D) and layer is not head
        if not re.search(r"(mixer|mamba)\.out_proj$", name)  # which PEFT refuses
        if "lm_head" not in name
    ]
    if not targets:
        return model
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def tensors_in(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


def assert_same_logits(model, trainer):
    expected = small.logits_of(trainer)
    tolerance = 1e-3 * float(expected.abs().max())
    torch.testing.assert_close(small.logits_of(model), expected, rtol=0, atol=tolerance)


def assert_computes(model, trainer):
    """fp64 decides where fp32 fails, as some forward passes round by as much as the tolerance."""
    try:
        assert_same_logits(model, trainer)
    except AssertionError:
        assert_same_logits(copy.deepcopy(model).double(), copy.deepcopy(trainer).double())


def check_lora(build, folder):
    model, engine = with_lora(build(0)), build(1)
    expected = small.logits_of(model)
    assert not torch.allclose(small.logits_of(engine), expected)
    with (
        weightsync.Receiver(engine, listen="127.0.0.1:0") as receiver,
        weightsync.Publisher(model, engines=receiver.url, checkpoints=folder) as publisher,
    ):
        saved = publisher.publish(1, save=True).wait().checkpoint
    assert small.logits_of(model).equal(expected)
    assert_computes(engine, model)
    engine.save_pretrained(folder / "theirs")
    ours, theirs = tensors_in(saved), tensors_in(folder / "theirs")
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    assert all(ours[name].equal(theirs[name]) for name in ours)
    assert_computes(type(engine).from_pretrained(saved, dtype=torch.float32), model)


def check_bf16(build, folder):
    """From a trainer in fp32 and from one in bf16, to an engine, a checkpoint and full_tensors."""
    cls = type(build(0))

    def loaded(source, dtype=torch.bfloat16):
        return cls.from_pretrained(folder / source, dtype=dtype)

    try:
        for seed in (0, 1):
            build(seed).save_pretrained(folder / str(seed))
        loaded("0").save_pretrained(folder / "theirs")
        theirs = tensors_in(folder / "theirs")
        expected = small.logits_of(loaded("0"))
    except (RuntimeError, ValueError) as error:
        raise NotBuilt from error
    for model in (loaded("0", torch.float32), loaded("0")):
        engine = loaded("1")
        small.logits_of(engine)
        options = {"dtype": torch.bfloat16, "checkpoints": folder / str(model.dtype)}
        with (
            weightsync.Receiver(engine, listen=None) as receiver,
            weightsync.Publisher(model, engines=receiver, **options) as publisher,
        ):
            saved = publisher.publish(1, save=True).wait().checkpoint
        torch.testing.assert_close(small.logits_of(engine), expected, rtol=0, atol=0)
        for ours in (tensors_in(saved), dict(weightsync.full_tensors(model, dtype="bfloat16"))):
            torch.testing.assert_close({n: ours[n] for n in theirs}, theirs, rtol=0, atol=0)


def check_fp8(build, folder):
    """Weights are compared, as some small models are too sensitive for their logits to tell."""
    model = build(0)
    for scales in ("block", "channel"):
        options = {"checkpoints": folder / scales, "dtype": weightsync.Fp8(scales)}
        with weightsync.Publisher(model, **options) as publisher:
            saved = publisher.save(1).wait().checkpoint
        try:
            found, notes = type(model).from_pretrained(
                saved, dtype=torch.float32, output_loading_info=True
            )
            small.logits_of(found)  # at which compressed-tensors dequantises
        except (ValueError, NotImplementedError) as error:
            raise weightsync.Error(f"by transformers, as it loads: {error}") from error
        assert not notes["missing_keys"], notes
        small.logits_of(model)  # as RWKV rescales its weights at its first forward pass
        loaded = found.state_dict()
        for name, tensor in model.state_dict().items():
            assert (
                loaded[name].double() - tensor.double()
            ).norm() <= 0.06 * tensor.double().norm(), name


def outcome_of(check, build):
    if build is None:
        return "not built", ""
    with tempfile.TemporaryDirectory() as folder:
        try:
            check(build, Path(folder))
        except NotBuilt:
            return "not built", ""
        except weightsync.Error as error:
            return "refused", str(error)
        except Exception:
            return "wrong", traceback.format_exc(limit=-2)
    return "right", ""


def main(arguments):
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    hf.logging.disable_progress_bar()
    checks = {"lora": check_lora, "bf16": check_bf16, "fp8": check_fp8}
    names = [*checks, "settings"]
    counts = {name: collections.Counter() for name in names if name in arguments}
    counts = counts or {name: collections.Counter() for name in names}
    kinds = [each for each in arguments if each not in names]
    for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        build = small.build(kind)
        for name, own in counts.items():
            if name == "settings":
                with contextlib.suppress(weightsync.Error):  # the other checks report a refusal
                    own += settings.sweep(kind, build) if build else collections.Counter()
                continue
            with contextlib.redirect_stderr(io.StringIO()):  # the loaders' progress bars
                outcome, detail = outcome_of(checks[name], build)
            own[outcome] += 1
            if outcome != "right":
                print(f"{kind}, {name}: {outcome}. {detail}", flush=True)
    for name, own in counts.items():
        print(f"transformers {hf.__version__}, {name}: {dict(own)}")
    is_enough = all(
        own["right"] >= max(LEAST_SHARE * (own.total() - own["not built"]), 1)
        for name, own in counts.items()
        if name in ("lora", "bf16")
    )
    faults = sum(own["wrong"] + own["wrongly refused"] for own in counts.values())
    return int(not is_enough or faults > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
