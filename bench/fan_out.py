"""Fan-out against one replica, and the rdma transport against a bare NIXL read.

Each host is a network namespace, whose link is limited in both directions by `tc`. The program must
be root in network and mount namespaces of its own, as `./run bench fan-out` starts it.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import hosts
import weightsync
from weightsync._commands.bench.rounds import medians
from weightsync._commands.bench.tables import mb, ms, row, table

REPLICAS = 8
TENSORS, ELEMENTS = 128, 1 << 20
BYTES = 2 * TENSORS * ELEMENTS


def weights() -> dict[str, torch.Tensor]:
    return {f"w{i}": torch.full((ELEMENTS,), i, dtype=torch.bfloat16) for i in range(TENSORS)}


def run_engine(address: str) -> None:
    with weightsync.Receiver(weights(), listen=f"{address}:0") as receiver:
        print(receiver.url, flush=True)
        sys.stdin.read()


def nixl_agent(name: str) -> tuple[Any, torch.Tensor]:
    from nixl_cu13 import _api

    agent = _api.nixl_agent(name, _api.nixl_agent_config(True, False, backends=["UCX"]))
    memory = torch.ones(BYTES, dtype=torch.uint8)
    agent.register_memory(memory)
    return agent, memory


def run_bare_source() -> None:
    agent, memory = nixl_agent("source")
    print(json.dumps([agent.get_agent_metadata().hex(), memory.data_ptr()]), flush=True)
    sys.stdin.read()


def bare_read(source: str) -> Callable[[], float]:
    metadata, address = json.loads(source)
    agent, memory = nixl_agent("reader")
    peer = agent.add_remote_agent(bytes.fromhex(metadata))
    ends = [agent.get_xfer_descs([(at, BYTES, 0)], "DRAM") for at in (memory.data_ptr(), address)]
    read = agent.initialize_xfer("READ", *ends, peer)

    def time_read() -> float:
        memory[-1] = 0
        start, state = time.perf_counter(), agent.transfer(read)
        while state == "PROC":
            state = agent.check_xfer_state(read)
        assert state == "DONE" and memory[-1] == 1
        return time.perf_counter() - start

    return time_read


def command_on(host: str, *words: str) -> list[str]:
    return [*hosts.on(host), sys.executable, __file__, "--role", *words]


@contextlib.contextmanager
def started(*commands: list[str]) -> Iterator[list[str]]:
    """Yields the first line that each command prints."""
    with contextlib.ExitStack() as stack:
        outputs = []
        for command in commands:
            process = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.kill)
            assert process.stdout
            outputs.append(process.stdout)
        yield [output.readline().strip() for output in outputs]


def limit(host: str, link: str, megabits: float) -> None:
    bucket = f"tbf rate {megabits}mbit burst 512k latency 20ms" if megabits else "pfifo"
    command = f"tc -n {host} qdisc replace dev {link} root {bucket}"
    subprocess.run(command.split(), check=True, timeout=60)


def time_publish(publisher: weightsync.Publisher, copies: list[float]) -> float:
    before, start = hosts.traffic("trainer")[1], time.perf_counter()
    publisher.publish(0).wait()
    seconds = time.perf_counter() - start
    copies.append((hosts.traffic("trainer")[1] - before) / BYTES)
    return seconds


def compare_replicas(megabits: str, rounds: str, alone: str, *urls: str) -> None:
    publisher = functools.partial(weightsync.Publisher, weights(), delta=False)
    copies: list[list[float]] = [[], [], []]
    with publisher(engines=alone) as one, publisher(engines=urls) as all_:
        ways = [
            functools.partial(time_publish, *each) for each in ((one, copies[0]), (all_, copies[1]))
        ]
        seconds = medians(ways, int(rounds))
    with publisher(engines=urls, fan_out=False) as direct:
        seconds.append(time_publish(direct, copies[2]))
    names = "1", f"{REPLICAS}, by default", f"{REPLICAS}, fan_out=False (one round)"
    for name, taken, sent in zip(names, seconds, copies, strict=True):
        row(f"{megabits} Mbit/s", name, ms(taken), f"{taken / seconds[0]:.2f}", f"{sent[-1]:.2f}")


def compare_rdma(link: str, rounds: str, url: str, source: str) -> None:
    with weightsync.Publisher(weights(), engines=url, transport="rdma", delta=False) as publisher:
        ways: list[Callable[[], float]] = [
            bare_read(source),
            functools.partial(time_publish, publisher, []),
        ]
        bare, ours = medians(ways, int(rounds))
    row(link, ms(bare), ms(ours), f"{bare / ours:.0%}")


def fan_out(names: list[str], rounds: int) -> None:
    title = f"{mb(BYTES)} over tcp, from publish until all replicas serve"
    table(title, "links", "replicas", "time", "of one replica's", "copies from the trainer")
    engines = [command_on(name, "engine", f"192.0.2.{n}") for n, name in enumerate(names[1:], 2)]
    with started(*engines) as urls:
        for megabits in (500, 1000):
            for number, name in enumerate(names, 1):
                limit(name, "eth0", megabits)
                limit("switch", f"port{number}", megabits)
            command = command_on("trainer", "replicas", str(megabits), str(rounds), *urls)
            subprocess.run(command, check=True, timeout=1800)


def rdma(rounds: int) -> None:
    title = f"{mb(BYTES)} through NIXL on loopback"
    table(title, "link", "a bare read", "publish until serving", "of the bare rate")
    os.environ |= {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp", "NIXL_LOG_LEVEL": "ERROR"}
    with started(
        command_on("trainer", "engine", "127.0.0.1"), command_on("trainer", "source")
    ) as ends:
        for megabits in (1000, 0):
            limit("trainer", "lo", megabits)
            link = f"{megabits} Mbit/s" if megabits else "not limited"
            command = command_on("trainer", "rdma", link, str(rounds), *ends)
            subprocess.run(command, check=True, timeout=1800)


def main() -> None:
    roles: dict[str, Callable[..., None]] = {
        "engine": run_engine,
        "source": run_bare_source,
        "replicas": compare_replicas,
        "rdma": compare_rdma,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("replicas", "rdma"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--role", nargs="+", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.role:
        return roles[given.role[0]](*given.role[1:])
    os.environ["WEIGHTSYNC_TOKEN"] = os.urandom(16).hex()
    names = ["trainer", *(f"engine{n}" for n in range(REPLICAS + 1))]
    hosts.make_network(*names)
    if given.only != "rdma":
        fan_out(names, given.rounds)
    if given.only != "replicas":
        rdma(given.rounds)


if __name__ == "__main__":
    main()
