"""Publishes every causal language model that transformers can build small, with LoRA on it.

The unmerged trainer's logits are the oracle for the engine's and the checkpoint's, and
save_pretrained for the names and bytes. Each is also saved in FP8, and loaded.
Arguments pick model types.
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

import small
import weightsync

LEAST_SHARE = 0.95


def with_lora(model):
    """On each plain linear layer that the forward pass calls, as only those can be trained."""
    called, head = set(), model.get_output_embeddings()
    hooks = [
        layer.register_forward_hook(lambda *_, name=name: called.add(name))
        for name, layer in model.named_modules()
        if type(layer) in (torch.nn.Linear, hf.pytorch_utils.Conv1D) and layer is not head
        if not re.search(r"(mixer|mamba)\.out_proj$", name)  # which PEFT refuses
        if "lm_head" not in name
    ]
    small.logits_of(model)
    for hook in hooks:
        hook.remove()
    if not called:
        return model
    config = peft.LoraConfig(r=2, target_modules=sorted(called), init_lora_weights=False)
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
        except weightsync.Error as error:
            return "refused", str(error)
        except Exception:
            return "wrong", traceback.format_exc(limit=-2)
    return "right", ""


def main(kinds):
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    hf.logging.disable_progress_bar()
    counts = {check: collections.Counter() for check in (check_lora, check_fp8)}
    for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        build = small.build(kind)
        for check, own in counts.items():
            with contextlib.redirect_stderr(io.StringIO()):  # the loaders' progress bars
                outcome, detail = outcome_of(check, build)
            own[outcome] += 1
            if outcome != "right":
                print(f"{kind}, {check.__name__}: {outcome}. {detail}", flush=True)
    for check, own in counts.items():
        print(f"transformers {hf.__version__}, {check.__name__}: {dict(own)}")
    lora = counts[check_lora]
    is_enough = lora["right"] >= max(LEAST_SHARE * (lora.total() - lora["not built"]), 1)
    return int(not is_enough or any(own["wrong"] for own in counts.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
