"""Engines that follow a store in a folder. tests/integration has a real S3 server."""

import concurrent.futures
import json
import random
import secrets
import shutil
import urllib.request

import pytest
import torch
import transformers

import models
import outside
import weightsync
from reference import assert_same, weights_of
from runs import flip_a_bit
from stores import (
    await_error,
    await_step,
    copy_of,
    entries_of,
    following,
    nudge,
    status_of,
    tensors,
)
from weightsync import Slot, Store, Workers


def advance(publisher, model, steps):
    """Returns the reports, and a copy of each version."""
    reports, versions = [], {}
    for step in steps:
        nudge(model, step)
        reports.append(publisher.publish(step).wait("stored"))
        versions[step] = copy_of(model) if isinstance(model, dict) else None
    return reports, versions


def received(receiver):
    return status_of(receiver)["totals"]["received_bytes"]


@pytest.mark.parametrize("swap", ["flip", "copy"])
@pytest.mark.parametrize("url", ["{}", "file://{}", "local://{}"])
def test_an_engine_with_no_port_serves_each_version_and_reads_only_the_first_anchor(
    url, swap, receive, publish_to, tmp_path
):
    url, before = url.format(tmp_path / "a [störe]"), random.getstate()
    trainer, engine = models.llama(hidden_size=64), models.llama(1, hidden_size=64).bfloat16()
    receiver = receive(engine, listen=None, follow=url, swap=swap)
    publisher = publish_to(trainer, store=Store(url, anchor_every=3), dtype=torch.bfloat16)
    kinds = []
    for step in range(1, 6):
        (report,), _ = advance(publisher, trainer, [step])
        await_step(receiver, step)
        assert_same(engine, weights_of(trainer, torch.bfloat16))
        assert receiver.version_id == report.version_id
        kinds.append(report.stored)
    assert kinds == ["anchor", "delta", "delta", "anchor", "delta"]
    assert received(receiver) < 1.2 * sum(each.nbytes for each in engine.parameters())
    assert random.getstate() == before


def test_an_anchor_loads_with_transformers_and_is_a_checkpoint(publish_to, tmp_path):
    trainer = models.with_lora(models.llama())
    publish_to(trainer, store=tmp_path, dtype=torch.bfloat16).publish(3).wait()
    (anchor,) = (tmp_path / "anchors").iterdir()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(anchor, dtype="auto")
    assert_same(loaded, weights_of(trainer, torch.bfloat16))
    assert "intact, step 3" in outside.run("verify", anchor).stdout


def test_a_late_engine_and_a_slow_one_reach_the_newest_version_in_one_swap(
    receive, publish_to, tmp_path
):
    trainer, late, slow = tensors(0), tensors(1), tensors(2)
    publisher = publish_to(trainer, store=Store(tmp_path, anchor_every=4))
    advance(publisher, trainer, [1])
    receiver = receive(slow, follow=tmp_path)
    await_step(receiver, 1)
    with receiver.pin():
        advance(publisher, trainer, [2])
        outside.until(lambda: status_of(receiver)["staged"])
        advance(publisher, trainer, range(3, 8))
        outside.until(lambda: following(receiver)["versions_behind"] == 6)
        assert "6 versions behind" in outside.run("status", receiver.url).stdout
        with urllib.request.urlopen(receiver.url + "/metrics", timeout=30) as metrics:
            assert b"weightsync_follower_versions_behind 6\n" in metrics.read()
    joined = receive(late, follow=tmp_path)
    for each, engine, swaps in ((receiver, slow, 3), (joined, late, 1)):
        await_step(each, 7)
        assert_same(engine, trainer)
        assert status_of(each)["totals"]["versions"] == swaps
    assert received(receiver) < 1.2 * trainer["large"].nbytes


def test_a_delta_that_would_not_pay_is_an_anchor(publish_to, tmp_path):
    trainer = tensors()
    publisher = publish_to(trainer, store=tmp_path)
    (first, second), _ = advance(publisher, trainer, [1, 2])
    assert second.bytes_stored < first.bytes_stored / 100
    trainer["large"].normal_()
    assert publisher.publish(3).wait().stored == "anchor"
    assert len(list((tmp_path / "deltas").iterdir())) == 1


def test_engines_a_store_and_checkpoints_take_one_publish_in_their_own_dtypes(
    receive, publish_to, tmp_path
):
    trainer = models.llama()
    direct, far = (models.llama(seed).bfloat16() for seed in (1, 2))
    receiver = receive(far, follow=tmp_path / "store")
    checkpoints = weightsync.Checkpoints(tmp_path / "ckpt", every=1, dtype=torch.float32)
    publisher = publish_to(
        trainer, receive(direct), store=tmp_path / "store", checkpoints=checkpoints
    )
    for step in (1, 2, 3):
        nudge(trainer, step)
        report = publisher.publish(step).wait()
    await_step(receiver, 3)
    assert report.stored == "delta" and report.metrics()["weightsync/bytes_stored"] > 0
    for engine in (direct, far):
        assert_same(engine, weights_of(trainer, torch.bfloat16))
    assert_same(type(trainer).from_pretrained(report.checkpoint), trainer)


def test_an_adapter_that_is_not_merged_goes_alone_and_only_onto_its_own_base(
    receive, publish_to, tmp_path
):
    trainer, engine, other = (models.with_lora(models.llama(seed)) for seed in (0, 0, 1))
    models.perturb(trainer)
    publish_to(trainer, store=tmp_path, merge=False).publish(1).wait()
    await_step(receive(engine, follow=tmp_path, swap="copy"), 1)
    assert_same(engine, trainer)
    await_error(receive(other, follow=tmp_path, swap="copy"), "the adapter's own base")


def test_a_loader_gets_each_version(receive, publish_to, tmp_path):
    trainer, loaded = tensors(), {}
    receiver = receive(lambda pairs: loaded.update(copy_of(dict(pairs))), follow=tmp_path)
    publisher = publish_to(trainer, store=tmp_path)
    for step in (1, 2, 3):
        advance(publisher, trainer, [step])
        await_step(receiver, step)
        assert_same(loaded, trainer)
    assert received(receiver) < 1.2 * trainer["large"].nbytes


def test_workers_take_their_slices(receive, publish_to, tmp_path):
    trainer, name = {"large": tensors()["large"]}, secrets.token_hex()
    parts = [torch.zeros(400, 750, dtype=torch.bfloat16) for _ in range(2)]

    def start(rank):
        slot = Slot("large", parts[rank], shape=(400, 1500), offsets=(0, 750 * rank))
        return receive([slot], workers=Workers(rank, 2, name=name), follow=tmp_path)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(start, (0, 1))
    publisher = publish_to(trainer, store=tmp_path)
    for steps in ([1], [2], [3, 4, 5]):
        advance(publisher, trainer, steps)
        await_step(first, steps[-1])
        assert_same({"large": torch.cat(parts, 1)}, trainer)


DAMAGES = {
    "missing": lambda path: path.unlink(),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "flipped": flip_a_bit,
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "pattern", ["versions/*", "deltas/*/part-0", "anchors/*/*.safetensors", "anchors/*/anchor.json"]
)
def test_a_damaged_object_is_never_served_and_the_next_anchor_repairs_the_engine(
    pattern, damage, receive, publish_to, tmp_path
):
    if (pattern, damage) == ("versions/*", "missing"):
        pytest.skip("that version was then never visible")
    trainer, engine = tensors(0), tensors(1)
    publisher = publish_to(trainer, store=Store(tmp_path, anchor_every=2))
    advance(publisher, trainer, [1, 2])
    DAMAGES[damage](path := max(tmp_path.glob(pattern)))
    receiver = receive(engine, follow=tmp_path)
    await_error(receiver, str(path.parent if path.suffix == ".safetensors" else path))
    assert receiver.version is None and outside.run("status", receiver.url).returncode == 1
    assert "it cannot follow" in outside.run("doctor", receiver.url).stdout
    with receiver.pin():
        assert_same(engine, tensors(1))
    advance(publisher, trainer, [3])
    await_step(receiver, 3)
    assert_same(engine, trainer)


def test_an_engine_whose_weights_have_drifted_starts_from_the_anchor(receive, publish_to, tmp_path):
    trainer, engine = tensors(0), tensors(1)
    receiver, publisher = receive(engine, follow=tmp_path), publish_to(trainer, store=tmp_path)
    for step in (1, 2):
        engine["large"][5] = 0
        advance(publisher, trainer, [step])
        await_step(receiver, step)
        assert_same(engine, trainer)


def test_pruning_keeps_what_the_last_versions_need_and_a_reader_that_lost_the_race_recovers(
    receive, tmp_path
):
    trainer, engine = tensors(0), tensors(1)
    (tmp_path / "anchors" / "mine").mkdir(parents=True)
    receiver = receive(engine, follow=tmp_path)
    with weightsync.Publisher(trainer, store=Store(tmp_path, anchor_every=3, keep_last=2)) as ours:
        advance(ours, trainer, [1])
        await_step(receiver, 1)
        with receiver.pin():
            advance(ours, trainer, [2])
            outside.until(lambda: status_of(receiver)["staged"])
            advance(ours, trainer, range(3, 6))
            ours.release()
    steps = [json.loads(each.read_text())["step"] for each in entries_of(tmp_path)]
    assert steps == [4, 5] and len(list(tmp_path.glob("anchors/*"))) == 2
    assert not list(tmp_path.glob("writers/*"))
    await_step(receiver, 5)
    assert_same(engine, trainer)


def test_the_later_publisher_wins_once_it_has_published_whatever_its_step(
    receive, publish_to, tmp_path
):
    old, new, engine = tensors(0), tensors(1), tensors(2)
    receiver = receive(engine, follow=tmp_path)
    first, second = (publish_to(model, store=tmp_path) for model in (old, new))
    second.explain()
    advance(first, old, [8, 9])
    await_step(receiver, 9)
    advance(second, new, [3])
    for _ in range(2):
        with pytest.raises(weightsync.Fenced, match="newer trainer has taken the store over"):
            advance(first, old, [10])
    await_step(receiver, 3)
    assert_same(engine, new)


def test_a_writer_whose_clock_is_behind_still_follows_the_last(receive, publish_to, tmp_path):
    (tmp_path / "writers").mkdir()
    (tmp_path / "writers" / f"{5 * 10**15}-{'a' * 16}").touch()
    for step in (1, 2):
        with weightsync.Publisher(tensors(step), store=tmp_path) as publisher:
            publisher.publish(step)
        shutil.rmtree(tmp_path / "writers")
    await_step(receive(tensors(), follow=tmp_path), 2)


def test_another_run_is_refused(publish_to, tmp_path):
    ours, theirs = (publish_to(tensors(), store=tmp_path, run_id=name) for name in ("ours", "no"))
    ours.publish(1).wait()
    for start in (lambda: publish_to(tensors(), store=tmp_path), lambda: theirs.publish(1).wait()):
        with pytest.raises(weightsync.Fenced, match="belongs to the run 'ours'"):
            start()
    publish_to(tensors(), store=tmp_path, run_id="ours").publish(1).wait()


def test_a_rollback_of_the_store_reaches_every_follower_and_lasts_until_the_next_version(
    receive, publish_to, tmp_path
):
    trainer, engines = tensors(0), [tensors(1), tensors(2)]
    publisher = publish_to(trainer, store=tmp_path)
    receivers, versions = [receive(engines[0], follow=tmp_path)], {}
    for step in (1, 2, 3):
        versions |= advance(publisher, trainer, [step])[1]
        await_step(receivers[0], step)
    assert "go back to step 2" in outside.run("rollback", tmp_path).stdout
    assert "goes back only one version" in outside.run("rollback", tmp_path).stderr
    assert "step 2 after a rollback, versions kept: 3" in outside.run("status", tmp_path).stdout
    assert "there is no store" in outside.run("rollback", tmp_path / "mistyped").stderr
    receivers.append(receive(engines[1], follow=tmp_path))
    for step in (2, 4):
        if step == 4:
            versions |= advance(publisher, trainer, [4])[1]
        for receiver, engine in zip(receivers, engines, strict=True):
            await_step(receiver, step)
            assert_same(engine, versions[step])
    assert status_of(receivers[0])["totals"]["rollbacks"] == 1
    assert received(receivers[0]) < 1.2 * trainer["large"].nbytes


def test_a_rollback_of_one_engine_is_not_undone_by_its_store(receive, publish_to, tmp_path):
    trainer, engine = tensors(0), tensors(1)
    receiver, publisher = receive(engine, follow=tmp_path), publish_to(trainer, store=tmp_path)
    for step in (1, 2):
        advance(publisher, trainer, [step])
        await_step(receiver, step)
    assert receiver.rollback() == 1
    assert outside.run("status", receiver.url).returncode == 0 and receiver.version == 1
    advance(publisher, trainer, [3])
    await_step(receiver, 3)
    assert_same(engine, trainer)
    assert status_of(receiver)["totals"]["versions"] == 3


def test_a_store_never_overrules_a_live_trainer_nor_brings_back_one_that_it_replaced(
    receive, publish_to, tmp_path
):
    old, new, engine = tensors(0), tensors(1), tensors(2)
    receiver = receive(engine, follow=tmp_path)
    witness = receive(tensors(), follow=tmp_path)
    first = publish_to(old, receiver, store=tmp_path, require=0)
    first.publish(1).wait()
    with weightsync.Publisher(new, engines=receiver.url) as second:
        second.publish(50).wait()
    assert "newer trainer" in first.publish(2).wait().left_behind[receiver.url]
    await_step(witness, 2)
    outside.until(lambda: not following(receiver)["behind"])
    assert_same(engine, new)


def test_what_a_connected_trainer_has_not_sent_is_served_once_it_has_gone(receive, tmp_path):
    trainer, engine = tensors(0), tensors(1)
    receiver = receive(engine, follow=tmp_path, swap="copy")
    with weightsync.Publisher(trainer, engines=receiver.url, store=tmp_path) as publisher:
        versions = advance(publisher, trainer, [1, 2])[1]
        await_step(receiver, 2)
        assert outside.run("rollback", tmp_path).returncode == 0
        outside.until(lambda: following(receiver)["behind"])
        assert receiver.version == 2
    await_step(receiver, 1)
    assert_same(engine, versions[1])


def test_a_push_is_neither_cut_off_nor_undone_by_the_retries_of_a_damaged_version(
    receive, publish_to, tmp_path
):
    store, engine = tmp_path / "store", tensors(1)
    publish_to(tensors(0), store=store).publish(1).wait()
    publish_to(tensors(2), checkpoints=tmp_path / "ckpt").save(9).wait()
    (weights,) = store.glob("anchors/*/*.safetensors")
    weights.rename(tmp_path / "away")
    receiver = receive(engine, follow=store)
    await_error(receiver, "it is missing")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with receiver.pin():
            pushing = pool.submit(outside.run, "push", tmp_path / "ckpt/step-9", receiver.url)
            outside.until(lambda: status_of(receiver)["staged"])
            (tmp_path / "away").rename(weights)
            await_error(receiver, "a push is in progress")
        assert pushing.result().returncode == 0
    await_step(receiver, 9)
    assert_same(engine, tensors(2))


@pytest.mark.parametrize("secret", ["me:SEC@RET@", "me:SEC/RET@", "SECRET@"])
def test_a_urls_password_and_query_are_never_shown(secret):
    url = f"nowhere://{secret}host/run?signature=SECRET"
    with pytest.raises(weightsync.Error, match="cannot use nowhere://host/run") as refusal:
        weightsync.Receiver(tensors(rows=1), listen=None, follow=url)
    printed = outside.run("rollback", url).stderr
    assert "nowhere://host/run" in printed
    assert not any(part in f"{refusal.value}{printed}{Store(url)}" for part in ("SEC", "RET"))


@pytest.mark.parametrize("url", ["{}", "local://{}"])
def test_a_relay_follows_for_its_engines_and_after_its_restart_too(url, receive, tmp_path):
    trainer, engines, url = tensors(0), [tensors(1), tensors(2)], url.format(tmp_path / "new")
    receivers = [receive(engines[0]), receive(engines[1], swap="in_place")]
    command = *(each.url for each in receivers), "--follow", url

    def assert_served(step):
        outside.until(lambda: [each.version for each in receivers] == [step, step])
        for receiver, engine in zip(receivers, engines, strict=True):
            with receiver.pin():
                assert_same(engine, trainer)

    with weightsync.Publisher(trainer, store=url) as publisher:
        for steps in ([1, 2], [3]):
            with outside.relaying(*command) as relay:
                if steps == [3]:
                    outside.until(lambda: outside.status(relay.url)["version"] == 2)
                for step in steps:
                    advance(publisher, trainer, [step])
                    assert_served(step)
                assert outside.status(relay.url)["follow"]["store"] == url
    assert [status_of(each)["totals"]["versions"] for each in receivers] == [3, 3]


def test_serve_follows(publish_to, tmp_path):
    models.llama(1).save_pretrained(tmp_path / "start")
    publish_to(models.llama(), store=tmp_path / "store").publish(7).wait()
    with outside.serving(tmp_path / "start", "--follow", str(tmp_path / "store")) as url:
        outside.until(lambda: outside.status(url)["version"] == 7)
        assert outside.run("verify", url, *(tmp_path / "store/anchors").iterdir()).returncode == 0


def test_an_engine_that_would_compute_something_else_says_why(receive, publish_to, tmp_path):
    publish_to(models.llama(), store=tmp_path).publish(1).wait()
    for engine, text in [
        (models.llama().bfloat16(), "Give the Publisher the engine's dtype"),
        (models.llama(hidden_act="gelu"), 'hidden_act is "silu" in the trainer'),
        (models.llama(num_hidden_layers=1), "is in the trainer but not in the engine"),
    ]:
        await_error(receive(engine, follow=tmp_path), text)


def test_a_version_with_nan_never_becomes_visible(publish_to, tmp_path):
    trainer = tensors()
    publisher = publish_to(trainer, store=tmp_path)
    publisher.publish(1).wait()
    trainer["small"][0] = torch.nan
    with pytest.raises(weightsync.NonFinite, match="small"):
        publisher.publish(2)
    assert len(entries_of(tmp_path)) == 1


def test_what_cannot_work_is_refused_by_the_constructor(tmp_path):
    (tmp_path / "file").touch()
    for options, text in [
        ({"store": tmp_path, "snapshot": False}, "needs snapshot=True"),
        ({"store": tmp_path, "checkpoints": f"{tmp_path}/"}, "a folder each"),
        ({"store": tmp_path / "file"}, "is a file"),
        ({"store": "nowhere://user:secret@run"}, "cannot use nowhere://run"),
        ({"store": 7}, "store must be a folder or a URL"),
        ({"store": ""}, "store must be a folder or a URL"),
    ]:
        with pytest.raises(weightsync.Error, match=text):
            weightsync.Publisher(tensors(rows=1), **options)
    for options in ({"anchor_every": 0}, {"anchor_every": 2.5}, {"keep_last": 0}):
        with pytest.raises(weightsync.Error, match=f"{next(iter(options))} must be a whole"):
            Store(tmp_path, **options)
    with pytest.raises(weightsync.Error, match=r"in_place.*would overwrite the weights"):
        weightsync.Receiver(tensors(rows=1), listen=None, follow=tmp_path, swap="in_place")
