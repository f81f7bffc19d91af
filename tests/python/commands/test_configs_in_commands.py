"""`push`, `verify` and `relay` compare configs, and the commands leave routers in fp32."""

import json

import diffusers
import pytest
import safetensors.torch
import torch
import transformers

import architectures
import models
import weightsync
from draft_layers import DRAFT_LAYER, save_with_draft_layer
from outside import relaying, run, until
from reference import assert_same, frozen
from weightsync._commands import convert, push

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
EPSILON = "rms_norm_eps is 0.1 in {} but 1e-06 in {}"


@pytest.fixture
def folder(tmp_path):
    models.llama(rms_norm_eps=0.1).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def test_push_refuses_another_config_unless_it_is_ignored(receive, tmp_path):
    model, engine = models.llama(rms_norm_eps=0.1, rope_parameters=dict(YARN)), models.llama(1)
    model.save_pretrained(tmp_path)
    url = receive(engine).url
    refusal = run("push", tmp_path, url).stderr
    assert EPSILON.format("the folder", "the engine") in refusal and "--ignore-config" in refusal
    refusal = run("push", "--ignore-config", "rms_norm_eps", tmp_path, url).stderr
    assert 'rope_type is "yarn" in the folder but "default" in the engine' in refusal
    assert_same(engine, models.llama(1))
    assert (
        run("push", "--ignore-config=rms_norm_eps,rope_parameters", tmp_path, url).returncode == 0
    )
    assert_same(engine, model)


def test_push_compares_each_engine_and_a_peer(receive, folder):
    same, other = receive(models.llama(1, rms_norm_eps=0.1)), receive(models.llama(2))
    assert f"{other.url}: rms_norm_eps is 0.1" in run("push", folder, same.url, other.url).stderr
    assert same.version is None
    assert run("push", folder, same.url).returncode == 0
    assert EPSILON.format("the source", "the engine") in run("push", same.url, other.url).stderr
    assert run("push", same.url, other.url, "--ignore-config=rms_norm_eps").returncode == 0


def test_push_with_an_adapter_compares_the_bases_config(receive, folder, tmp_path):
    models.with_lora(models.llama()).save_pretrained(tmp_path / "adapter")
    receiver = receive(models.llama(1))
    arguments = str(folder), [receiver.url], str(tmp_path / "adapter"), "auto"
    with pytest.raises(weightsync.Mismatch, match=EPSILON.format("the folder", "the engine")):
        push.run(*arguments, [], False, False, None, 60)
    options = "--adapter", tmp_path / "adapter", "--ignore-config", "head_dim,rms_norm_eps"
    assert run("push", folder, receiver.url, *options).returncode == 0
    assert receiver.version == 0


def test_verify_compares_folders_and_engines_in_every_pairing(receive, folder, tmp_path):
    models.llama(use_cache=False).save_pretrained(plain := tmp_path / "plain")
    urls = receive(models.llama(rms_norm_eps=0.1)).url, receive(models.llama()).url
    for pair in [(folder, plain), (folder, urls[1]), (urls[0], plain), urls]:
        done = run("verify", *pair)
        assert done.returncode == 1 and f"not equal\n  {EPSILON.format(*pair)}\n" in done.stdout
        verdict = json.loads(run("verify", "--json", *pair).stdout)
        assert (verdict["equal"], verdict["settings"]) == (False, [EPSILON.format(*pair)])
        assert run("verify", *pair, "--ignore-config", "rms_norm_eps").returncode == 0
    assert run("verify", plain, urls[1]).returncode == 0
    (folder / "config.json").unlink()
    done = run("verify", folder, urls[1])
    assert done.returncode == 0 and f"not compared, as that of {folder} cannot" in done.stdout


def test_a_rollback_brings_back_what_a_trainer_was_allowed_to_send(receive, tmp_path):
    model, engine = models.llama(rms_norm_eps=0.1), models.llama(1)
    url = receive(engine, swap="in_place").url
    options = {"checkpoints": tmp_path, "ignore_config": ["rms_norm_eps"]}
    with weightsync.Publisher(model, engines=url, **options) as publisher:
        for step in (1, 2):
            publisher.publish(step, save=True).wait()
            models.perturb(model)
    assert "MB over" in run("rollback", url, "--from", tmp_path).stdout
    assert_same(engine, models.llama())


def test_a_config_that_is_not_json_is_named(receive, folder):
    (folder / "config.json").write_text("{")
    for arguments in (["verify", folder], ["push", folder, receive(models.llama()).url]):
        done = run(*arguments)
        assert done.returncode == 1 and "config.json is not valid JSON" in done.stderr


def test_a_relay_compares_a_trainer_with_its_engines(receive, publish_to, stack):
    first, second = receive(models.llama(1)), receive(models.llama(1, rms_norm_eps=0.1))
    relay = stack.enter_context(relaying(first.url))
    with pytest.raises(weightsync.Mismatch, match=EPSILON.format("the trainer", "the engine")):
        publish_to(models.llama(rms_norm_eps=0.1), relay)
    publish_to(models.llama(rms_norm_eps=0.1), relay, ignore_config="rms_norm_eps").publish(
        1
    ).wait()
    relay = stack.enter_context(relaying(first.url, second.url))
    with pytest.raises(weightsync.Error, match=f"{second.url}: rms_norm_eps is 1e-06 .* but 0.1"):
        publish_to(models.llama(), relay).publish(2).wait()
    assert (first.version, second.version) == (1, None)


@pytest.mark.parametrize("ignores", [False, True])
def test_a_relay_compares_the_checkpoints_that_it_follows(receive, stack, tmp_path, capfd, ignores):
    with weightsync.Publisher(models.llama(rms_norm_eps=0.1), checkpoints=tmp_path) as publisher:
        publisher.save(1).wait()
    receiver, said = receive(models.llama(1)), []
    options = ["--ignore-config=rms_norm_eps"] * ignores
    stack.enter_context(relaying(receiver.url, "--follow", tmp_path, *options))

    def has_refused():
        said.append(capfd.readouterr().err)
        return EPSILON.format("the folder", "the engine") in "".join(said)

    until(lambda: receiver.version == 1 if ignores else has_refused())
    assert receiver.version == (1 if ignores else None)


def test_a_warm_start_may_differ_in_what_changes_no_result(folder):
    model = models.llama(1, rms_norm_eps=0.1, attention_dropout=0.1, initializer_range=0.3)
    weightsync.resume(folder, model, weights_only=True)
    assert_same(model, models.llama())


@pytest.mark.parametrize("with_config", [False, True])
@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        ("deepseek_v3", "bfloat16"),
        ("deepseek_v3", "float16"),
        ("t5", "float16"),
        ("t5", "bfloat16"),
    ],
)
def test_convert_leaves_in_fp32_what_from_pretrained_does(
    tmp_path, architecture, dtype, with_config
):
    model, source, out = architectures.build(architecture), tmp_path / "source", tmp_path / "out"
    models.perturb(model)
    model.save_pretrained(source)
    convert.run(
        str(source), str(out), str(source) if with_config else None, None, None, dtype, "1GB"
    )
    expected = type(model).from_pretrained(source, dtype=getattr(torch, dtype))
    assert_same(type(model).from_pretrained(out), expected)
    stored = safetensors.torch.load_file(out / "model.safetensors")
    assert_same(stored, architectures.as_saved(expected))


def test_a_router_stays_in_fp32_in_a_draft_layer_and_through_a_push(receive, tmp_path):
    draft = save_with_draft_layer(source := tmp_path / "source")
    convert.run(str(source), str(tmp_path / "out"), None, None, None, "bfloat16", "1GB")
    stored = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    router = f"{DRAFT_LAYER}mlp.gate.e_score_correction_bias"
    assert torch.equal(stored[router], draft[router])
    assert stored[f"{DRAFT_LAYER}eh_proj.weight"].dtype is torch.bfloat16
    engine = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    expected, url = frozen(engine), receive(engine).url
    models.perturb(engine)
    assert (
        run("push", source, url).returncode == run("verify", tmp_path / "out", url).returncode == 0
    )
    assert_same(engine, expected)


def test_a_diffusers_model_keeps_its_fp32_modules(publish_to, tmp_path):
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "ffn_dim": 8, "num_layers": 1}
    model = diffusers.WanTransformer3DModel(**sizes, text_dim=8, freq_dim=8, rope_max_seq_len=8)
    model.save_pretrained(source := tmp_path / "source")
    expected = type(model).from_pretrained(source, torch_dtype=torch.bfloat16).state_dict()
    assert {each.dtype for each in expected.values()} == {torch.float32, torch.bfloat16}
    convert.run(str(source), str(tmp_path / "out"), None, None, None, "bfloat16", "1GB")
    publisher = publish_to(model, checkpoints=tmp_path / "run", dtype=torch.bfloat16)
    for out in (tmp_path / "out", publisher.save(1).wait().checkpoint):
        stored = safetensors.torch.load_file(out / "diffusion_pytorch_model.safetensors")
        assert_same(stored, expected)


def test_convert_refuses_a_value_that_the_dtype_cannot_hold(tmp_path):
    model = models.llama()
    model.model.norm.weight.data[0] = 1e5
    model.save_pretrained(tmp_path / "source")
    with pytest.raises(
        weightsync.Error, match=r"model\.norm\.weight has values that are too large"
    ):
        convert.run(str(tmp_path / "source"), str(tmp_path / "out"), *[None] * 3, "float16", "1GB")
