import pickle

import pytest
import safetensors.torch
import torch

import architectures
import models
import outside
import plain
import weightsync
from stand_ins import Vllm

HALF = torch.bfloat16


def test_it_foretells_the_publish_and_sends_nothing(receive, publish_to, transport):
    model, engine = models.with_lora(models.llama()), models.llama(1).to(HALF)
    receiver = receive(engine)
    publisher = publish_to(model, receiver, transport=transport)
    told = pickle.loads(pickle.dumps(publisher.explain()))
    status = outside.status(receiver.url)
    assert (status["version"], status["staged"]) == (None, None)

    assert told.tensors == {name: (HALF, p.shape) for name, p in engine.named_parameters()}
    wrapped = [name for name in model.state_dict() if "lora_" not in name]
    assert told.renames == {a: (b,) for a, b in zip(wrapped, engine.state_dict(), strict=True)}
    adapted = [name for name in wrapped if ".base_layer." in name]
    assert told.merges == dict.fromkeys(adapted, f"LoRA of rank 3 and scale {7 / 3:g}")
    size = sum(p.nbytes for p in engine.parameters())
    assert told.memory_bytes == pytest.approx(size * (2 if transport == "shm" else 1), rel=0.03)
    assert f"{receiver.url} gets {size / 1e3:.1f} kB over {transport}" in str(told)

    ((planned,), (sent,)) = told.engines, publisher.publish(1).wait().engines
    assert (planned.transport, planned.bytes_sent) == (sent.transport, sent.bytes_sent)


def test_it_lists_the_users_rules():
    rules = {"skip": [r"layers\.1\.$", r"^model\.norm\.weight"], "rename": {"up_proj": "w3"}}
    with weightsync.Publisher(models.llama(), **rules) as publisher:
        told = publisher.explain()
    assert set(told.skips) == {"model.layers.1", "model.norm.weight"}
    assert told.renames == {"model.layers.0.mlp.up_proj.weight": ("model.layers.0.mlp.w3.weight",)}
    assert not [name for name in told.tensors if name.startswith(told.skips)]
    assert (told.merges, told.engines) == ({}, ())


def test_fused_experts_go_under_the_names_that_transformers_saves(tmp_path):
    model = architectures.build("mixtral")
    model.save_pretrained(tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    with weightsync.Publisher(model) as publisher:
        told = publisher.explain()
    assert told.tensors == {name: (t.dtype, t.shape) for name, t in saved.items()}
    assert {
        name for names in told.renames.values() for name in names
    } == saved.keys() - model.state_dict().keys()


def test_it_refuses_a_model_that_no_longer_fits_and_the_publisher_goes_on(receive, publish_to):
    engine, trainer = plain.model(), plain.model()
    publisher = publish_to(trainer, receive(engine))
    trainer.register_buffer("stray", torch.zeros(1))
    with pytest.raises(weightsync.Mismatch, match="stray"):
        publisher.explain()
    del trainer.stray
    plain.send(publisher, trainer, 3).wait()
    assert plain.value_of(engine) == 3


def test_it_has_the_engines_that_take_whole_tensors(receive):
    """vLLM is a stand-in."""
    calls = []
    with Vllm(models.llama(1).to(HALF)) as vllm:
        engines = [vllm.url, receive(calls.extend, listen=None)]
        with weightsync.Publisher(models.llama(), engines=engines, dtype=HALF) as publisher:
            told = publisher.explain()
            assert calls == vllm.calls == []
            sent = publisher.publish(1).wait()
    assert all("configs were not compared" in e.notes[-1] for e in told.engines)
    assert [(e.name, e.transport, e.bytes_sent, e.notes[:-1]) for e in told.engines] == [
        (e.name, e.transport, e.bytes_sent, e.notes) for e in sent.engines
    ]


def test_it_lists_the_engines_anew(receive, stack):
    first, second = receive(models.llama(1)), receive(models.llama(2))
    urls = [first.url]
    publisher = stack.enter_context(weightsync.Publisher(models.llama(), engines=lambda: urls))
    urls = [second.url]
    first.close()
    assert [engine.name for engine in publisher.explain().engines] == [second.url]
