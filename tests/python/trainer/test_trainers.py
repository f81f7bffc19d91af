"""Beside real trainers, alone and on two ranks. Each `case` runs on both of those."""

import functools
import json

import accelerate
import lightning
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

import models
import ranks
import weightsync
import weightsync.lightning
import weightsync.transformers
from reference import assert_same, frozen, weights_of
from stand_in_loaders import Engine, NewClient
from stand_ins import Vllm
from weightsync._trainer import full_tensors
from wrappings import fsdp1, fsdp2

HALF = torch.bfloat16
TOKENS = torch.randint(67, (20, 5), generator=torch.Generator().manual_seed(0))


def train_with_transformers(model, folder, saves_every=None, resumes_at=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=5,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        use_cpu=True,
        save_strategy="steps" if saves_every else "no",
        save_steps=saves_every or 500,
        logging_steps=1,
        disable_tqdm=True,
        ddp_backend="gloo" if dist.is_initialized() else None,
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    callback = weightsync.transformers.PublishCallback(**options)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback])
    trainer.train(resumes_at and str(folder / f"checkpoint-{resumes_at}"))


class Lit(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.policy = model

    def training_step(self, batch):
        self.log("loss", loss := self.policy(input_ids=batch, labels=batch).loss)
        return loss

    def configure_optimizers(self):
        return models.optimizer_for(self)


def on_these_ranks():
    if not dist.is_initialized():
        return {"accelerator": "cpu"}
    return {"accelerator": "cpu", "strategy": "ddp", "devices": dist.get_world_size()}


def train_with_lightning(
    model, folder, saves_every=None, resumes_at=None, weights_only=False, **options
):
    callbacks = [weightsync.lightning.PublishCallback(**options)]
    if saves_every:
        how = {"save_top_k": -1, "save_weights_only": weights_only}
        callbacks.append(ModelCheckpoint(folder, "{step}", every_n_train_steps=saves_every, **how))
    trainer = lightning.Trainer(
        max_steps=5,
        accumulate_grad_batches=2,
        callbacks=callbacks,
        enable_checkpointing=bool(saves_every),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        default_root_dir=folder,
        **on_these_ranks(),
    )
    saved = resumes_at and folder / f"step={resumes_at}.ckpt"
    trainer.fit(Lit(model), StatefulDataLoader(TOKENS), ckpt_path=saved)


def a_callback_publishes_at_the_start_every_so_often_and_at_the_end(train, folder):
    model, engine, seen = models.with_lora(models.llama()), models.llama(1), {}
    start = weights_of(model, torch.float32)

    def note(step):
        seen[step] = frozen(engine)

    with weightsync.Receiver(engine, listen=None, on_commit=note) as receiver:
        train(model, folder, engines=[receiver], every=2)
    assert list(seen) == [0, 2, 4, 5]
    assert_same(seen[0], start)
    assert_same(seen[5], weights_of(model, torch.float32))
    assert len({str(weights) for weights in seen.values()}) == 4


def saved_in(folder):
    """The weights of each checkpoint, by its step."""
    return {
        int(path.name.removeprefix("step-")): safetensors.torch.load_file(
            path / "model.safetensors"
        )
        for path in sorted(folder.glob("step-*"))
    }


def a_callback_saves_when_its_trainer_does_and_at_the_end(train, folder):
    engine, seen = models.llama(1, tie_word_embeddings=False), {}

    def build():
        return models.llama(tie_word_embeddings=False)

    def note(step):
        seen[step] = frozen(engine)

    def assert_saved(name, steps):
        saved = saved_in(folder / name)
        assert list(saved) == steps
        for step, weights in saved.items():
            assert_same({n.removeprefix("policy."): t for n, t in weights.items()}, seen[step])

    with weightsync.Receiver(engine, listen=None, on_commit=note) as receiver:
        train(build(), folder / "own", 2, engines=[receiver], checkpoints=folder / "ours")
        assert_saved("ours", [2, 4, 5])
        assert "loss" in json.loads((folder / "ours/step-4/weightsync.json").read_text())["metrics"]
    uninterrupted = seen.pop(5)
    with weightsync.Receiver(engine, listen=None, on_commit=note) as receiver:
        checkpoints = weightsync.Checkpoints(folder / "ours", keep_last=2)
        train(build(), folder / "own", 2, 2, engines=[receiver], checkpoints=checkpoints)
        assert_saved("ours", [4, 5])
    if not dist.is_initialized() or train is train_with_transformers:
        assert_same(seen[5], uninterrupted)


def prepared_by_accelerate(model):
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    return *accelerator.prepare(model, models.optimizer_for(model)), accelerator.backward


def prepared_by_fabric(model):
    fabric = lightning.Fabric(precision="bf16-mixed", **on_these_ranks())
    fabric.launch()
    return *fabric.setup(model, models.optimizer_for(model)), fabric.backward


def a_prepared_model_is_published_as_it_is(prepare, folder):
    model, engine = models.with_lora(models.llama()), models.llama(1)
    accelerate.state.AcceleratorState._reset_state()
    prepared, optimizer, backward = prepare(model)
    with (
        weightsync.Receiver(engine, listen=None) as receiver,
        weightsync.Publisher(prepared, engines=receiver, checkpoints=folder) as publisher,
    ):
        backward(models.loss_of(prepared, 0))
        optimizer.step()
        saved = publisher.publish(1, save=True).wait().checkpoint
    accelerate.state.AcceleratorState._reset_state()
    assert_same(
        engine,
        weights_of(accelerate.utils.extract_model_from_parallel(model, False), torch.float32),
    )
    assert_same(type(engine).from_pretrained(saved), engine)


ALONE = {
    f"{check.__name__}-{library.__name__}": functools.partial(check, library)
    for check, libraries in {
        a_callback_publishes_at_the_start_every_so_often_and_at_the_end: (
            train_with_transformers,
            train_with_lightning,
        ),
        a_callback_saves_when_its_trainer_does_and_at_the_end: (
            train_with_transformers,
            train_with_lightning,
        ),
        a_prepared_model_is_published_as_it_is: (prepared_by_accelerate, prepared_by_fabric),
    }.items()
    for library in libraries
}
CASES = dict(ALONE)
NEEDS_TORCHRUN = True  # transformers and Lightning look at how their ranks were launched


def case(function):
    CASES[function.__name__] = function
    return function


@case
def each_rank_feeds_its_own_loader_and_rank_0_the_client_and_a_stock_engine(folder):
    full_tensors.BUCKET_BYTES = 3000
    expected = weights_of(models.with_lora(models.llama()), HALF)
    for wrap in (fsdp1, fsdp2, lambda model: model):
        engine, leads = Engine(lambda seed: models.llama(seed).to(HALF)), dist.get_rank() == 0
        client = NewClient() if leads else None
        with (
            Vllm(models.llama(1).to(HALF)) as stock,
            weightsync.Receiver(engine.load_weights, listen=None) as receiver,
            weightsync.Publisher(
                wrap(models.with_lora(models.llama())),
                engines=[client, receiver, stock.url],
                dtype=HALF,
                snapshot=False,
            ) as publisher,
        ):
            assert len(publisher.publish(1).wait().engines) == 4
        assert_same(engine.model, expected)
        for found in (client.taken, stock.model) if leads else ():
            assert_same(found, expected)


@case
def one_ranks_loader_fails_all_ranks_and_spoils_only_its_own_engine(folder):
    model, engine = fsdp2(models.llama()), Engine()
    with (
        weightsync.Receiver(engine.load_weights, listen=None) as receiver,
        weightsync.Publisher(model, engines=receiver) as publisher,
    ):
        engine.fails_at = 7 if dist.get_rank() == 1 else None
        with pytest.raises(weightsync.EngineError, match=r"loader 0 of rank 1.*no room"):
            publisher.publish(1).wait()
        assert receiver.version == (1, None)[dist.get_rank()]
        engine.fails_at = None
        publisher.publish(2).wait()
    assert_same(engine.model, models.llama())


@case
def with_no_snapshot_shards_reach_engines_and_the_checkpoint(folder):
    expected = weights_of(models.with_lora(models.llama()), torch.float32)
    for step, (wrap, transport) in enumerate([(fsdp1, "shm"), (fsdp2, "shm"), (fsdp2, "tcp")]):
        model, engine = wrap(models.with_lora(models.llama())), models.llama(1)
        options = {"checkpoints": folder, "transport": transport, "snapshot": False}
        with (
            weightsync.Receiver(engine, listen=None, swap="in_place") as receiver,
            weightsync.Publisher(model, engines=receiver, **options) as publisher,
        ):
            publisher.release()
            saved = publisher.publish(step, save=True).wait().checkpoint
            publisher.release()
        assert_same(engine, expected)
        assert_same(type(engine).from_pretrained(saved), expected)


@pytest.mark.parametrize("name", ALONE)
def test_in_one_process(name, tmp_path):
    ALONE[name](tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name):
    ranks.assert_passes(__name__, 2, name)


@pytest.mark.parametrize("module", [weightsync.transformers, weightsync.lightning])
def test_a_callback_refuses_bad_options_before_training(module):
    with pytest.raises(weightsync.Error, match="engine"):
        module.PublishCallback(engine="localhost:1")
    with pytest.raises(weightsync.Error, match="every must be"):
        module.PublishCallback(every=0)


@pytest.mark.parametrize(
    ("train", "options", "cadence", "steps"),
    [
        (train_with_transformers, {}, {}, [5]),
        (train_with_transformers, {"saves_every": 2}, {"every": 3}, [3]),
        (train_with_lightning, {"saves_every": 2, "weights_only": True}, {}, [2, 4, 5]),
    ],
)
def test_which_steps_a_callback_saves(tmp_path, train, options, cadence, steps):
    checkpoints = weightsync.Checkpoints(tmp_path / "ours", **cadence)
    train(models.llama(), tmp_path / "own", checkpoints=checkpoints, **options)
    assert list(saved_in(tmp_path / "ours")) == steps
