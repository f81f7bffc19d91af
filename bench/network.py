"""What encryption costs, and what a server spends on requests that it refuses.

Every server runs in a process of its own, on loopback.
"""

import argparse
import contextlib
import ctypes
import functools
import gzip
import http.client
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import torch
import trustme

import weightsync
from weightsync._commands.bench.rounds import WARM_UP, medians
from weightsync._commands.bench.tables import mb, ms, row, table

COMMAND = str(Path(sys.executable).with_name("weightsync"))
MEMORY_CAP = 1500e6  # a server that grows by more is killed
TIME_CAP = 20  # seconds for one case
CONTROL, COMPLETIONS = "/v1/weights/verify", "/v1/completions"


def _model(name: str) -> torch.nn.Module:
    if name == "tiny":
        return torch.nn.Linear(2, 2)
    from weightsync._commands.bench import workload  # transformers takes seconds to import

    model: torch.nn.Module = workload.llama(False, torch.bfloat16)
    return model


def run_engine(name: str, certificate: str) -> None:
    with weightsync.Receiver(
        _model(name), listen="127.0.0.1:0", certificate=certificate or None
    ) as receiver:
        print(receiver.url, flush=True)
        sys.stdin.read()


@contextlib.contextmanager
def _server(*command: str) -> Iterator[tuple[subprocess.Popen[str], str]]:
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def _engine(name: str, certificate: str = "") -> tuple[str, ...]:
    return sys.executable, __file__, "--engine", name, certificate


def _cpu_clock_of(process: int) -> int:
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(process, ctypes.byref(clock))
    return clock.value


def _compared(plain: float, encrypted: float) -> list[str]:
    return [ms(plain), ms(encrypted), f"{encrypted / plain:.2f}"]


def encryption(folder: Path, rounds: int) -> None:
    authority, certificate = trustme.CA(), str(folder / "engine.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    authority.cert_pem.write_to_path(str(folder / "ca.pem"))
    os.environ["WEIGHTSYNC_CA_FILE"] = str(folder / "ca.pem")

    def time_publish(
        publisher: weightsync.Publisher, engine: int, cpu_seconds: list[float]
    ) -> float:
        def cpu_clock() -> float:
            return time.process_time() + time.clock_gettime(_cpu_clock_of(engine))

        start, cpu_start = time.perf_counter(), cpu_clock()
        publisher.publish(0).wait()
        cpu_seconds.append(cpu_clock() - cpu_start)
        return time.perf_counter() - start

    columns = "no certificate", "with one", "ratio"
    title = "One rank, from publish until serving; then the CPU time of both processes"
    table(title, "model", "transport", *columns, *columns)
    for name in ("135M", "tiny"):
        model = _model(name)
        with _server(*_engine(name)) as plain, _server(*_engine(name, certificate)) as secure:
            for transport in ("tcp", "shm"):
                cpu: list[list[float]] = [[], []]
                with contextlib.ExitStack() as stack:
                    ways = []
                    for (process, url), samples in zip((plain, secure), cpu, strict=True):
                        publisher = stack.enter_context(
                            weightsync.Publisher(
                                model, engines=url, transport=transport, delta=False
                            )
                        )
                        ways.append(
                            functools.partial(time_publish, publisher, process.pid, samples)
                        )
                    seconds = medians(ways, rounds)
                cpu_seconds = [statistics.median(each[WARM_UP:]) for each in cpu]
                row(name, transport, *_compared(*seconds), *_compared(*cpu_seconds))


def _head(path: str, *headers: str) -> bytes:
    lines = f"POST {path} HTTP/1.1", "Content-Type: application/json", *headers, "", ""
    return "\r\n".join(lines).encode()


def _whole(path: str, body: bytes, *headers: str) -> list[bytes]:
    return [_head(path, f"Content-Length: {len(body)}", *headers), body]


def _connect(url: str) -> socket.socket:
    return socket.create_connection(("127.0.0.1", int(url.rsplit(":")[-1])), timeout=TIME_CAP)


def _send(url: str, pieces: Iterable[bytes]) -> str:
    """Sends a request, and returns the status of the reply."""
    deadline = time.monotonic() + TIME_CAP
    with contextlib.suppress(OSError), _connect(url) as caller:
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                caller.sendall(piece)
                if time.monotonic() > deadline:
                    return "no end"
        return caller.recv(12)[9:].decode() or "closed"
    return "closed"


def _endless(url: str, start: bytes, filler: bytes) -> str:
    piece = filler * ((1 << 20) // len(filler))
    return _send(url, (part for parts in ([start], repeat(piece)) for part in parts))


def _many(url: str, pieces: list[bytes], count: int) -> str:
    with ThreadPoolExecutor(count) as pool:
        return ", ".join(sorted(set(pool.map(_send, repeat(url, count), repeat(pieces)))))


def _probe_beside_slow_bodies(url: str, path: str, *headers: str) -> str:
    with contextlib.ExitStack() as stack:
        for _ in range(600):
            stack.enter_context(_connect(url)).sendall(
                _head(path, "Content-Length: 99", *headers) + b" "
            )
        start = time.perf_counter()
        probe = http.client.HTTPConnection(url.removeprefix("http://"), timeout=3)
        with contextlib.closing(probe), contextlib.suppress(OSError):
            probe.request("GET", "/health")
            return f"{probe.getresponse().status} in {ms(time.perf_counter() - start)}"
        return "none in 3 s"


def _cases(url: str, path: str) -> dict[str, Callable[[], str]]:
    chunked, largest = _head(path, "Transfer-Encoding: chunked"), 16 << 20
    if path == COMPLETIONS:
        largest = 4 << 20
    objects = b"[" + b"{}," * (largest // 3 - 2) + b"{}]"
    packed = gzip.compress(b" " * (120 << 20), 1)
    long_path = path + "?" + "&".join(map(str, range(1700)))
    long_lines = [f"A: {'a' * 190}"] * 120
    cases = {
        "a head with no end": lambda: _endless(url, b"GET / HTTP/1.1\r\n", b"A: b\r\n"),
        "a chunk size line with no end": lambda: _endless(url, chunked, b"0"),
        "120 MiB, compressed": lambda: _send(url, _whole(path, packed, "Content-Encoding: gzip")),
        f"{largest >> 20} MiB of empty objects": lambda: _send(url, _whole(path, objects)),
        "/health beside 600 slow bodies": lambda: _probe_beside_slow_bodies(url, path),
        "the same, with the largest heads": lambda: _probe_beside_slow_bodies(
            url, long_path, *long_lines
        ),
        "300 bodies of 8 MB at once": lambda: _many(url, _whole(path, b" " * 8_000_000), 300),
    }
    if path == COMPLETIONS:
        prompt = json.dumps({"prompt": "a" * 4_000_000}).encode()
        cases["a prompt of 4 MB"] = lambda: _send(url, _whole(path, prompt))
    return cases


def _memory(process: subprocess.Popen[str], field: str) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * float(status.partition(f"{field}:")[2].partition("kB")[0] or 0)


def _measure(process: subprocess.Popen[str], case: Callable[[], str]) -> list[str]:
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak RSS
    before, has_ended = _memory(process, "VmRSS"), threading.Event()

    def enforce_cap() -> None:
        while not has_ended.wait(0.02):
            if _memory(process, "VmRSS") > before + MEMORY_CAP:
                process.kill()

    (watching := threading.Thread(target=enforce_cap)).start()
    start = time.perf_counter()
    outcome = case()
    seconds = time.perf_counter() - start
    has_ended.set()
    watching.join()
    peak = _memory(process, "VmHWM")
    return [outcome, ms(seconds), mb(max(peak - before, 0)) if peak else f"over {mb(MEMORY_CAP)}"]


def limits(folder: Path) -> None:
    from weightsync._commands.demo.tiny import save_tiny_model

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4096), hard))
    save_tiny_model(folder)
    table("Requests beyond the limits", "server", "request", "answer", "time", "more memory")
    with _server(*_engine("tiny")) as (_, behind):
        for name, path, command in (
            ("a receiver", CONTROL, _engine("tiny")),
            ("the relay", CONTROL, (COMMAND, "relay", "--listen=127.0.0.1:0", behind)),
            ("serve", COMPLETIONS, (COMMAND, "serve", str(folder), "--port=0")),
        ):
            for request in _cases("", path):
                # Start a new server for each case, because a server reuses memory that it has
                # freed.
                with _server(*command) as (process, url):
                    row(name, request, *_measure(process, _cases(url, path)[request]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("encryption", "limits"))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--engine", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.engine:
        return run_engine(*given.engine)
    with tempfile.TemporaryDirectory() as folder:
        if given.only != "limits":
            encryption(Path(folder), given.rounds)
        if given.only != "encryption":
            limits(Path(folder))


if __name__ == "__main__":
    main()
