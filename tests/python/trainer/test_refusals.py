"""Bad input gets an error that names the cause, and changes nothing."""

import ctypes.util
import pickle
import re

import pytest
import torch

import models
import weightsync
from reference import assert_same, frozen, weights_of

UP = "model.layers.1.mlp.up_proj.weight"


def rename(state):
    state[UP.replace("up_proj", "up_porj")] = state.pop(UP)


def add_prefix(state):
    for name in list(state):
        state[f"policy.{name}"] = state.pop(name)


MISFITS = {
    "missing": (lambda s: s.pop(UP), rf"{UP} \[43, 28\] is in the engine but not.*nearest"),
    "extra": (lambda s: s.update(v_head=torch.ones(3)), r"v_head \[3\] is in the trainer but not"),
    "misspelt": (rename, rf"up_porj.weight \[43, 28\].*nearest name there is {UP} \[43, 28\]"),
    "prefixed": (add_prefix, "the prefix 'policy.'"),
    "transposed": (lambda s: s.update({UP: s[UP].T}), rf"{UP} is \[28, 43\].*\[43, 28\]"),
    "integers": (lambda s: s.update({UP: s[UP].int()}), f"{UP} is I32 in the trainer but F32"),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_misfit_is_refused_and_the_next_good_version_is_not(receive, publish_to, misfit):
    spoil, message = MISFITS[misfit]
    model, engine = models.llama(), models.llama(1)
    receiver = receive(engine, swap="in_place")  # where any data that moved would show
    state = model.state_dict()
    publisher = publish_to(state, receiver)
    publisher.publish(1).wait()
    served = frozen(engine)
    models.perturb(model)
    spoil(state)
    with pytest.raises(weightsync.Mismatch, match=message):
        weightsync.Publisher(state, engines=[receiver.url])  # which must not fence the other
    with pytest.raises(weightsync.Mismatch, match=f"{message}.*serves step 1"):
        publisher.publish(2)
    assert_same(engine, served)

    state.clear()
    state.update(model.state_dict())
    publisher.publish(3).wait()
    assert_same(engine, model)


def test_a_resized_vocabulary_is_named_with_both_shapes(receive):
    receiver = receive(models.llama(vocab_size=32))
    message = r"embed_tokens.weight is \[35, 28\] in the trainer but \[32, 28\].*vocabulary"
    with pytest.raises(weightsync.Mismatch, match=message) as caught:
        weightsync.Publisher(models.llama(vocab_size=35), engines=[receiver.url])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.args) == (weightsync.Mismatch, caught.value.args)


def test_an_adapter_on_the_inner_model_is_refused_with_the_likely_prefix(receive):
    receiver = receive(models.llama())
    with pytest.raises(
        weightsync.Mismatch, match=r"engine's names seem to have the prefix 'model\.'"
    ):
        weightsync.Publisher(models.with_lora(models.llama().model), engines=[receiver.url])


@pytest.mark.parametrize(
    "value,word", [(torch.nan, "NaN"), (-torch.inf, "infinity"), (65520, "overflows F16")]
)
def test_a_version_that_is_not_finite_is_refused(receive, publish_to, transport, value, word):
    model, engine = models.llama(), models.llama(1).half()
    receiver = receive(engine)
    publisher = publish_to(model, receiver, transport=transport)
    publisher.publish(1).wait()
    served = frozen(engine)
    model.get_parameter(UP).data[-1, -1] = value
    for step in (2, 3, 4):
        with pytest.raises(weightsync.NonFinite, match=f"step {step}.*{UP} holds.*{word}"):
            publisher.publish(step)
    assert_same(engine, served)
    assert receiver.version == 1

    model.get_parameter(UP).data[-1, -1] = 65519
    publisher.publish(5).wait()
    assert_same(engine, weights_of(model, torch.float16))


def test_a_buffer_may_be_infinite_but_not_nan(receive, publish_to):
    model, engine = models.oddities(), models.oddities(1)
    publisher = publish_to(model.state_dict(), receive(engine))  # the engine knows it for a buffer
    publisher.publish(1).wait()
    assert_same(engine, model)
    model.layers[1].mask[0, 0] = torch.nan
    with pytest.raises(weightsync.NonFinite, match=r"layers\.1\.mask holds NaN"):
        publisher.publish(2)


SHARERS = {"rows": lambda a: a[:2], "columns": lambda a: a[:, 1:], "transposed": lambda a: a.T}


def pair_of(share, shared):
    model = torch.nn.Module()
    model.a = torch.nn.Parameter(torch.randn(4, 4))
    model.b = torch.nn.Parameter(share(model.a.data if shared else torch.randn(4, 4)))
    return model


@pytest.mark.parametrize("share", SHARERS.values(), ids=SHARERS)
def test_engine_tensors_that_overlap_are_parted_by_a_flip_and_refused_in_place(
    receive, publish_to, share
):
    trainer, engine = pair_of(share, shared=False), pair_of(share, shared=True)
    with pytest.raises(weightsync.Mismatch, match=r"a and b overlap in memory.*flip"):
        receive(engine, swap="in_place")
    publish_to(trainer, receive(engine, swap="flip")).publish(1).wait()
    torch.testing.assert_close(engine.state_dict(), trainer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("share", SHARERS.values(), ids=SHARERS)
def test_engine_tensors_that_overlap_are_copied_into_while_their_values_agree(
    receive, publish_to, transport, share
):
    trainer, engine = pair_of(share, shared=True), pair_of(share, shared=True)
    receiver = receive(engine, swap="copy")
    publisher = publish_to(trainer, receiver, transport=transport)
    publisher.publish(1).wait()
    served = {name: tensor.clone() for name, tensor in trainer.state_dict().items()}
    trainer.b.data = trainer.b.data.clone()
    trainer.b.data[-1, -1] += 1
    with pytest.raises(weightsync.Mismatch, match="a and b overlap in memory"):
        publisher.publish(2).wait()
    with receiver.pin():
        torch.testing.assert_close(engine.state_dict(), served, rtol=0, atol=0)


@pytest.mark.parametrize("swap", ["copy", "in_place"])
def test_engine_tensors_that_come_to_overlap_are_not_written(receive, publish_to, transport, swap):
    trainer, engine = (pair_of(SHARERS["rows"], shared=False) for _ in range(2))
    receiver = receive(engine, swap=swap)
    publisher = publish_to(trainer, receiver, transport=transport)
    publisher.publish(1).wait()
    served, apart = engine.a.detach().clone(), engine.b.data
    engine.b.data = engine.a.data[:2]
    trainer.a.data += 1
    with pytest.raises(weightsync.Error, match="a and b overlap in memory"):
        publisher.publish(2).wait()
    with receiver.pin():
        assert engine.a.equal(served)
    engine.b.data = apart
    publisher.publish(3).wait()
    torch.testing.assert_close(engine.state_dict(), trainer.state_dict(), rtol=0, atol=0)


def test_what_the_engine_ties_must_be_equal(receive, publish_to):
    model, engine = models.llama(tie_word_embeddings=False), models.llama(1)
    publisher = publish_to(model, receive(engine))
    with pytest.raises(weightsync.Mismatch, match=r"ties .*embed_tokens.* to lm_head"):
        publisher.publish(1)
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    publisher.publish(2).wait()
    assert_same(engine, model)


def test_engines_that_disagree_on_a_dtype_are_refused(receive, publish_to):
    receivers = receive(models.llama().half()), receive(models.llama().bfloat16())
    with pytest.raises(weightsync.Mismatch, match=r"in BF16, but .* holds it in F16"):
        publish_to(models.llama(), *receivers)
    with pytest.raises(weightsync.Mismatch, match="the dtype option asks for BF16"):
        publish_to(models.llama(), receivers[0], dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "model,message",
    [
        (3, "must be a module"),
        ({}, "no tensors"),
        ({"w": [1.0]}, "'w' is a list"),
        ({"": torch.ones(1), "w" * 1025: torch.ones(1)}, "1 to 1024 bytes"),
        ({"w": torch.ones(2, device="meta")}, "w is on the meta device"),
        ({"w": torch.ones(2).to_sparse()}, "w is sparse"),
        ({"w": torch.ones(2, dtype=torch.complex128)}, "w has the dtype"),
        ({"a.lora_A.default.weight": torch.ones(2)}, "Pass the PEFT model"),
    ],
)
def test_a_model_that_cannot_be_read_is_refused(model, message):
    with pytest.raises(weightsync.Error, match=message):
        weightsync.Publisher(model)


@pytest.mark.parametrize(
    "options,message",
    [
        ({"transport": "pigeon"}, "pigeon.*shm"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"connect_timeout": float("nan")}, "connect_timeout must be"),
        ({"engines": [8001]}, "must be a URL"),
        ({"engines": ["ftp://127.0.0.1:1"]}, "only http"),
        ({"engines": ["127.0.0.1"]}, "no port"),
        ({"checkpoints": ""}, "need a folder"),
        ({"group": 3}, "group must be"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(weightsync.Error, match=message):
        weightsync.Publisher({"w": torch.ones(1)}, **options)


@pytest.mark.parametrize("step", [-1, 2**63, 1.5, "3", None, True])
def test_a_step_is_a_whole_number(publish_to, step):
    publisher = publish_to({"w": torch.ones(1)})
    with pytest.raises(weightsync.Error, match="step must be"):
        publisher.publish(step)
    assert publisher.publish(2**63 - 1).wait().step == 2**63 - 1


def test_a_buffer_that_grows_to_infinity_is_refused(receive, publish_to):
    model, engine = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2).half()
    publisher = publish_to(model, receive(engine))
    publisher.publish(1).wait()
    model(torch.full((3, 2), 1e6))
    with pytest.raises(weightsync.NonFinite, match="running_mean holds a value that overflows"):
        publisher.publish(2)


@pytest.mark.parametrize("transport", ["nccl", "cuda_ipc"])
def test_a_gpu_transport_says_what_is_missing(transport):
    with pytest.raises(weightsync.Error, match=f"{transport} transport needs a GPU") as caught:
        weightsync.Publisher({"w": torch.zeros(3)}, transport=transport)
    if ctypes.util.find_library("cuda") is None:
        assert re.search("no NVIDIA driver is installed|built without CUDA", str(caught.value))


def test_a_skip_that_matches_nothing_is_refused_by_the_constructor(receive):
    with pytest.raises(weightsync.Error, match="'value_haed' in skip matches no tensor or module"):
        weightsync.Publisher(models.llama(), skip=["model.norm", "value_haed"])
    with pytest.raises(weightsync.Error, match="'value_haed' in skip matches no tensor or module"):
        receive(models.llama(), skip="value_haed")


@pytest.mark.parametrize("alias", ["localhost", "127.1"])
def test_an_engine_that_is_listed_under_two_names_counts_once(alias, receive):
    receiver = receive(models.llama(1), token="secret")
    urls = [receiver.url, receiver.url.replace("127.0.0.1", alias)]
    with weightsync.Publisher(models.llama(), engines=urls, token="secret") as publisher:
        for step in (1, 2, 3):
            if step == 3:
                receiver.close()
                receiver = receive(models.llama(1), token="secret", listen=receiver.url)
            report = publisher.publish(step).wait()
            assert ([each.name for each in report.engines], report.left_behind) == (urls[:1], {})
    with pytest.raises(weightsync.EngineError, match="2 engines, as only 1"):
        weightsync.Publisher(models.llama(), engines=urls, token="secret", require=2)


def test_a_value_head_beside_the_model_is_named_as_the_thing_to_skip(receive):
    model = torch.nn.ModuleDict({"inner": models.llama(), "v_head": torch.nn.Linear(28, 1)})
    with pytest.raises(weightsync.Mismatch, match=r"if v_head\.weight is not part of the model"):
        weightsync.Publisher(model, engines=receive(models.llama()).url)
