"""Going back one version, on one engine or on several together."""

import pytest
import torch

import outside
import weightsync
from outside import relaying, request, status, until
from plain import file_under, filled, model, send, value_of


def publish_nan(publisher, trainer):
    filled(trainer, torch.nan)
    with pytest.raises(weightsync.NonFinite):
        publisher.publish(99)


def at_step_2(publisher, trainer):
    """Step 1 has a checkpoint."""
    for step in (1, 2):
        send(publisher, trainer, step, save=step == 1).wait()


def test_a_rollback_needs_no_transfer_and_fences_no_trainer(receive, publish_to, transport):
    served, trainer = [], model()
    receiver = receive(engine := model(), on_commit=served.append)
    publisher = publish_to(trainer, receiver, transport=transport)
    ways = (
        receiver.rollback,
        lambda: request(receiver.url, "/v1/weights/rollback", {})[1]["version"],
        lambda: int(outside.run("rollback", receiver.url).stdout.split()[3]),
    )
    for step, way in zip((1, 3, 5), ways, strict=True):
        good = send(publisher, trainer, step).wait()
        send(publisher, trainer, step + 1).wait()
        taken = status(receiver.url)["totals"]["received_bytes"]
        assert way() == step
        assert (receiver.version_id, value_of(engine)) == (good.version_id, step)
        assert status(receiver.url)["totals"]["received_bytes"] == taken
        assert outside.run("verify", receiver.url).returncode == 0
        with pytest.raises(weightsync.EngineError, match="no earlier version"):
            receiver.rollback()
    assert served == [1, 2, 1, 3, 4, 3, 5, 6, 5]


def test_what_was_rolled_back_to_is_safe_from_the_trainer(receive, publish_to, tmp_path):
    receiver, trainer = receive(engine := model()), model()
    publisher = publish_to(trainer, receiver, transport="shm", checkpoints=tmp_path)
    for step in (1, 2):
        send(publisher, trainer, step).wait()
    receiver.rollback()
    filled(trainer, 3)
    publisher.save(3).wait()
    publish_nan(publisher, trainer)  # into the snapshot that step 1 came in
    assert value_of(engine) == 1 and file_under(engine) == "0"


def test_a_rollback_takes_a_checkpoint_where_the_version_is_gone(
    receive, publish_to, tmp_path, swap
):
    receiver, trainer = receive(engine := model(), swap=swap), model()
    publisher = publish_to(trainer, receiver, transport="shm", checkpoints=tmp_path)
    send(publisher, trainer, 1, save=True).wait()
    send(publisher, trainer, 2).wait()
    publisher.release()
    done = outside.run("rollback", receiver.url)
    assert done.returncode == 1 and "no longer holds step 1" in done.stderr
    assert (receiver.version, value_of(engine)) == (2, 2)
    assert outside.run("rollback", receiver.url, "--from", tmp_path).returncode == 0
    assert (receiver.version, value_of(engine)) == (1, 1)
    assert "no earlier" in outside.run("rollback", receiver.url, "--from", tmp_path).stderr
    send(publisher, trainer, 4).wait()


def test_no_engine_is_rolled_back_unless_all_can_be(receive, publish_to):
    able, unable, trainer = receive(model()), receive(model(), swap="copy"), model()
    publisher = publish_to(trainer, able, unable)
    for step in (1, 2):
        send(publisher, trainer, step).wait()
    assert "nothing was rolled back" in outside.run("rollback", able.url, unable.url).stderr
    assert able.version == 2


def test_engines_that_would_go_back_to_different_versions_do_not(receive, publish_to):
    receivers = [receive(model()), receive(model())]
    for receiver, steps in zip(receivers, ((1, 2), (2, 3)), strict=True):
        publisher = publish_to(trainer := model(), receiver)
        for step in steps:
            send(publisher, trainer, step).wait()
    assert "another version" in outside.run("rollback", *(each.url for each in receivers)).stderr
    assert request(receivers[0].url, "/v1/weights/rollback", {"version_id": "another"})[0] == 409
    assert [each.version for each in receivers] == [2, 3]


@pytest.mark.parametrize("by_url", [True, False])
def test_a_save_keeps_the_way_back(receive, stack, tmp_path, transport, by_url):
    receivers, trainer = [receive(engine := model()), receive(model())], model()
    engines = [each.url if by_url else each for each in receivers]
    options = {"engines": engines, "transport": transport, "checkpoints": tmp_path}
    publisher = stack.enter_context(weightsync.Publisher(trainer, **options))
    at_step_2(publisher, trainer)
    for step in (2, 3):
        filled(trainer, step)
        weightsync.resume(
            publisher.save(step).wait().checkpoint, saved := model(), weights_only=True
        )
        assert value_of(saved) == step
    assert outside.run("rollback", *(each.url for each in receivers)).returncode == 0
    assert [each.version for each in receivers] == [1, 1] and value_of(engine) == 1


@pytest.mark.parametrize("how", ["saved after its publish", "pushed to each engine apart"])
def test_a_checkpoint_with_the_same_step_and_weights_is_that_version(
    receive, publish_to, tmp_path, how
):
    receivers, trainer = [receive(engine := model(), swap="copy"), receive(model())], model()
    publisher = publish_to(trainer, *receivers, checkpoints=tmp_path)
    send(publisher, trainer, 1)
    checkpoint = publisher.save(1).wait().checkpoint
    for receiver in receivers if how.startswith("pushed") else ():
        assert outside.run("push", checkpoint, receiver.url, "--force").returncode == 0
    send(publisher, trainer, 2).wait()
    done = outside.run("rollback", *(each.url for each in receivers), "--from", tmp_path)
    assert [each.version for each in receivers] == [1, 1] and value_of(engine) == 1, done.stderr


def test_the_status_says_when_a_refused_version_has_ended_the_way_back(
    receive, publish_to, tmp_path
):
    receiver, trainer = receive(model()), model()
    at_step_2(publisher := publish_to(trainer, receiver, checkpoints=tmp_path), trainer)
    assert status(receiver.url)["previous"]["held"]
    publish_nan(publisher, trainer)
    assert not status(receiver.url)["previous"]["held"]


@pytest.mark.parametrize("pinned", ["flip", "copy", "in_place"])
def test_an_engine_that_cannot_pause_leaves_all_as_they_were(receive, publish_to, tmp_path, pinned):
    engines, trainer = {swap: model() for swap in ("flip", "copy", "in_place")}, model()
    receivers = {swap: receive(engines[swap], swap=swap, swap_timeout=0.3) for swap in engines}
    at_step_2(publish_to(trainer, *receivers.values(), checkpoints=tmp_path, timeout=5), trainer)
    command = "rollback", *(each.url for each in receivers.values()), "--from", tmp_path

    def served():
        values = []
        for swap, receiver in receivers.items():
            with receiver.pin() as version:
                values.append((version, value_of(engines[swap])))
        return values

    with receivers[pinned].pin():
        done = outside.run(*command)
    assert done.returncode == 1 and "pin(s) still open" in done.stderr
    assert f"nothing was rolled back, because of {receivers[pinned].url}" in done.stderr
    assert served() == [(2, 2)] * 3
    done = outside.run(*command)
    assert [line.split()[0] for line in done.stdout.splitlines()] == list(command[1:4]), done.stderr
    assert served() == [(1, 1)] * 3


def test_a_previous_version_that_was_damaged_is_found_before_any_engine_swaps(receive, publish_to):
    receivers, trainer = [receive(model()), receive(damaged := model(), swap="flip")], model()
    publisher = publish_to(trainer, *receivers, transport="tcp")
    send(publisher, trainer, 1).wait()
    view = damaged[0].bias.data
    send(publisher, trainer, 2).wait()
    view[0] = 5
    done = outside.run("rollback", *(each.url for each in receivers))
    assert "nothing was rolled back" in done.stderr and "no longer holds step 1" in done.stderr
    assert [each.version for each in receivers] == [2, 2]


def hold(receiver, seconds):
    """As a command does that then dies."""
    for call in ("restage", "hold"):
        body = {"rollback": "mine", "seconds": seconds}
        assert request(receiver.url, f"/v1/weights/{call}", body)[0] == 200


def test_an_engine_resumes_if_the_command_dies_and_the_trainer_waits_for_that(receive, publish_to):
    served, trainer = [], model()
    receiver = receive(model(), on_commit=served.append)
    publisher = publish_to(trainer, receiver)
    for step in (1, 2):
        send(publisher, trainer, step).wait()
    hold(receiver, 0.2)
    with receiver.pin() as version:
        assert version == 2
    assert request(receiver.url, "/v1/weights/rollback", {"rollback": "mine"})[0] == 409

    hold(receiver, 60)
    update = send(publisher, trainer, 3)
    until(lambda: status(receiver.url)["state"] == "swapping")
    request(receiver.url, "/v1/weights/abort_rollback", {"rollback": "mine"})
    update.wait()
    assert served == [1, 2, 3]


def test_a_relay_is_not_rolled_back_in_place_of_its_engines(receive):
    with relaying(url := receive(model()).url) as relay:
        assert (
            f'it is a relay. Name its engines: ["{url}"]'
            in outside.run("rollback", relay.url).stderr
        )
