"""The real command, between a trainer and engines."""

import os
import shutil

import peft
import pytest
import torch

import models
import outside
import weightsync
from outside import relaying, status, until
from plain import file_under, model, send, shared_files, value_of
from reference import assert_same


def test_engines_share_one_copy_that_came_in_one_transfer(receive, publish_to, stack, transport):
    engines, trainer = [model(dtype=torch.bfloat16) for _ in range(4)], model()
    receivers = [receive(engine) for engine in engines]
    relay = stack.enter_context(relaying(*(each.url for each in receivers)))
    publisher = publish_to(trainer, relay, transport=transport, delta=False)
    for step in range(1, 8):
        report = send(publisher, trainer, step).wait()
        assert {each.version_id for each in receivers} == {report.version_id}
        assert set(map(value_of, engines)) == {step}
        (inode,) = set(map(file_under, engines))
        assert int(inode) in shared_files(relay.pid)
    assert report.bytes_sent == sum(each.nbytes for each in engines[0].parameters())
    assert len(shared_files(relay.pid)) == 2 + (transport == "shm")  # and the trainer's


@pytest.mark.parametrize("transport", ["tcp", "rdma"])
def test_relays_pass_a_version_on_and_so_do_their_engines(receive, publish_to, stack, transport):
    engines, trainer = [model() for _ in range(4)], model()
    urls = [receive(engine).url for engine in engines]
    relays = [
        stack.enter_context(relaying(*each, f"--transport={transport}", "--fan-out"))
        for each in (urls[:2], urls[2:])
    ]
    publisher = publish_to(trainer, *relays, transport=transport, fan_out=True, delta=False)
    for step in (1, 2, 3):
        report = send(publisher, trainer, step).wait()
        assert set(map(value_of, engines)) == {step}
        assert report.bytes_sent == sum(each.nbytes for each in trainer.parameters())


def test_none_commits_unless_all_behind_it_have_staged(receive, publish_to, stack):
    staying, leaving, direct, trainer = (
        receive(model()),
        receive(model()),
        receive(model()),
        model(),
    )
    publisher = publish_to(trainer, stack.enter_context(relaying(staying.url, leaving.url)), direct)
    send(publisher, trainer, 1).wait()
    leaving.close()
    with pytest.raises(weightsync.EngineError, match=leaving.url):
        send(publisher, trainer, 2).wait()
    assert staying.version == direct.version == 1


def test_an_engine_that_it_loses_keeps_its_weights_and_catches_up(receive, publish_to, stack):
    steady, lost, trainer = receive(model()), receive(kept := model()), model()
    relay = stack.enter_context(relaying(steady.url, lost.url, "--require=1", "--timeout=5"))
    publisher = publish_to(trainer, relay)
    send(publisher, trainer, 1).wait()
    lost.close()
    for step in range(2, 6):
        send(publisher, trainer, step).wait()
    assert value_of(kept) == 1
    publisher.close()
    back = receive(engine := model(), listen=lost.url)
    until(lambda: back.version == 5)
    assert value_of(engine) == 5
    publish_to(model(2), relay).publish(2).wait()  # a new trainer, from an earlier step
    assert steady.version == back.version == value_of(engine) == 2


def test_it_follows_a_folder_and_passes_damage_over(receive, stack, tmp_path):
    trainer, folder = models.llama(), tmp_path / "a rün"
    receiver = receive(engine := models.llama(1))
    with weightsync.Publisher(trainer, checkpoints=folder) as publisher:
        publisher.save(1).wait()
        weights = publisher.save(2).wait().checkpoint / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-1] + b"\x55")
        stack.enter_context(relaying(receiver.url, "--follow", folder))
        until(lambda: receiver.version == 1)
        trainer.load_state_dict(models.llama(3).state_dict())
        publisher.save(3)
    until(lambda: receiver.version == 3)
    assert_same(engine, trainer)


def test_it_follows_no_checkpoint_that_is_older_than_what_a_trainer_has_sent(
    receive, stack, tmp_path
):
    receiver, trainer = receive(model()), model()
    relay = stack.enter_context(relaying(receiver.url, "--follow", tmp_path / "seen"))
    with weightsync.Publisher(
        trainer, engines=relay.url, checkpoints=tmp_path / "run"
    ) as publisher:
        for step in (1, 2):
            send(publisher, trainer, step, save=step == 1)
    (tmp_path / "run").rename(tmp_path / "seen")
    until(lambda: not status(relay.url)["follow"]["behind"])
    assert receiver.version == 2


def saved_run(folder, *steps):
    with weightsync.Publisher(trainer := model(), checkpoints=folder) as publisher:
        for step in steps:
            send(publisher, trainer, step, save=True)
    return folder


@pytest.mark.parametrize("written", [None, 1000, -1])
def test_it_serves_a_checkpoint_once_its_copy_is_whole_and_is_behind_until_then(
    receive, stack, tmp_path, written
):
    run, copy = saved_run(tmp_path / "run", 1, 2), tmp_path / "copy"
    shutil.copytree(run / "step-1", copy / "step-1")
    receiver = receive(engine := model())
    relay = stack.enter_context(relaying(receiver.url, "--follow", copy))
    until(lambda: receiver.version == 1)
    shutil.copytree(run / "step-2", arriving := tmp_path / "arriving")
    weights = (whole := run / "step-2/model.safetensors").read_bytes()
    (arriving / whole.name).write_bytes(weights[:written])
    if written is None:
        (arriving / whole.name).unlink()
    arriving.rename(copy / "step-2")
    until(lambda: status(relay.url)["follow"]["error"])
    done = outside.run("status", relay.url)
    assert done.returncode == 1 and f"behind step 2 of {copy}" in done.stdout

    shutil.copy(whole, copy / "step-2")
    until(lambda: not status(relay.url)["follow"]["behind"])
    assert value_of(engine) == 2 and outside.run("status", relay.url).returncode == 0


def test_it_reads_a_checkpoint_again_though_its_files_look_unchanged(receive, stack, tmp_path):
    receiver, run = receive(engine := model()), saved_run(tmp_path / "run", 1)
    weights = run / "step-1/model.safetensors"
    intact, written = weights.read_bytes(), weights.stat().st_mtime_ns

    def replace_with(content):
        (copy := tmp_path / "copy").write_bytes(content)
        shutil.copymode(weights, copy)
        os.utime(copy, ns=(written, written))
        copy.replace(weights)

    replace_with(intact[:-1] + b"\x55")
    relay = stack.enter_context(relaying(receiver.url, "--follow", run))
    until(lambda: status(relay.url)["follow"]["error"])
    replace_with(intact)
    until(lambda: receiver.version == 1)
    assert value_of(engine) == 1


def test_it_says_that_its_folder_is_missing_and_never_goes_back(receive, stack, tmp_path):
    receiver, run = receive(model()), saved_run(tmp_path / "run", 1, 2)
    relay = stack.enter_context(relaying(receiver.url, "--follow", seen := tmp_path / "seen"))
    done = outside.run("status", relay.url)
    assert done.returncode == 1 and f"{seen}: the folder does not exist" in done.stdout
    run.rename(seen)
    until(lambda: receiver.version == 2)
    seen.rename(run)
    until(lambda: status(relay.url)["follow"]["behind"])
    shutil.rmtree(run / "step-2")
    run.rename(seen)
    until(lambda: not status(relay.url)["follow"]["behind"])
    assert receiver.version == 2


@pytest.mark.parametrize(("sent", "served"), [(50, 50), (2, 2), (1, 2)])
def test_a_follower_that_starts_takes_no_engine_back(receive, tmp_path, sent, served):
    receiver, run = receive(engine := model()), saved_run(tmp_path / "run", 1, 2)
    with weightsync.Publisher(model(-1), engines=receiver.url) as publisher:
        publisher.publish(sent)
    with relaying(receiver.url, "--follow", run) as relay:
        await_a_look(relay, run)
    assert (receiver.version, value_of(engine)) == (served, -1 if served == sent else served)


def await_a_look(relay, folder):
    """The follower reports an error and its end only once it has served what it will."""
    away = folder.rename(folder.with_name("away"))
    until(lambda: status(relay.url)["follow"]["error"])
    away.rename(folder)
    until(lambda: not status(relay.url)["follow"]["error"])


def test_a_follower_that_restarts_does_not_undo_a_rollback(receive, tmp_path):
    receiver, run = receive(model()), saved_run(tmp_path / "run", 1, 2)
    (run / "step-2").rename(tmp_path / "step-2")
    with relaying(receiver.url, "--follow", run):
        until(lambda: receiver.version == 1)
        (tmp_path / "step-2").rename(run / "step-2")
        until(lambda: receiver.version == 2)
        assert receiver.rollback() == 1
    with relaying(receiver.url, "--follow", run) as relay:
        await_a_look(relay, run)
    assert receiver.version == 1


@pytest.mark.parametrize("merge", [True, False])
def test_it_hands_adapters_on(receive, publish_to, stack, merge):
    def with_adapter(is_trained):
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=not is_trained)
        return peft.get_peft_model(models.llama(), config).eval()

    trainer, engine, tokens = with_adapter(True), with_adapter(False), torch.arange(8)[None]
    relay = stack.enter_context(relaying(receive(engine).url))
    assert not torch.allclose(engine(tokens).logits, trainer(tokens).logits, atol=1e-4)
    publish_to(trainer, relay, merge=merge).publish(1).wait()
    assert torch.allclose(engine(tokens).logits, trainer(tokens).logits, atol=1e-4)


def test_it_feeds_a_loader(receive, publish_to, stack):
    loaded = {}
    relay = stack.enter_context(relaying(receive(lambda weights: loaded.update(weights)).url))
    publish_to(trainer := model(3), relay).publish(1).wait()
    assert_same(loaded, trainer.state_dict())


def test_a_bad_start_names_its_cause():
    with outside.dead_engine(accepts=False) as url:
        for flag, cause in [
            ("--timeout=0.2", "cannot connect"),
            ("--require=most", "require must be"),
            ("--listen=0.0.0.0:0", "with no token"),
            (f"--follow={__file__}", "needs a run's folder"),
            ("--follow=nowhere://bucket/run", "cannot use nowhere://bucket/run"),
        ]:
            done = outside.run("relay", url, flag, timeout=30)
            assert done.returncode == 1 and cause in done.stderr
