"""`push`, `status` and `verify`, on folders that we and transformers wrote."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers

import models
import outside
import weightsync
from outside import run
from reference import assert_same, frozen, weights_of

INDEX = "model.safetensors.index.json"


@pytest.fixture
def ours(tmp_path):
    with weightsync.Publisher(models.llama(), checkpoints=tmp_path / "run") as publisher:
        return publisher.save(12).wait().checkpoint


@pytest.fixture
def theirs(tmp_path):
    models.llama().save_pretrained(tmp_path / "a folder", max_shard_size="20KB")
    return tmp_path / "a folder"


def assert_fails(done, *texts):
    assert done.returncode == 1, done
    for text in texts:
        assert text in done.stdout + done.stderr


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def test_a_checkpoint_becomes_the_version_of_each_engine(receive, ours, transport):
    engines = [models.llama(seed) for seed in (1, 2)]
    urls = [receive(engine).url for engine in engines]
    assert_fails(run("verify", ours, urls[0]), "not equal", "lm_head.weight differs")
    assert run("push", ours, *urls, "--transport", transport).returncode == 0
    for engine in engines:
        assert_same(engine, models.llama())
    assert run("verify", ours, urls[0]).returncode == run("verify", *urls).returncode == 0
    statuses = json.loads(run("status", "--json", *urls).stdout)
    assert [(status["url"], status["version"]) for status in statuses] == [(u, 12) for u in urls]
    assert f"{urls[0]}  serving, step 12" in run("status", urls[0]).stdout


def test_a_sharded_folder_from_transformers_is_cast_for_the_engine(receive, theirs, ours):
    assert len(list(theirs.glob("*.safetensors"))) > 1
    edit(theirs / INDEX, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    engine = models.llama(1).bfloat16()
    assert run("push", theirs, receive(engine).url).returncode == 0
    assert_same(engine, weights_of(models.llama(), torch.bfloat16))
    assert run("verify", theirs, ours).returncode == 0


def test_gpt2_as_the_hub_stores_it_fits_its_own_model(receive):
    try:
        folder = huggingface_hub.snapshot_download(
            "openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"]
        )
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"GPT-2 did not download: {error}")
    engine = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(folder))
    url = receive(engine).url
    assert run("push", folder, url).returncode == 0
    assert_same(engine, transformers.GPT2LMHeadModel.from_pretrained(folder))
    assert run("verify", folder, url).returncode == 0


def test_a_live_trainer_is_overruled_only_by_force_and_never_fenced(receive, publish_to, ours):
    model, engine = models.llama(2), models.llama(1)
    receiver = receive(engine)
    publisher = publish_to(model, receiver)
    publisher.publish(1).wait()
    assert_fails(run("push", ours, receiver.url), "live trainer", "--force")
    assert run("push", "--force", ours, receiver.url).returncode == 0
    assert_same(engine, models.llama())
    publisher.publish(2).wait()
    assert_same(engine, model)
    publisher.close()
    assert run("push", ours, receiver.url).returncode == 0


def test_one_flipped_bit_is_named_and_never_pushed(receive, ours):
    edit(ours / "model.safetensors", lambda data: data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    engine = models.llama(1)
    assert_fails(run("verify", ours), "model.norm.weight has changed")
    assert_fails(run("push", ours, receive(engine).url), "model.norm.weight has changed")
    assert_same(engine, models.llama(1))


def test_an_engine_that_changed_its_weights_is_found_out(receive, ours):
    engine = models.llama(1)
    url = receive(engine).url
    run("push", ours, url)
    engine.model.norm.weight.data[3] += 1
    assert_fails(run("verify", url), "model.norm.weight has changed since it was committed")


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


DAMAGE = {
    "is cut short": lambda f: edit(first_shard(f), lambda data: data[:-1]),
    "bytes after its last tensor": lambda f: edit(first_shard(f), lambda data: data + b"\0"),
    "not a safetensors file": lambda f: first_shard(f).write_bytes(b""),
    "git lfs pull": lambda f: first_shard(f).write_text(
        "version https://git-lfs.github.com/spec/v1"
    ),
    "No such file": lambda f: first_shard(f).unlink(),
    "outside the folder": lambda f: edit(
        f / INDEX, lambda t: t.replace(b'"model-0', b'"../model-0')
    ),
    "which the index places": lambda f: edit(
        f / INDEX, lambda t: t.replace(b"model.norm", b"other")
    ),
    INDEX: lambda f: edit(f / INDEX, lambda text: text[:-9]),
    "has neither": lambda f: (f / INDEX).unlink(),
    "is not a folder": shutil.rmtree,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_folder_is_refused_with_the_cause(receive, theirs, cause):
    DAMAGE[cause](theirs)
    engine = models.llama(1)
    before = frozen(engine)
    assert_fails(run("verify", theirs), cause)
    assert_fails(run("push", theirs, receive(engine).url), cause)
    assert_same(engine, before)


def test_a_later_format_asks_for_an_upgrade(ours):
    edit(ours / "weightsync.json", lambda text: text.replace(b'"format": 1', b'"format": 2'))
    assert_fails(run("verify", ours), "Upgrade weightsync")


def test_the_folder_of_a_run_points_to_its_checkpoints(ours):
    assert_fails(run("verify", ours.parent), f"such as {ours}")


def test_another_model_is_refused(receive, ours):
    assert_fails(
        run("push", ours, receive(models.llama(vocab_size=32)).url), "[67, 28]", "[32, 28]"
    )


@pytest.mark.parametrize("accepts", [False, True])
def test_an_engine_that_does_not_answer_fails_each_command(ours, accepts):
    with outside.dead_engine(accepts) as url:
        for command in (["status"], ["verify"], ["push", ours]):
            assert_fails(run(*command, url, "--timeout=0.2", timeout=30), url)


@pytest.mark.parametrize(
    "arguments",
    [[], ["fly"], ["push", "x"], ["verify", "a", "b", "c"], ["serve", "x", "--port=-1"]],
)
def test_misuse_exits_with_2(arguments):
    done = run(*arguments)
    assert (done.returncode, bool(done.stderr)) == (2, True)
