"""Many engines, of which some come, go or lag. tests/chaos kills and freezes real ones."""

import pickle
import socket
import threading

import pytest
import torch
import torch.distributed as dist

import models
import outside
import ranks
import weightsync
from outside import request, status, until
from plain import filled, model, send, shared_files, value_of
from reference import assert_same
from stand_ins import Vllm
from wrappings import fsdp2


def address_of(receiver):
    return receiver.url.removeprefix("http://")


@pytest.mark.parametrize(
    "require,is_enough", [(2, True), (0.6, True), (0.7, False), ("all", False)]
)
def test_require_says_how_many_must_take_a_version(
    receive, publish_to, transport, require, is_enough
):
    engines, trainer = [model() for _ in "abc"], model()
    receivers = [receive(engine) for engine in engines]
    publisher = publish_to(trainer, *receivers, require=require, transport=transport)
    assert send(publisher, trainer, 1).wait().left_behind == {}
    receivers[0].close()
    for step in (2, 3):
        if is_enough:
            report = pickle.loads(pickle.dumps(send(publisher, trainer, step).wait()))
            assert [each.name for each in report.engines] == [each.url for each in receivers[1:]]
            assert "cannot connect" in report.left_behind[receivers[0].url]
        else:
            with pytest.raises(weightsync.EngineError, match=receivers[0].url):
                send(publisher, trainer, step).wait()
        assert list(map(value_of, engines)) == [1, *[step if is_enough else 1] * 2]


@pytest.mark.parametrize("require", [-1, 1.5, "most", "2", True, None, float("nan")])
def test_a_requirement_that_is_none_is_refused(require):
    with pytest.raises(weightsync.Error, match="require must be"):
        weightsync.Publisher(model(), require=require)


def test_more_cannot_be_required_than_are_listed(receive, publish_to):
    with pytest.raises(weightsync.EngineError, match="2 engines, as only 1 are listed"):
        publish_to(model(), receive(model()), require=2)


@pytest.mark.parametrize("accepts", [False, True])
@pytest.mark.parametrize("snapshot", [True, False])
def test_an_engine_that_is_not_needed_is_not_waited_for(receive, accepts, snapshot):
    engine, trainer = model(), model()
    with outside.dead_engine(accepts) as dead:
        options = {"require": 1, "timeout": 1e6, "snapshot": snapshot}
        with weightsync.Publisher(
            trainer, engines=[dead, receive(engine).url], **options
        ) as publisher:
            for step in (1, 2):
                assert list(send(publisher, trainer, step).wait().left_behind) == [dead]
    assert value_of(engine) == 2


def test_a_pin_that_is_never_released_leaves_its_engine_behind_until_it_is(receive, publish_to):
    stuck, well, trainer = receive(slow := model(), swap_timeout=0.2), receive(model()), model()
    publisher = publish_to(trainer, stuck, well, require=1, timeout=5)
    with stuck.pin():
        assert "pin(s) still open" in send(publisher, trainer, 1).wait().left_behind[stuck.url]
        assert (stuck.version, well.version) == (None, 1)
    until(lambda: stuck.version == 1)
    assert value_of(slow) == 1


def test_a_commit_that_fails_on_one_engine_is_told_and_shown_and_healed(receive, publish_to):
    stuck, well, trainer = receive(model(), swap_timeout=0.1), receive(model()), model()
    publisher = publish_to(trainer, stuck, well)
    send(publisher, trainer, 1).wait()
    with stuck.pin(), pytest.raises(weightsync.EngineError, match="other engines serve"):
        send(publisher, trainer, 2).wait()
    assert "serve 2 different versions" in outside.run("status", stuck.url, well.url).stdout
    send(publisher, trainer, 3).wait()
    assert "different" not in outside.run("status", stuck.url, well.url).stdout


@pytest.mark.parametrize("other", [torch.nn.Linear(2, 2), model(dtype=torch.float16)])
def test_a_newcomer_that_does_not_fit_is_left_behind(receive, stack, other):
    trainer, urls = model(), [receive(engine := model(dtype=torch.bfloat16)).url]
    publisher = stack.enter_context(weightsync.Publisher(trainer, engines=lambda: urls, require=1))
    send(publisher, trainer, 1).wait()
    urls.insert(0, receive(other).url)
    for step in (2, 3):
        assert ".weight" in send(publisher, trainer, step).wait().left_behind[urls[0]]
    assert value_of(engine) == 3


def test_engines_come_and_go(receive, stack, transport, swap):
    trainer, urls = model(), []
    publisher = weightsync.Publisher(trainer, engines=lambda: urls, transport=transport, timeout=5)
    stack.enter_context(publisher)
    assert send(publisher, trainer, 1).wait().engines == ()
    first = receive(early := model(), swap=swap, wait_for_version=True)
    assert request(first.url, "/ready")[0] == 503 and request(first.url, "/health")[0] == 200
    urls.append(first.url)
    until(lambda: request(first.url, "/ready")[0] == 200)
    assert (first.version, value_of(early)) == (1, 1)
    send(publisher, trainer, 2).wait()

    urls[0] = receive(late := model(), swap=swap).url
    for step in range(3, 8):
        assert [each.name for each in send(publisher, trainer, step).wait().engines] == urls
    assert (value_of(early), value_of(late)) == (2, 7)


def test_a_list_that_cannot_be_had_stays_as_it_was(receive, stack, caplog):
    answers, trainer = [[receive(engine := model()).url]], model()
    publisher = stack.enter_context(weightsync.Publisher(trainer, engines=lambda: answers[0]))
    answers.clear()
    send(publisher, trainer, 1).wait()
    assert value_of(engine) == 1
    until(lambda: "listing them has failed: IndexError" in caplog.text)
    with pytest.raises(weightsync.Error, match="must return URLs, not 8001"):
        weightsync.Publisher(trainer, engines=lambda: [8001])


@pytest.mark.parametrize("fails_between", [False, True])
def test_a_restarted_engine_catches_up_with_no_call(receive, publish_to, transport, fails_between):
    old, trainer = receive(model()), model()
    publisher = publish_to(trainer, old, transport=transport, timeout=5)
    report = send(publisher, trainer, 1).wait()
    old.close()
    if fails_between:
        with pytest.raises(weightsync.EngineError):
            send(publisher, trainer, 2).wait()
    filled(trainer, 9)  # training goes on
    new = receive(engine := model(), listen=address_of(old))
    until(lambda: new.version == 1)
    assert (new.version_id, value_of(engine)) == (report.version_id, 1)
    assert send(publisher, trainer, 3).wait().engines[0].transport == transport
    assert value_of(engine) == 3


def test_a_plugin_that_restarts_on_another_port_catches_up(receive, publish_to):
    class StandInWithPlugin(Vllm):
        def get_server_info(self, config_format):
            return {"vllm_config": {"weight_transfer_config": {"backend": "weightsync"}}}

        def post_collective_rpc(self, method, args):
            return {"results": [{"port": int(self.plugin.url.rpartition(":")[2])}]}

    with StandInWithPlugin(None) as vllm:
        vllm.plugin = old = receive(model())
        publisher = publish_to(trainer := model(), vllm, timeout=5)
        send(publisher, trainer, 1).wait()
        vllm.plugin = new = receive(engine := model())
        old.close()
        until(lambda: new.version == 1)
        send(publisher, trainer, 2).wait()
        assert value_of(engine) == 2


def test_an_engine_that_is_slow_to_catch_up_holds_no_publish_up(receive, stack):
    trainer, urls = model(), [receive(model()).url]
    options = {"require": 1, "timeout": 20}
    publisher = stack.enter_context(weightsync.Publisher(trainer, engines=lambda: urls, **options))
    send(publisher, trainer, 1).wait()
    late = receive(engine := model())
    with late.pin():
        urls.append(late.url)
        until(lambda: status(late.url)["staged"])
        update = send(publisher, trainer, 2)
        assert late.version is None
    assert update.wait().left_behind == {} and value_of(engine) == 2


def test_content_decides_who_is_behind_and_not_the_step(receive, stack, tmp_path):
    same, other = receive(model()), receive(stale := model())
    for receiver, value, step in ((same, 5, 99), (other, 4, 5)):
        with weightsync.Publisher(model(value), engines=[receiver.url]) as earlier:
            earlier.publish(step)
    urls = []
    publisher = stack.enter_context(weightsync.Publisher(model(5), engines=lambda: urls, timeout=5))
    publisher.publish(5).wait()
    urls += [same.url, other.url]
    until(lambda: status(other.url)["totals"]["versions"] == 2)
    assert value_of(stale) == 5 and status(same.url)["totals"]["versions"] == 1
    assert "different" not in outside.run("status", *urls).stdout


def test_a_peer_brings_an_engine_up_to_date(receive, publish_to, swap):
    trainer, peer, new = (
        models.llama(),
        receive(models.llama(1), swap=swap),
        receive(engine := models.llama(2)),
    )
    assert "no version to hand on" in outside.run("push", peer.url, new.url).stderr
    publisher = publish_to(trainer, peer)
    publisher.publish(7).wait()
    assert "serves step 7" in outside.run("push", peer.url, new.url).stdout
    assert_same(engine, trainer)
    assert status(new.url)["digest"] == status(peer.url)["digest"]
    publisher.publish(8).wait()


def test_a_peer_whose_weights_have_changed_is_refused(receive, publish_to):
    peer, new = receive(damaged := model()), receive(model())
    publish_to(model(1), peer).publish(1).wait()
    damaged[1].bias[3] = 2
    done = outside.run("push", peer.url, new.url)
    assert done.returncode == 1 and "1.bias has changed" in done.stderr and new.version is None


def test_a_backlog_skips_to_the_newest_in_bounded_memory_and_skips_no_save(
    receive, publish_to, tmp_path
):
    receiver, trainer, before = receive(engine := model()), model(), len(shared_files())
    publisher = publish_to(trainer, receiver, backlog="skip", checkpoints=tmp_path)
    with receiver.pin():
        updates = [send(publisher, trainer, step, save=step % 40 == 0) for step in range(1, 101)]
        assert len(shared_files()) - before <= 5
    reports = [update.wait() for update in updates]
    assert [report.step for report in reports if not report.skipped] == [1, 100]
    assert value_of(engine) == 100
    for step in (40, 80):
        weightsync.resume(reports[step - 1].checkpoint, found := model(), weights_only=True)
        assert value_of(found) == step


def test_by_default_a_publish_waits_for_the_one_before(receive, publish_to):
    served, trainer = [], model()
    receiver = receive(model(), on_commit=served.append)
    publisher = publish_to(trainer, receiver)
    with receiver.pin():
        send(publisher, trainer, 1)
        (second := threading.Thread(target=send, args=(publisher, trainer, 2))).start()
        second.join(0.3)
        assert second.is_alive()
    second.join()
    publisher.close()
    assert served == [1, 2]


def test_a_trainer_from_an_earlier_step_takes_over_and_the_old_one_spoils_nothing(
    receive, publish_to
):
    receiver, old, new = receive(engine := model(), swap_timeout=0.1), model(), model()
    fenced = publish_to(old, receiver)
    for step in (8, 9):
        send(fenced, old, step).wait()
    publisher = publish_to(new, receiver)
    with receiver.pin(), pytest.raises(weightsync.EngineError, match="still open"):
        send(publisher, new, 4).wait()
    for step in (10, 11, 12):  # the engine still serves the old trainer's pages
        with pytest.raises(weightsync.Fenced):
            send(fenced, old, step, save=False).wait()
        assert value_of(engine) == 9
    send(publisher, new, 5).wait()
    assert (receiver.version, value_of(engine)) == (5, 5)


def test_an_old_trainer_does_not_take_an_engine_that_has_never_met_it(receive, stack):
    urls, receiver = [], receive(model())
    old = stack.enter_context(weightsync.Publisher(model(1), engines=lambda: urls))
    new = stack.enter_context(
        weightsync.Publisher(model(2), engines=[receive(model()).url, receiver.url])
    )
    new.publish(2).wait()
    urls.append(receiver.url)
    with pytest.raises(weightsync.Fenced, match="newer trainer"):
        old.publish(1).wait()
    new.close()
    old.publish(1).wait()


def test_only_the_same_run_takes_over_until_it_closes(receive, publish_to):
    receiver = receive(engine := model())
    first = publish_to(model(1), receiver, run_id="run é")
    first.publish(1).wait()
    for other in ("another", None):
        with pytest.raises(weightsync.Fenced, match="belongs to the run 'run é'"):
            publish_to(model(2), receiver, run_id=other)
    with (
        pytest.raises(ZeroDivisionError),
        weightsync.Publisher(model(3), engines=receiver.url, run_id="run é") as second,
    ):
        second.publish(2).wait()
        1 / 0  # noqa: B018
    with pytest.raises(weightsync.Fenced, match="belongs"):
        publish_to(model(2), receiver)
    publish_to(model(3), receiver, run_id="run é").close()  # with no version
    publish_to(model(4), receiver, run_id="another").publish(4).wait()
    assert value_of(engine) == 4


@pytest.mark.parametrize("how", ["rolled back", "taken over"])
def test_a_version_that_was_replaced_is_not_handed_to_newcomers(receive, publish_to, stack, how):
    first, late, trainer, looks = receive(model()), receive(model()), model(), []

    def urls():
        looks.append(None)
        return [first.url, late.url] if is_listed else [first.url]

    is_listed = False
    publisher = stack.enter_context(weightsync.Publisher(trainer, engines=urls, timeout=2))
    for step in (1, 2):
        send(publisher, trainer, step).wait()
    first.rollback() if how == "rolled back" else publish_to(model(), first).publish(0).wait()
    is_listed = True
    looks.clear()
    until(lambda: len(looks) > 3)
    assert late.version is None and outside.run("status", late.url, "--has-version").returncode == 1


def test_a_version_in_the_backlog_is_not_skipped_for_one_that_is_refused(receive, publish_to):
    receiver, trainer = receive(engine := model()), model()
    publisher = publish_to(trainer, receiver, backlog="skip")
    with receiver.pin():
        last = [send(publisher, trainer, step) for step in (1, 2)][-1]
        filled(trainer, torch.nan)
        with pytest.raises(weightsync.NonFinite):
            publisher.publish(3)
    assert not last.wait().skipped and value_of(engine) == 2


def test_a_run_lets_go_of_engines_that_it_no_longer_lists_and_of_its_loaders(receive, stack):
    receiver = receive(model())
    urls = [receiver.url]
    options = {"engines": lambda: urls, "run_id": "a", "timeout": 2}
    stack.enter_context(weightsync.Publisher(model(), **options)).publish(1).wait()
    assert status(receiver.url)["trainer"]["run_id"] == "a"
    urls = []
    until(lambda: status(receiver.url)["trainer"]["run_id"] == "")

    loader = receive(list)
    with weightsync.Publisher(model(), engines=loader, run_id="a") as publisher:
        publisher.publish(1)
        with pytest.raises(weightsync.Fenced):
            weightsync.Publisher(model(), engines=loader, run_id="b")
    weightsync.Publisher(model(), engines=loader, run_id="b").close()


def test_a_borrower_that_stalls_holds_no_update_up(receive, publish_to):
    peer = receive({"w": torch.zeros(1 << 23)})
    publisher = publish_to({"w": torch.ones(1 << 23)}, peer, timeout=30)
    publisher.publish(1).wait()
    offer = request(peer.url, "/v1/weights/offer_download", {})[1]
    with socket.create_connection(("127.0.0.1", int(offer["port"])), timeout=30) as borrower:
        borrower.sendall(offer["key"].encode())
        call = peer.url, "/v1/weights/download", offer | {"timeout": 1000}
        (sending := threading.Thread(target=request, args=call)).start()
        assert borrower.recv(1)
        publisher.publish(2).wait()
    sending.join()


def test_a_loader_that_throws_midway_is_heard_of_at_once(receive, publish_to):
    def load_weights(weights):
        next(weights), next(weights)
        raise MemoryError("no room")

    publisher = publish_to(model(), receive(load_weights), timeout=1e6, dtype=torch.float32)
    with pytest.raises(weightsync.EngineError, match="no room"):
        publisher.publish(1).wait()


def sharded_ranks_feed_a_fleet_that_changes(folder):
    trainer, urls, is_first = fsdp2(models.llama()), [], dist.get_rank() == 0
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = ranks.from_rank_0(held.getsockname()[1])
    with ranks.engine_on_rank_0(models.llama(1)) as steady:
        urls += [steady, f"127.0.0.1:{port}"] if is_first else []
        options = {"require": 1, "backlog": "skip", "timeout": 10}
        with weightsync.Publisher(trainer, engines=lambda: urls, **options) as publisher:
            for step in (1, 3):
                assert list(publisher.publish(step).wait().left_behind) == [
                    f"http://127.0.0.1:{port}"
                ]
                late = models.llama(2)
                if is_first:
                    receiver = weightsync.Receiver(late, listen=f"127.0.0.1:{port}")
                    until(lambda: receiver.version == step)  # noqa: B023
                    assert_same(late, models.llama())
                assert len(publisher.publish(step + 1).wait().engines) == 2
                if is_first:
                    receiver.close()
                dist.barrier()


CASES = {"a_fleet_that_changes": sharded_ranks_feed_a_fleet_that_changes}


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(case):
    ranks.assert_passes(__name__, 2, case)
