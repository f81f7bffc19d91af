"""Changes each setting of each small model's config in turn, and publishes to an unchanged engine.

transformers says whether the change moves the logits: a model is built from the changed config, and
given the same weights. A change that moves them must be refused. In the common families, a change
that leaves them as they are must not be.
"""

import collections
import contextlib
import copy

import torch
import transformers as hf
from transformers.initialization import no_init_weights

import weightsync

COMMON = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi3",
    "deepseek_v3",
    "gpt_oss",
    "gpt2",
    "olmo2",
]
# Longer than the windows and lengths that the changes give, and with the ids of special tokens.
TOKENS = torch.arange(24)[None]
SHORT = 8
# This changes the logits under flash attention alone, which needs a GPU.
UNSEEN = [("gemma2", "use_bidirectional_attention")]
ROPES = [
    {"rope_theta": 7.0},
    {"partial_rotary_factor": 0.5},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": SHORT},
]


def other_values(name, value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [SHORT] if value > 128 else [value + 1, value // 2]
    if isinstance(value, float):
        return [0.3 if value < 0.1 else value / 100]
    if isinstance(value, str):
        return ["relu" if value != "relu" else "gelu"]
    if value is None:
        return [2, 0.5, True]
    if name == "rope_parameters" and any(isinstance(each, dict) for each in value.values()):
        return [value | {key: (value[key] or {}) | rope} for key in value for rope in ROPES]
    if name == "rope_parameters":
        return [value | rope for rope in ROPES]
    if isinstance(value, list | tuple):
        return [list(value[::-1]), list(value[:1]) * len(value)]
    return []


def changes_of(config):
    """Each is the setting's path, its new value, and the settings for a config that has it."""
    settings = config.to_dict()
    for name, value in settings.items():
        part = vars(config).get(name)
        if isinstance(part, hf.PreTrainedConfig) and name == "text_config":
            for path, new, inner in changes_of(part):
                yield f"{name}.{path}", new, settings | {name: inner}
        elif name not in ("model_type", "dtype") and not isinstance(part, hf.PreTrainedConfig):
            for new in other_values(name, value):
                if new != value:
                    yield name, new, settings | {name: new}


@torch.no_grad()
def logits_of(model):
    torch.manual_seed(0)
    return model(input_ids=TOKENS, use_cache=False, return_dict=True).logits


def shapes_of(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def rebuilt(model, shapes, settings):
    """The changed config, and its logits with the model's weights. None if there are none."""
    with contextlib.suppress(Exception):
        config = type(model.config).from_dict(copy.deepcopy(settings))
        with torch.device("meta"):
            if shapes_of(type(model)(copy.deepcopy(config))) != shapes:
                return None  # which is refused by its shapes
        with no_init_weights():
            changed = type(model)(config).eval()
        changed.load_state_dict(model.state_dict())  # no_init_weights has left it untied
        return config, logits_of(changed)
    return None


def with_a_short_window(model):
    text = model.config.get_text_config()
    if isinstance(vars(text).get("sliding_window"), int) and text.sliding_window > SHORT:
        text.sliding_window = SHORT
        return type(model)(model.config).eval()
    return model


def sweep(kind, build):
    """Counts the outcomes, and prints those that are faults."""
    model, counts = with_a_short_window(build(0)), collections.Counter()
    for parameter in model.parameters():  # large enough for each setting to show
        parameter.data.add_(torch.randn_like(parameter) * 0.3)
    try:
        expected, own = logits_of(copy.deepcopy(model)), model.config
    except Exception:
        return counts
    with (
        weightsync.Receiver(with_a_short_window(build(1)), listen=None) as receiver,
        weightsync.Publisher(model, engines=receiver) as publisher,
    ):
        shapes = shapes_of(model)
        for path, value, settings in changes_of(own):
            if not (found := rebuilt(model, shapes, settings)):
                continue
            model.config, logits = found
            try:
                publisher.explain()
                is_refused = False
            except weightsync.Mismatch:
                is_refused = True
            model.config = own
            is_same = logits.shape == expected.shape and torch.allclose(
                logits, expected, rtol=0, atol=1e-5 * float(expected.abs().max()), equal_nan=True
            )
            is_common = kind in COMMON and (kind, path) not in UNSEEN
            outcome = {
                (True, False): "right",
                (False, True): "refused",
                (False, False): "wrong",
                (True, True): "wrongly refused" if is_common else "refused, though equal",
            }[is_same, is_refused]
            counts[outcome] += 1
            if outcome.startswith("wrong"):
                print(f"{kind}, {path}={value}: {outcome}", flush=True)
    assert counts["refused"] or kind not in COMMON, f"no change of {kind} has moved its logits"
    return counts
