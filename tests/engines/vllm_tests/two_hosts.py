"""Serves one vLLM from two network namespaces, and publishes to it from a third.

It must run as root in namespaces of its own. The arguments are the folders of the model that vLLM
starts from and of the model to publish. It prints what the test compares, as JSON.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

import weightsync
from hosts import make_network, on, traffic
from namespaces import ip
from servers import PLUGIN, Vllm, await_start, command_for, environment

HOSTS = "a", "b"
TOKEN = "a-token-for-two-hosts"


def join_network():
    ip("link add eth0 type veth peer name trainer netns switch")
    ip("-n switch link set trainer master hub up")
    ip("address add 192.0.2.9/24 dev eth0")
    ip("link set eth0 up")
    ip("link set lo up")


def main(start, trained):
    make_network(*HOSTS)
    join_network()
    flags = *PLUGIN, "--tensor-parallel-size=2", "--nnodes=2", "--master-addr=192.0.2.1"
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        stack.callback(lambda: print(Path(log.name).read_text()[-20000:], file=sys.stderr))
        nodes = []
        for rank, host in enumerate(HOSTS):
            own = ["--headless"] if rank else ["--host=192.0.2.1", "--port=8000"]
            command = [*on(host), *command_for(start, *flags, f"--node-rank={rank}", *own)]
            settings = environment(
                Path(__file__).parents[1],
                VLLM_HOST_IP=f"192.0.2.{rank + 1}",
                GLOO_SOCKET_IFNAME="eth0",
                WEIGHTSYNC_TOKEN=TOKEN,
            )
            nodes.append(subprocess.Popen(command, env=settings, stdout=log, stderr=log))
        vllm = Vllm("http://192.0.2.1:8000", Path(log.name))
        await_start(vllm, nodes[0], "/health")
        model = transformers.AutoModelForCausalLM.from_pretrained(trained)
        with weightsync.Publisher(model, engines=vllm.url, token=TOKEN) as publisher:
            before = [traffic(host)[0] for host in HOSTS]
            (report,) = publisher.publish(1).wait().engines
            received = [traffic(host)[0] - each for host, each in zip(HOSTS, before, strict=True)]
        held = [sum(size for _, size, _ in each.values()) for each in vllm.parameters().values()]
        found = {"transport": report.transport, "received": received, "held": held}
        print(json.dumps(found | {"says": vllm.says()}), flush=True)
    os._exit(0)  # the end of the PID namespace ends vLLM


if __name__ == "__main__":
    main(*sys.argv[1:])
