"""A stand-in for a Docker engine, which runs a compose project's services from this checkout.

Each has its own network and PID namespaces, host name and /dev/shm, and the project's volumes.
There is no image, and they run as this process's user. It must be root in namespaces of its own.
"""

import json
import os
import signal
import subprocess
import time

_ENTER = """
set -e
folder=$1; shift
hostname "$1"; shift
mount --bind "$folder/hosts" /etc/hosts
while [ "$1" != -- ]; do mount --bind "$folder/volumes/$1" "$2"; shift 2; done; shift
mount -t tmpfs -o size=64m shm /dev/shm
exec "$@"
"""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, timeout=60)


def until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.2)


class Namespaces:
    def __init__(self, compose, folder):
        config = subprocess.check_output([*compose, "config", "--format=json"], timeout=60)
        self._services = json.loads(config)["services"]
        self._folder = folder
        self._running = {}
        subprocess.run(["mount", "-t", "tmpfs", "run", "/run"], check=True, timeout=60)
        ip("link add hub type bridge")
        ip("link set hub up")
        hosts = ["127.0.0.1 localhost"]
        for number, (name, service) in enumerate(self._services.items(), 2):
            ip(f"netns add {name}")
            ip(f"link add port{number} type veth peer name eth0 netns {name}")
            ip(f"link set port{number} master hub up")
            ip(f"-n {name} address add 192.0.2.{number}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
            hosts.append(f"192.0.2.{number} {name}")
            for volume in service["volumes"]:
                (folder / "volumes" / volume["source"]).mkdir(parents=True, exist_ok=True)
        (folder / "hosts").write_text("\n".join(hosts) + "\n")

    def _spawn(self, name, command, **options):
        service = self._services[name]
        mounts = [volume[end] for volume in service["volumes"] for end in ("source", "target")]
        # With a PID namespace, a kill also ends torchrun's workers, which leave its process group.
        unshare = ["unshare", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        enter = ["ip", "netns", "exec", name, *unshare, "sh", "-c", _ENTER, "sh"]
        # Of this process's settings, only those that find the programs.
        kept = {key: os.environ[key] for key in ("PATH", "HOME") if key in os.environ}
        return subprocess.Popen(
            [*enter, self._folder, name, *mounts, "--", *command],
            env=kept | service["environment"],
            start_new_session=True,
            text=True,
            **options,
        )

    def _start(self, name):
        with (self._folder / f"{name}.log").open("a") as log:
            command = self._services[name]["command"]
            self._running[name] = self._spawn(name, command, stdout=log, stderr=log)

    def _has_reached(self, name, condition):
        status = self._running[name].poll()
        if condition == "service_completed_successfully":
            assert status in (None, 0), f"{name} failed"
            return status == 0
        assert condition == "service_healthy" and status is None, f"{name} has ended"
        return self.execute(name, self._services[name]["healthcheck"]["test"][1:]) is not None

    def up(self):
        def start_those_that_can():
            for name, service in self._services.items():
                if name not in self._running and all(
                    other in self._running and self._has_reached(other, need["condition"])
                    for other, need in service.get("depends_on", {}).items()
                ):
                    self._start(name)
            return self._running.keys() == self._services.keys()

        until(start_those_that_can, "the services to start")

    def execute(self, name, command):
        """Its output, or None if it fails."""
        process = self._spawn(name, command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        output, _ = process.communicate(timeout=120)
        return output if process.returncode == 0 else None

    def _kill(self, name):
        if self._running[name].poll() is None:
            os.killpg(self._running[name].pid, signal.SIGKILL)
            self._running[name].wait(60)

    def restart(self, name):
        self._kill(name)
        self._start(name)

    def exit_status(self, name):
        return self._running[name].poll()

    def logs(self, name):
        log = self._folder / f"{name}.log"
        return log.read_text() if log.exists() else ""

    def down(self):
        for name in self._running:
            self._kill(name)
