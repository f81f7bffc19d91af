"""Resuming in one process. test_resume_across_ranks.py has the wrappings."""

import collections
import copy
import dataclasses
import functools
import json
import os
import pathlib
import random
import shutil
import subprocess
import sys
import time

import accelerate
import bitsandbytes as bnb
import hypothesis
import lightning
import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchmetrics
import transformers
from hypothesis import strategies as st

import architectures
import models
import outside
import weightsync
from reference import assert_same, frozen
from runs import BUILDS, Run, flip_a_bit, names_in
from weightsync._checkpoints.state import values

OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, amsgrad=True, lr=torch.tensor(0.01)),
    "fused": functools.partial(torch.optim.Adam, fused=True),
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
    "nadam": torch.optim.NAdam,
    "adafactor": torch.optim.Adafactor,
    "8-bit": functools.partial(bnb.optim.AdamW8bit, min_8bit_size=256),
}


@pytest.mark.parametrize("snapshot", [True, False])
@pytest.mark.parametrize("build", BUILDS)
def test_a_run_goes_on_bit_for_bit(tmp_path, build, snapshot):
    first = Run(BUILDS[build](0))
    assert first.resume(tmp_path / "run") is first.resume(tmp_path) is None
    first.train(2)
    with weightsync.Publisher(first.model, checkpoints=tmp_path, snapshot=snapshot) as publisher:
        publisher.publish(2, save=True, state=first.state)
        losses = first.train(3)  # while the save is under way
    second = Run(BUILDS[build](1), seed=1)
    assert second.resume(tmp_path) == 2
    assert second.train(3) == losses
    assert second.state["seen"] == first.state["seen"]
    assert_same(second.local_tensors(), first.local_tensors())
    assert_same(second.model, first.model)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_kind_of_optimizer_goes_on_bit_for_bit(tmp_path, kind):
    def in_two_groups(model):
        weights = [[p for p in model.parameters() if p.dim() == n] for n in (1, 2)]
        return OPTIMIZERS[kind](
            [{"params": weights[0], "weight_decay": 0.3}, {"params": weights[1]}]
        )

    first = Run(models.llama(), optimizer=in_two_groups)
    first.train(2)
    first.save(tmp_path, 2)
    losses = first.train(3)
    second = Run(models.llama(1), optimizer=in_two_groups)
    second.train(1)
    second._batches = None
    second.resume(tmp_path)
    assert second.train(3) == losses
    assert_same(second.local_tensors(), first.local_tensors())


def test_saving_changes_nothing_even_before_the_first_step(tmp_path):
    expected = Run(BUILDS["full"](0)).train(3)
    run = Run(BUILDS["full"](0))
    run.save(tmp_path, 0)
    assert not run.optimizer.state
    assert run.train(3) == expected
    run = Run(BUILDS["full"](1), seed=1)
    assert run.resume(tmp_path) == 0
    assert run.train(3) == expected


def others(seed):
    torch.manual_seed(seed)
    head, alpha = torch.nn.Linear(2, 2).bfloat16(), torch.nn.Parameter(torch.randn(()))
    optimizer = torch.optim.Adam([*head.parameters(), alpha])
    for parameter in head.parameters():  # in more precision than the parameter has
        optimizer.state[parameter] = {"exp_avg": torch.randn(parameter.shape)}
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (seed + 3))
    sources = [torch.Generator().manual_seed(seed), random.Random(seed)]
    sources += [numpy.random.default_rng(seed), numpy.random.RandomState(seed)]
    state = {"head": head, "alpha": alpha, "more": {"optimizers": [optimizer], "n": seed}}
    return state | {"scaler": scaler, "sources": sources, "mean": torch.full((2,), seed / 3)}


def test_other_modules_tensors_generators_and_a_scaler_are_restored_in_place(publish_to, tmp_path):
    def seen(state):
        a, b, c, d = state["sources"]
        moments = state["more"]["optimizers"][0].state[state["head"].weight]
        tensors = state["head"].state_dict() | moments | {k: state[k] for k in ("alpha", "mean")}
        numbers = torch.rand(1, generator=a).item(), b.random(), c.random(), d.rand()
        return tensors, (*numbers, state["scaler"].get_scale(), state["more"]["n"])

    saved, state = others(0), others(1)
    publish_to(models.llama(), checkpoints=tmp_path).save(1, state=saved).wait()
    same = dict(state)
    weightsync.resume(tmp_path, models.llama(), state=state)
    assert all(state[key] is same[key] for key in same)
    found, expected = seen(state), seen(saved)
    assert_same(found[0], expected[0])
    assert found[1] == expected[1]


KEYS = st.text(max_size=3) | st.integers() | st.sampled_from(["$tuple", None, (1, "a")])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS, inner)
        | st.dictionaries(KEYS, inner).map(collections.OrderedDict)
        | st.lists(inner, max_size=3).map(lambda items: collections.deque(items, 3))
        | st.lists(KEYS).map(collections.Counter)
        | st.sampled_from(
            [{1}, pathlib.Path("é"), torch.bfloat16, torch.Size([2]), numpy.float32(3)]
        )
    ),
    max_leaves=8,
)


@hypothesis.given(VALUES)
def test_a_value_comes_back_from_strict_json_as_it_was(value):
    text = json.dumps(values.Encoder()(value, "it"), allow_nan=False)
    found = values.decode(json.loads(text), {})
    assert (repr(found), type(found)) == (repr(value), type(value))


def test_the_step_and_the_plain_values_are_read_with_no_model(publish_to, tmp_path):
    assert weightsync.peek(tmp_path) is None
    run = Run(models.llama())
    own = {"config": {"lr": 1e-5, "name": "ünï"}, "best": float("inf")}
    publisher = publish_to(run.model, checkpoints=tmp_path / "a rün")
    for step in (9, 100, 10):
        publisher.save(step, state=run.state | own, epoch=1.5, metrics={"loss": torch.tensor(2.0)})
    publisher.close()
    saved = weightsync.peek(tmp_path / "a rün")
    assert saved == weightsync.Saved(100, saved.path, own | {"seen": []}, 1.5, {"loss": 2.0})
    assert weightsync.peek(tmp_path / "a rün", name="step-9").step == 9
    assert run.resume(tmp_path / "a rün" / "step-10") == 10
    assert run.resume(tmp_path / "a rün" / "latest") == 100
    assert run.state["config"] == own["config"]


@pytest.fixture
def two_steps(tmp_path):
    """With the weights of step 1."""
    run = Run(BUILDS["lora"](0))
    with weightsync.Publisher(run.model, checkpoints=tmp_path / "run") as publisher:
        for step in (1, 2):
            weights = frozen(run.model)
            run.train(1)
            publisher.save(step, state=run.state | {"tensor": torch.ones(2)})
    return tmp_path / "run", weights


HARM = {
    "flipped": flip_a_bit,
    "flipped at the start": lambda path: flip_a_bit(path, 10),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "missing": pathlib.Path.unlink,
}


@pytest.mark.parametrize("harm", HARM)
def test_verify_names_any_damaged_file_and_resume_passes_over_it(two_steps, harm):
    folder, weights = two_steps
    files = [path for path in (folder / "step-2").rglob("*") if path.is_file()]
    assert len(files) == 12
    assert outside.run("verify", folder / "step-2").returncode == 0
    for path in files:
        whole = path.read_bytes()
        HARM[harm](path)
        done = outside.run("verify", folder / "step-2")
        assert (done.returncode, path.name in done.stdout + done.stderr) == (1, True), done
        is_edit = "config" in path.name or "index" in path.name
        run = Run(BUILDS["lora"](1))
        with pytest.warns(RuntimeWarning, match=path.name):
            assert run.resume(folder) == (2 if is_edit else 1)
        if not is_edit:
            assert_same(run.model, weights)
        path.write_bytes(whole)


def test_the_run_saves_past_a_damaged_checkpoint_which_is_set_aside(two_steps):
    folder, _ = two_steps
    flip_a_bit(folder / "step-2" / "resume" / "optimizer-0.safetensors")
    run = Run(BUILDS["lora"](1))
    with pytest.raises(weightsync.CheckpointError, match=r"step-2 is damaged: resume/optimizer"):
        run.resume(folder, name="step-2")
    with pytest.warns(RuntimeWarning, match="passing over step-2"):
        run.resume(folder)
    run.train(2)
    assert outside.run("verify", run.save(folder, 2)).returncode == 0
    assert names_in(folder) == ["latest", "step-1", "step-2", "step-2.set-aside"]


def test_a_folder_that_cannot_be_resumed_is_an_error_and_never_a_fresh_start(publish_to, tmp_path):
    model = models.llama()
    publish_to(model, checkpoints=tmp_path / "ours").save(1).wait()
    model.save_pretrained(tmp_path / "theirs" / "checkpoint-5")
    for folder in ("dcp", "nested/actor/step-5"):
        dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path / folder, no_dist=True)
    (tmp_path / "pickled").mkdir()
    torch.save({}, tmp_path / "pickled" / "step-5.pt")
    for copy_of_ours in ("runs/first/step-1", "aside/step-1.set-aside"):
        shutil.copytree(tmp_path / "ours" / "step-1", tmp_path / copy_of_ours)
    (tmp_path / "unmounted").symlink_to(tmp_path / "disk")
    for name in ("step-1", "latest"):
        (tmp_path / f"lost-{name}").mkdir()
        (tmp_path / f"lost-{name}" / name).symlink_to(tmp_path / "disk")
    for folder, options, text in [
        (tmp_path / "lost-step-1", {}, "step-1 is a link to .*which does not exist"),
        (tmp_path / "lost-latest", {}, "latest is a link to .*which does not exist"),
        (tmp_path / "lost-latest" / "latest", {}, "latest is a link to .*which does not exist"),
        (tmp_path / "ours" / "step-9", {}, "step-9 does not exist, but .*ours is a run's folder"),
        (tmp_path / "ours", {}, "step-1 has no resume state.*weights_only"),
        (tmp_path / "ours", {"name": "step-2"}, "no checkpoint named 'step-2'. It has step-1"),
        (tmp_path / "theirs", {}, "checkpoint-5 is not a checkpoint of weightsync's"),
        (tmp_path / "none", {"weights_only": True}, "no checkpoint to take weights from"),
        (tmp_path / "dcp", {}, "embed_tokens.weight is not in the checkpoint"),
        (tmp_path / "nested", {}, "actor/step-5 is not a checkpoint of weightsync's"),
        (tmp_path / "pickled", {}, "holds step-5.pt"),
        (tmp_path / "runs", {}, r"no checkpoint of its own, but .*first/step-1 is one"),
        (tmp_path / "aside", {}, r"no checkpoint of its own, but .*set-aside is one"),
        (tmp_path / "unmounted" / "run", {}, "is a link to .*which does not exist"),
    ]:
        with pytest.raises(weightsync.Error, match=text):
            weightsync.resume(folder, model, **options)
    (tmp_path / "new" / "logs").mkdir(parents=True)
    (tmp_path / "new" / "logs" / "train.log").touch()
    assert weightsync.resume(tmp_path / "new", model) is None


def merged(model):
    model.merge_adapter()
    return model


MISFITS = {
    r"config.rms_norm_eps is 0.1": lambda: models.with_lora(models.llama(1, rms_norm_eps=0.1)),
    r"lora_alpha is 8, and was saved as 7": lambda: models.with_lora(models.llama(1), lora_alpha=8),
    r"merged_adapters is \['default'\]": lambda: merged(models.with_lora(models.llama(1))),
    r"has no model.layers.0.mlp.down_proj.lora_A": lambda: models.llama(1),
    r"is torch.bfloat16, and was saved as": lambda: models.with_lora(models.llama(1).bfloat16()),
    r"lm_head.lora_A.default.weight is not in": lambda: models.with_lora(
        models.llama(1), target_modules=".*(_proj|lm_head)"
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("text", MISFITS)
def test_a_model_that_does_not_fit_is_left_as_it_is_unless_loading_is_lenient(
    tmp_path, text, recwarn
):
    Run(models.with_lora(models.llama())).save(tmp_path, 1)
    model = MISFITS[text]()
    before = frozen(model)
    with pytest.raises(weightsync.Mismatch, match=text):
        weightsync.resume(tmp_path, model)
    assert_same(model, before)
    assert weightsync.resume(tmp_path, model, strict=False) == 1
    assert len(recwarn) > 0 or "bfloat16" in text
    embeddings = model.get_input_embeddings().weight
    assert torch.equal(embeddings, models.llama().lm_head.weight.to(embeddings.dtype))


def test_state_that_does_not_fit_is_named(publish_to, tmp_path):
    run = Run(models.llama())
    publisher = publish_to(run.model, checkpoints=tmp_path)
    stray = torch.optim.SGD(torch.nn.Linear(1, 3).parameters())
    for state, text in [
        ({"a": {"b": [print]}}, r"state\['a'\]\['b'\]\[0\] is a builtin.*without pickle"),
        ({"loader": torch.utils.data.DataLoader([1])}, "StatefulDataLoader"),
        ({"optimizer": stray}, "neither in the model nor in state"),
        ([run.optimizer], "must be a dict"),
    ]:
        with pytest.raises(weightsync.CheckpointError, match=text):
            publisher.save(1, state=state).wait()
    publisher.save(1, state=run.state).wait()
    parameters = list(run.model.parameters())
    for change, text in [
        ({"epoch": 0}, r"state\['epoch'\] was not saved"),
        ({"optimizer": torch.optim.SGD(parameters)}, "is a SGD, and was saved as a AdamW"),
        ({"optimizer": torch.optim.AdamW(parameters[:-1])}, "optimizer has no model.norm.weight"),
    ]:
        with pytest.raises(weightsync.Mismatch, match=text):
            weightsync.resume(tmp_path, run.model, state=run.state | change)
    with pytest.warns(RuntimeWarning, match="state lacks loader, optimizer, scheduler"):
        weightsync.resume(tmp_path, run.model, state={})


def test_an_optimizer_with_nan_never_displaces_the_last_good_checkpoint(publish_to, tmp_path):
    run = Run(models.llama())
    publisher = publish_to(run.model, checkpoints=weightsync.Checkpoints(tmp_path, keep_last=1))
    run.train(1)
    publisher.save(1, state=run.state)
    run.optimizer.state[run.model.model.norm.weight]["exp_avg"][-1] = torch.nan
    with pytest.raises(weightsync.NonFinite, match=r"model\.norm\.weight:exp_avg holds NaN"):
        publisher.save(2, state=run.state).wait()
    assert run.resume(tmp_path) == 1


@pytest.mark.parametrize("export", ["none", "adapter", "trainable"])
def test_a_warm_start_takes_the_weights_or_the_adapter_alone(publish_to, tmp_path, export):
    source = Run(models.with_lora(models.llama(), modules_to_save=["norm"]))
    source.train(2)
    checkpoints = weightsync.Checkpoints(tmp_path, export=export)
    state = source.state if export == "none" else None
    publish_to(source.model, checkpoints=checkpoints).save(2, state=state).wait()
    for base, weights_only in [(0, True), (1, "adapter")]:
        run = Run(models.with_lora(models.llama(base), modules_to_save=["norm"]))
        models.perturb(run.model)
        adapter = {n: p for n, p in source.model.named_parameters() if p.requires_grad}
        expected, random_state = frozen(run.model) | adapter, torch.get_rng_state()
        assert run.resume(tmp_path, weights_only=weights_only) == 2
        assert_same(run.model, expected)
        assert not run.optimizer.state and torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral", "llava"])
def test_a_warm_start_reads_a_merged_export_into_any_model(publish_to, tmp_path, architecture):
    source = models.with_lora(
        architectures.build(architecture), target_modules=["q_proj", "c_attn"]
    )
    publish_to(source, checkpoints=tmp_path).save(1, state={}).wait()
    plain = architectures.build(architecture, seed=1)
    weightsync.resume(tmp_path, plain, weights_only=True)
    expected = copy.deepcopy(source).merge_and_unload().state_dict()
    torch.testing.assert_close(plain.state_dict(), expected)


def test_a_warm_start_takes_trained_biases_and_checks_an_exports_config(publish_to, tmp_path):
    def build(**changes):
        return models.with_lora(models.llama(attention_bias=True), bias="all", **changes)

    source = build()
    models.perturb(source)
    for name, state in [("state", {}), ("export", None)]:
        checkpoints = weightsync.Checkpoints(tmp_path / name, export="adapter")
        publish_to(source, checkpoints=checkpoints).save(1, state=state).wait()
        weightsync.resume(checkpoints, model := build(), weights_only="adapter")
        assert_same(model, source)
        with pytest.raises(weightsync.Mismatch, match="lora_alpha is 32, and was saved as 7"):
            weightsync.resume(checkpoints, build(lora_alpha=32), weights_only=True)
    publish_to(models.llama(), checkpoints=tmp_path / "whole").save(1).wait()
    with pytest.raises(weightsync.Mismatch, match="rms_norm_eps"):
        weightsync.resume(tmp_path / "whole", models.llama(rms_norm_eps=0.1), weights_only=True)


def test_a_model_from_the_meta_device_computes_what_was_saved_or_is_refused(tmp_path):
    source = models.llama()
    Run(source).save(tmp_path, 1)
    with torch.device("meta"):
        emptied, mapped = models.llama(), models.llama().requires_grad_(False)
    emptied.to_empty(device="cpu")
    with pytest.raises(weightsync.Mismatch, match="tie_weights"):
        weightsync.resume(tmp_path, emptied)
    emptied.tie_weights()
    emptied.model.rotary_emb.inv_freq.fill_(7)
    for model in (emptied, mapped):
        weightsync.resume(tmp_path, model, mapped=model is mapped)
        assert models.loss_of(model, 0) == models.loss_of(source, 0)


class Counting(torch.nn.Linear):
    calls = 0

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


class Delegating(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters)
        super().__init__(self.inner.param_groups, {})

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def test_state_that_is_kept_in_an_objects_own_way_comes_back(publish_to, tmp_path):
    def build():
        model = torch.nn.Sequential(Counting(1, 1), torchmetrics.SumMetric())
        model[1].persistent(True)
        run = {"optimizer": Delegating(model.parameters())}
        return model, {"run": run, "counts": collections.defaultdict(int)}

    model, state = build()
    model[0](torch.ones(1)).backward()
    state["run"]["optimizer"].inner.step()
    model[0].calls, state["run"]["best"], state["counts"]["a"] = 5, 0.3, 2
    model[1].update(4)
    publish_to(model, checkpoints=tmp_path).save(1, state=state).wait()
    model, state = build()
    weightsync.resume(tmp_path, model)
    assert (model[0].calls, model[1].sum_value) == (5, 4)
    weightsync.resume(tmp_path, model, state=state)
    assert state["run"]["optimizer"].inner.state[model[0].bias]["step"] == 1
    assert (state["run"]["best"], state["counts"]["a"], state["counts"]["b"]) == (0.3, 2, 0)


@pytest.mark.parametrize("library", ["accelerate", "fabric"])
def test_what_a_library_has_prepared_goes_on_bit_for_bit(tmp_path, library):
    def start(seed):
        run = Run(models.llama(seed), seed)
        if library == "fabric":
            run.model, run.optimizer = lightning.Fabric(accelerator="cpu").setup(
                run.model, run.optimizer
            )
        else:
            prepare = accelerate.Accelerator(cpu=True).prepare
            run.model, run.optimizer, run.scheduler = prepare(
                run.model, run.optimizer, run.scheduler
            )
        run.state |= {"optimizer": run.optimizer, "scheduler": run.scheduler}
        return run

    first = start(0)
    first.train(2)
    first.save(tmp_path, 2)
    losses, second = first.train(3), start(1)
    second.resume(tmp_path)
    assert second.train(3) == losses


def test_a_full_run_is_the_base_of_a_new_adapter(tmp_path):
    source = Run(models.llama())
    source.save(tmp_path, 1)
    model = models.with_lora(models.llama(1))
    weightsync.resume(tmp_path, model, weights_only=True)
    assert_same(model.unload(), source.model)


WRITER = """if True:
    import itertools, os, sys, torch, weightsync
    def write():
        model = {"w": torch.zeros(500_000)}
        done = weightsync.resume(sys.argv[1], model, state={}) or 0
        print(done, int(model["w"].min()), int(model["w"].max()), os.getpid(), flush=True)
        checkpoints = weightsync.Checkpoints(sys.argv[1], every=1, keep_last=1)
        publisher = weightsync.Publisher(model, checkpoints=checkpoints)
        for step in itertools.count(done + 1):
            model["w"].fill_(step)
            publisher.publish(step, state={})
    torch.set_num_threads(1)
    for _ in sys.stdin:
        os.waitpid(os.fork() or write(), 0)
"""


def test_a_writer_killed_at_any_moment_resumes_from_a_whole_checkpoint(tmp_path):
    def latest():
        link = tmp_path / "latest"
        return int(link.readlink().name.removeprefix("step-")) if link.is_symlink() else 0

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    chance, steps = random.Random(0), []
    with subprocess.Popen(
        [sys.executable, "-W", "error:weightsync", "-c", WRITER, tmp_path], **pipes
    ) as parent:
        for _ in range(25):
            print(file=parent.stdin, flush=True)
            step, least, most, pid = map(int, parent.stdout.readline().split())
            try:
                outside.until(lambda step=step: latest() > step)
                time.sleep(chance.random() * 0.02)
            finally:
                os.kill(pid, 9)
            assert step == least == most
            steps.append(step)
    assert steps == sorted(set(steps))
    assert {outside.run("verify", each).returncode for each in tmp_path.glob("step-*")} == {0}


def test_an_object_that_cannot_give_its_state_is_named_with_the_cause(publish_to, tmp_path):
    class Broken:
        state_dict, load_state_dict = (lambda self: self.absent), print

    loader = accelerate.data_loader.DataLoaderShard(range(4))
    publisher = publish_to({"w": torch.ones(1)}, checkpoints=tmp_path)
    for value, cause in [
        (loader, "is a data loader of Accelerate's .*use_stateful_dataloader=True"),
        (Broken(), "failed to give its state, with AttributeError: .*absent"),
    ]:
        with pytest.raises(weightsync.CheckpointError, match=rf"state\['data'\] {cause}"):
            publisher.save(1, state={"data": value}).wait()


@dataclasses.dataclass(frozen=True, slots=True)
class Progress:
    trainer: transformers.TrainerState
    generator: torch.Generator
    seen: list
    tokens: int = 0


def test_dataclasses_are_restored_in_place(tmp_path):
    trainer = transformers.TrainerState(global_step=7, epoch=0.5, log_history=[{"loss": 0.25}])
    saved = Progress(trainer, torch.Generator().manual_seed(3), [Progress(None, None, [])], 90)
    with weightsync.Publisher(models.llama(), checkpoints=tmp_path) as publisher:
        publisher.save(7, state={"progress": saved})
    fresh = Progress(transformers.TrainerState(), torch.Generator(), [])
    with pytest.raises(weightsync.Mismatch, match="progress/seen"):
        weightsync.resume(tmp_path, models.llama(), state={"progress": fresh})
    fresh.seen.append(Progress(1, 2, [3]))
    weightsync.resume(tmp_path, models.llama(), state={"progress": fresh})
    assert (fresh.trainer, fresh.tokens, fresh.seen) == (trainer, 90, saved.seen)
    assert torch.equal(fresh.generator.get_state(), saved.generator.get_state())
