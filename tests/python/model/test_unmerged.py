"""merge=False, against PEFT's forward pass and what it loads."""

import functools
import warnings

import peft
import pytest
import torch
import torch.distributed as dist

import outside
import ranks
import weightsync
from architectures import assert_computes, build, logits_of
from lora_models import ALL, ATTENTION, TRAINERS, trained
from wrappings import fsdp1, fsdp2

ADAPTERS = {name: each for name, each in TRAINERS.items() if len(each) == 2} | {
    "saved_head": ("llava", ATTENTION | {"modules_to_save": ["lm_head"]}),
    "adapted_biases": ("llama", ATTENTION | {"bias": "lora_only"}),
}


def fresh(architecture, settings, seed=0):
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 7} | settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return peft.get_peft_model(build(architecture, seed), config).eval()


def reloaded(architecture, checkpoint):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(build(architecture), checkpoint)


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_engine_and_the_saved_adapter_compute_what_the_trainer_does(
    name, receive, publish_to, tmp_path
):
    architecture = ADAPTERS[name][0]
    model, engine = trained(*ADAPTERS[name]), fresh(*ADAPTERS[name])
    publisher = publish_to(model, receive(engine), merge=False, checkpoints=tmp_path)
    report = publisher.publish(1, save=True).wait()
    trainable = {p.data_ptr(): p.nbytes for p in model.parameters() if p.requires_grad}
    tied_twice = 2 if name == "tied_embeddings" else 1
    assert report.bytes_sent <= tied_twice * sum(trainable.values())
    for found in (engine, reloaded(architecture, report.checkpoint)):
        assert_computes(found, architecture, logits_of(model, architecture))


def test_every_way_in_leaves_the_base_where_it_is(transport, receive, publish_to):
    model = trained("llama", ALL)
    for swap in ("copy", "in_place"):
        engine = fresh("llama", ALL).bfloat16()
        head = engine.base_model.model.lm_head.weight
        address, receiver = head.data_ptr(), receive(engine, swap=swap)
        publish_to(model, receiver, merge=False, transport=transport).publish(1).wait()
        assert all(
            map(torch.equal, (p.bfloat16() for p in model.parameters()), engine.parameters())
        )
        assert head.data_ptr() == address
        assert outside.run("verify", receiver.url).returncode == 0


@pytest.mark.parametrize("swap", ["copy", "in_place"])
def test_the_adapter_counts_once_whatever_came_before(swap, receive, publish_to):
    model, engine = trained("llama", ALL), fresh("llama", ALL)
    receiver, expected = receive(engine, swap=swap), logits_of(model, "llama")
    publish_to(model, receiver).publish(1).wait()
    with pytest.raises(weightsync.Mismatch, match=r"q_proj\.weight differs.*own base.*step 1"):
        publish_to(model, receiver, merge=False).publish(2).wait()
    with receiver.pin():
        assert_computes(engine, "llama", expected)

    publish_to(model, receiver, adapter=False).publish(3).wait()
    publish_to(model, receiver, merge=False).publish(4).wait()
    with pytest.raises(weightsync.Error, match="active LoRA adapter in the engine"):
        publish_to(model, receiver).publish(5).wait()
    with receiver.pin() as version:
        assert version == 4
        assert_computes(engine, "llama", expected)


def test_a_change_to_either_base_is_seen_at_the_next_version(receive, publish_to):
    model, engine = trained("llama", ALL), fresh("llama", ALL)
    publisher = publish_to(model, receive(engine), merge=False)
    publisher.publish(1).wait()
    engine.base_model.model.model.norm.weight.data[3] += 1
    with pytest.raises(weightsync.Mismatch, match=r"model\.norm\.weight differs"):
        publisher.publish(2).wait()
    model.base_model.model.model.norm.weight.data[3] += 1
    publisher.publish(3).wait()
    engine.merge_adapter()
    with pytest.raises(weightsync.Error, match="gained, lost or untied"):
        publisher.publish(4).wait()


@pytest.mark.parametrize(
    ("engine", "options", "cause"),
    [
        (lambda: fresh("llama", ALL, seed=1), {}, "does not hold the adapter's own base"),
        (lambda: fresh("llama", ALL | {"lora_alpha": 8}), {}, "lora_scale differs"),
        (lambda: fresh("llama", ALL | {"r": 4}), {}, r"lora_A\.weight is \[3, 16\]"),
        (lambda: fresh("llama", ALL | {"use_dora": True}), {}, "magnitude_vector .* in the engine"),
        (lambda: fresh("llama", ALL), {"swap": "flip"}, "a swap mode other than flip"),
        (lambda: build("llama"), {}, "needs an engine with one active LoRA adapter"),
    ],
)
def test_an_engine_that_would_compute_something_else_is_refused(
    engine, options, cause, receive, publish_to
):
    receiver = receive(engine(), **options)
    with pytest.raises(weightsync.Mismatch, match=cause):
        publish_to(trained("llama", ALL), receiver, merge=False).publish(1).wait()
    assert receiver.version is None


def test_it_takes_one_adapter_that_is_not_merged(tmp_path):
    model = trained("llama", ALL, ATTENTION)
    for trainer, choice in ((model, None), (model, False), (build("llama"), None)):
        with pytest.raises(weightsync.Error, match="needs a PEFT model with one adapter"):
            weightsync.Publisher(trainer, merge=False, adapter=choice)
    with weightsync.Publisher(model, merge=False, adapter="1", checkpoints=tmp_path) as publisher:
        saved = publisher.save(1).wait().checkpoint
        assert publisher.save(1).wait().checkpoint == saved
    model.set_adapter("1")
    assert_computes(reloaded("llama", saved), "llama", logits_of(model, "llama"))
    assert "intact, step 1" in outside.run("verify", saved).stdout
    with outside.dead_engine(accepts=False) as url:
        assert "holds an adapter" in outside.run("push", saved, url).stderr
    model.merge_adapter()
    with pytest.raises(weightsync.Error, match="needs a PEFT model with one adapter"):
        weightsync.Publisher(model, merge=False)


def test_a_saved_adapter_has_the_ranks_and_scales_of_the_live_one(publish_to, tmp_path):
    overlapping = {"v_proj": 5, r"0\.self_attn\.v_proj": 2}  # which saving would put first
    model = trained("llama", ALL | {"use_rslora": True, "rank_pattern": overlapping})
    model.base_model.model.model.layers[1].mlp.up_proj.set_scale("0", 3)
    saved = publish_to(model, merge=False, checkpoints=tmp_path).save(1).wait().checkpoint
    assert_computes(reloaded("llama", saved), "llama", logits_of(model, "llama"))


def test_a_saved_adapter_counts_its_names_from_the_module_that_peft_wraps(publish_to, tmp_path):
    model = trained("llama", ALL)
    holder = torch.nn.ModuleDict({"policy": model, "reference": trained("llama", ATTENTION)})
    options = {"merge": False, "checkpoints": tmp_path}
    with pytest.raises(weightsync.CheckpointError, match="policy and reference both have adapters"):
        publish_to(holder, **options).save(1).wait()
    holder["value"] = torch.nn.Linear(16, 1)
    saved = publish_to(holder, skip="^reference", **options).save(1).wait().checkpoint
    assert_computes(reloaded("llama", saved), "llama", logits_of(model, "llama"))

    def held():
        return torch.nn.ModuleDict({"net": build("llama")})

    around = peft.get_peft_model(held(), peft.LoraConfig(**ATTENTION, init_lora_weights=False))
    saved = (
        publish_to(around, merge=False, checkpoints=tmp_path / "around").save(2).wait().checkpoint
    )
    found = peft.PeftModel.from_pretrained(held(), saved)
    assert_computes(found.net, "llama", logits_of(around.net, "llama"))


@pytest.mark.parametrize(
    "settings",
    [
        ATTENTION,
        {"target_modules": ["embed_tokens"]},
        ATTENTION | {"trainable_token_indices": [70]},
    ],
)
def test_embeddings_that_were_resized_go_with_the_adapter(settings, receive, publish_to, tmp_path):
    def resized(seed):
        base = type(build("llama")).from_pretrained(tmp_path)
        torch.manual_seed(seed)
        base.resize_token_embeddings(72, mean_resizing=False)
        return base

    build("llama").save_pretrained(tmp_path)
    config = peft.LoraConfig(**settings, init_lora_weights=False)
    model, engine = (peft.get_peft_model(resized(seed), config) for seed in (1, 2))
    publisher = publish_to(model, receive(engine), merge=False, checkpoints=tmp_path)
    saved = publisher.publish(1, save=True).wait().checkpoint
    for found in (engine, peft.PeftModel.from_pretrained(resized(3), saved)):
        assert_computes(found, "llama", logits_of(model, "llama"))


def test_an_adapter_is_never_saved_in_fp8(publish_to, tmp_path):
    model = trained("llama", {"target_modules": ["q_proj"], "modules_to_save": ["o_proj"]})
    publisher = publish_to(model, merge=False, checkpoints=tmp_path, dtype=weightsync.Fp8())
    with pytest.raises(weightsync.CheckpointError, match=r"o_proj\.weight .* in FP8"):
        publisher.save(1).wait()


def check_sharded(wrap, folder):
    model, engine = trained(*ADAPTERS["saved_head"]), fresh(*ADAPTERS["saved_head"])
    expected = logits_of(model, "llava")
    with (
        ranks.engine_on_rank_0(engine) as url,
        weightsync.Publisher(
            wrap(model), engines=url, merge=False, checkpoints=folder
        ) as publisher,
    ):
        saved = publisher.publish(1, save=True).wait().checkpoint
    if dist.get_rank() == 0:
        assert_computes(engine, "llava", expected)
        assert_computes(reloaded("llava", saved), "llava", expected)


WRAPS = {"fsdp1": fsdp1, "flat": functools.partial(fsdp1, use_orig_params=False), "fsdp2": fsdp2}
CASES = {f"unmerged-{name}": functools.partial(check_sharded, each) for name, each in WRAPS.items()}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_sharded(case):
    ranks.assert_passes(__name__, 3, case)
