"""The project in docker/, as `./run integration` has set it up."""

import json
import os
import re
import secrets
import shlex
import subprocess

import pytest

from namespaces import Namespaces, until

COMPOSE = [*shlex.split(os.environ["COMPOSE"]), "-f", "docker/compose.yaml"]
SERVICES = ("model", "engine-a0", "engine-a1", "engine-b", "trainer", "client")


class Docker:
    """Has the same methods as `Namespaces`, but uses a real Docker engine."""

    def _run(self, *words, check=True):
        command = [*COMPOSE, "-p", "weightsync-test", *words]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=check, timeout=3600)

    def up(self):
        self._run("build")
        self._run("up", "--detach")

    def execute(self, name, command):
        done = self._run("exec", "-T", name, *command, check=False)
        return done.stdout if done.returncode == 0 else None

    def restart(self, name):
        self._run("restart", "--no-deps", "--timeout=0", name)

    def exit_status(self, name):
        shown = self._run("ps", "--all", "--format={{.State}} {{.ExitCode}}", name).stdout.split()
        return int(shown[1]) if shown[0] == "exited" else None

    def logs(self, name):
        return self._run("logs", "--no-log-prefix", name).stdout

    def down(self):
        self._run("down", "--volumes", "--timeout=0")


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_TOKEN", secrets.token_hex(16))
    return os.environ["WEIGHTSYNC_TOKEN"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTAGES", "1")
    project = Docker() if os.environ["CONTAINERS"] == "docker" else Namespaces(COMPOSE, tmp_path)
    yield project
    for name in SERVICES:
        print(f"--- {name}\n{project.logs(name)[-3000:]}")
    project.down()


def test_the_dockerfile_passes_its_linter():
    files = ["docker/Dockerfile", "docker/vllm.Dockerfile"]
    subprocess.run(["hadolint", *files], check=True, timeout=60)


def test_the_project_with_vllm_starts_it_with_the_plugin_and_points_the_trainer_at_it():
    command = [*COMPOSE[:-1], "docker/compose.vllm.yaml", "config", "--format=json"]
    services = json.loads(subprocess.check_output(command, timeout=60))["services"]
    flags = services["vllm"]["command"]
    assert json.loads(flags[flags.index("--weight-transfer-config") + 1]) == {
        "backend": "weightsync"
    }
    assert services["vllm"]["environment"]["VLLM_PLUGINS"] == "weightsync"
    assert f"vllm:{flags[flags.index('--port') + 1]}" in services["trainer"]["command"]


def test_the_gpu_override_reaches_the_trainer_and_the_engine_of_one_worker():
    command = [*COMPOSE, "-f", "docker/compose.gpu.yaml", "config", "--format=json"]
    services = json.loads(subprocess.check_output(command, timeout=60))["services"]
    on_gpu = {name for name, service in services.items() if "cuda" in service["command"]}
    assert on_gpu == {name for name in services if "deploy" in services[name]}
    assert on_gpu == {"engine-b", "trainer"}


def test_it_does_not_start_without_a_token(monkeypatch):
    monkeypatch.delenv("WEIGHTSYNC_TOKEN")
    done = subprocess.run([*COMPOSE, "config"], capture_output=True, text=True, timeout=60)
    assert done.returncode != 0 and "WEIGHTSYNC_TOKEN" in done.stderr


def test_engines_follow_the_trainer_under_load_and_through_a_restart(project, token):
    def status_of(engine):
        assert project.exit_status("trainer") is None and project.exit_status("client") is None
        status = project.execute(engine, ["weightsync", "status", "--json", "localhost:8001"])
        return json.loads(status)[0] if status else {}

    def has_ended(name):
        assert project.exit_status("trainer") in (None, 0)
        return project.exit_status(name) is not None

    project.up()
    until(lambda: (status_of("engine-b").get("version") or 0) >= 5, "the first steps")
    assert status_of("engine-a0")["workers"] == 2
    stranger = ["weightsync", "status", "--token=wrong", "engine-b:8001"]
    assert project.execute("engine-a0", stranger[:2] + stranger[3:]) is not None
    assert project.execute("engine-a0", stranger) is None
    project.restart("engine-b")
    until(lambda: has_ended("trainer") and has_ended("client"), "the run to end")

    assert project.exit_status("client") == 0
    trainer, client = project.logs("trainer"), project.logs("client")
    assert re.search(r"engine-b:8001.*\n?.*Trying again", trainer)
    assert not re.search(r"engine-a0:8001:", trainer)  # as its errors begin
    assert "engine-a0:8001 over tcp, http://engine-b:8001 over tcp" in trainer
    assert re.search(r"engine-a0:8000: \d+ answers from \d\d+ versions, 0 requests missed", client)
    for engine in ("engine-a0:8000", "engine-b:8001"):
        assert int(re.search(rf"{engine}: all answers are right, and (\d+) differ", client)[1]) > 1
    assert len(re.findall(r"^equal$", client, re.MULTILINE)) == 2
    assert not any(token in project.logs(name) for name in SERVICES)
