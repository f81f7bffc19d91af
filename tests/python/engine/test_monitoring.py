"""Metrics, reports, logs, the live table and the OpenAPI file."""

import contextlib
import http.client
import json
import logging
import subprocess
from pathlib import Path

import mlflow
import pytest
from prometheus_client.parser import text_string_to_metric_families

import outside
import weightsync
from outside import until
from plain import model, send

OPENAPI = Path(__file__).parents[3] / "docs/openapi.yaml"


def scraped(url):
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {sample.name: sample.value for family in families for sample in family.samples}


def test_prometheus_reads_the_metrics(receive, publish_to):
    receiver, trainer = receive(model(), wait_for_version=True, swap_timeout=0.05), model()
    assert scraped(receiver.url)["weightsync_ready"] == 0
    assert "weightsync_version" not in scraped(receiver.url)
    publisher = publish_to(trainer, receiver)
    for step in (11, 12):
        send(publisher, trainer, step).wait()
    receiver.rollback()
    with receiver.pin(), pytest.raises(weightsync.EngineError):
        send(publisher, trainer, 13).wait()
    expected = {
        "ready": 1,
        "version": 11,
        "versions_total": 2,
        "rollbacks_total": 1,
        "failures_total": 1,
    }
    expected["received_bytes_total"] = 3 * sum(each.nbytes for each in trainer.parameters())
    found = scraped(receiver.url)
    assert {name: found[f"weightsync_{name}"] for name in expected} == expected


def test_a_report_has_each_phase_and_engine_and_mlflow_takes_it(receive, publish_to, tmp_path):
    receivers, trainer = [receive(model()), receive(model())], model()
    report = (
        publish_to(trainer, *receivers, checkpoints=tmp_path / "run").publish(1, save=True).wait()
    )
    assert report.phases.keys() == {"wait", "connect", "capture", "stage", "commit", "save"}
    assert all(0 < seconds <= report.seconds for seconds in report.phases.values())
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    run = client.create_run(client.create_experiment("test", str(tmp_path))).info.run_id
    for key, value in report.metrics().items():
        client.log_metric(run, key, value)
    logged = client.get_run(run).data.metrics
    sent = [value for key, value in logged.items() if "/engine/" in key and "bytes" in key]
    assert sent == [sum(each.nbytes for each in trainer.parameters())] * 2
    assert logged["weightsync/phase/stage_seconds"] == report.phases["stage"]


def test_the_core_logs_through_pythons_logging(receive, publish_to, caplog):
    caplog.set_level(logging.INFO, "weightsync")
    gone, trainer = receive(model()), model()
    publisher = publish_to(trainer, gone, receive(model()), require=1)
    gone.close()
    for step in (1, 2, 3):
        send(publisher, trainer, step).wait()
    until(lambda: "serving step 3" in caplog.text)
    (warning,) = (each for each in caplog.records if gone.url in each.getMessage())
    assert (warning.name, warning.levelname) == ("weightsync", "WARNING")


def test_a_callers_text_stays_on_its_line(receive, publish_to, caplog):
    def fail(step):
        raise ValueError("first\n2forged %s {} \x1b[2J")

    with pytest.raises(weightsync.EngineError):
        publish_to(model(), receive(model(), on_commit=fail)).publish(1).wait()
    until(lambda: r"first\x0a2forged %s {} \x1b[2J" in caplog.text)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_watch_follows_the_fleet(receive, publish_to, flags):
    receiver = receive(model())
    with outside.dead_engine(accepts=False) as dead:
        command = [outside.COMMAND, "status", "--watch", *flags, receiver.url, dead]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
            assert watch.stdout.readline()
            publish_to(model(), receiver).publish(4242).wait()
            line = next(
                line
                for line in watch.stdout
                if "4242" in line.replace(receiver.url, "").split() or '"version":4242' in line
            )
            if flags:
                assert [each["state"] for each in json.loads(line)] == ["serving", "unreachable"]
            else:
                assert line.split()[:3] == [receiver.url, "serving", "4242"]
                assert watch.stdout.readline().split()[:2] == [dead, "unreachable"]
            watch.stdout.close()
            assert watch.wait(30) == 0


def test_the_server_keeps_to_its_openapi_file(receive, publish_to, tmp_path):
    receiver, trainer = receive(model(), token="t"), model()
    publisher = publish_to(trainer, receiver, token="t")
    for step in (1, 2):
        send(publisher, trainer, step).wait()
    command = [
        Path(outside.COMMAND).with_name("schemathesis"),
        "run",
        OPENAPI,
        "--url",
        receiver.url,
    ]
    command += ["--header=Authorization: Bearer t", "--seed=1", "--max-examples=20", "--checks=all"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert done.returncode == 0, done.stdout
    send(publisher, trainer, 3).wait()
