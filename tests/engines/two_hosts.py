"""Serves one engine from two network namespaces, and publishes to it from a third.

It must run as root in namespaces of its own. The arguments are "vllm", "sglang" or
"stock-sglang", and the folders of the model that it starts from and of the model to publish. It
prints its findings as JSON.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

import servers
import weightsync
from hosts import make_network, on, traffic
from namespaces import ip

HOSTS = "a", "b"
TOKEN = "a-token-for-two-hosts"


def join_network():
    ip("link add eth0 type veth peer name trainer netns switch")
    ip("-n switch link set trainer master hub up")
    ip("address add 192.0.2.9/24 dev eth0")
    ip("link set eth0 up")
    ip("link set lo up")


def vllm_node(start, rank, settings, _):
    flags = "--tensor-parallel-size=2", "--master-addr=192.0.2.1", *servers.PLUGIN
    own = ["--headless"] if rank else ["--host=192.0.2.1", "--port=8000"]
    settings = servers.environment(Path(__file__).parent, **settings)
    return servers.command_for(start, *flags, *own), settings


def sglang_node(start, rank, settings, probe):
    flags = "--tp-size=2", "--dist-init-addr=192.0.2.1:5000", f"--host=192.0.2.{rank + 1}"
    own = servers.sglang_environment(PROBE=probe, **settings)
    flags += "--port=8000", f"--admin-api-key={TOKEN}"
    # SGLang takes workers that share /dev/shm to be on one host.
    script = 'mount -t tmpfs tmpfs /dev/shm && exec "$@"'
    return [
        "unshare",
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
        *servers.sglang_command_for(start, *flags),
    ], own


def bytes_held(engine):
    if isinstance(engine, servers.Sglang):
        return [each["bytes"] for each in engine.workers()]
    return [sum(size for _, size, _ in each.values()) for each in engine.parameters().values()]


def main(name, start, trained):
    make_network(*HOSTS)
    join_network()
    node, kind, health = vllm_node, servers.Vllm, "/health"
    if name.endswith("sglang"):
        node, kind, health = sglang_node, servers.Sglang, "/ready"
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        probe = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback(lambda: print(Path(log.name).read_text()[-20000:], file=sys.stderr))
        nodes = []
        for rank, host in enumerate(HOSTS):
            settings = dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), f"192.0.2.{rank + 1}")
            settings |= {"GLOO_SOCKET_IFNAME": "eth0", "WEIGHTSYNC_TOKEN": TOKEN}
            settings["SGLANG_PLUGINS"] = "probe" if "stock" in name else "weightsync,probe"
            command, settings = node(start, rank, settings, probe)
            command = [*on(host), *command, "--nnodes=2", f"--node-rank={rank}"]
            nodes.append(subprocess.Popen(command, env=settings, stdout=log, stderr=log))
        engine = kind("http://192.0.2.1:8000", Path(log.name))
        engine.probe = Path(probe)
        servers.await_start(engine, nodes[0], health)
        model = transformers.AutoModelForCausalLM.from_pretrained(trained)
        with weightsync.Publisher(model, engines=engine.url, token=TOKEN) as publisher:
            before = [traffic(host)[0] for host in HOSTS]
            (report,) = publisher.publish(1).wait().engines
            received = [traffic(host)[0] - each for host, each in zip(HOSTS, before, strict=True)]
        found = {"transport": report.transport, "received": received, "held": bytes_held(engine)}
        print(json.dumps(found | {"says": engine.says()}), flush=True)
    os._exit(0)  # the end of the PID namespace ends the engine


if __name__ == "__main__":
    main(*sys.argv[1:])
