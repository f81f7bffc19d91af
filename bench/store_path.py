"""`./run bench store`: versions through a real S3 server, for real optimizer steps.

The trainer and each engine have a link of 1 Gbit/s of their own to the server.
"""

import argparse
import collections
import functools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import s3fs
import safetensors.torch
import torch
import torch.distributed as dist

import s3_server
import weightsync
from suite import delta, throttle
from weightsync._commands import pretrained, workers
from weightsync._commands.bench.rounds import WARM_UP, shuffled
from weightsync._commands.bench.tables import ms, row, table
from weightsync._commands.bench.workload import RANKS

LIVE, ALONE, CHAIN, CHECKPOINT = (
    f"s3://bucket/{name}" for name in ("live", "alone", "chain", "file")
)
DELTAS = 24


def _use(endpoint: str) -> Any:
    os.environ["AWS_ENDPOINT_URL"] = endpoint
    return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


class Engine(delta.Engine):
    def follow(self, endpoint: str) -> None:
        self._s3, self._loaded = _use(endpoint), pretrained.load_model(delta.MODEL, "bfloat16")
        self._models.append(pretrained.load_model(delta.MODEL, "bfloat16"))
        self._commits: dict[int, float] = {}
        self._receiver = weightsync.Receiver(
            self._models[-1],
            listen=None,
            follow=LIVE,
            on_commit=lambda step: self._commits.update({step: time.monotonic()}),
        )

    def time_of(self, step: int) -> float:
        _until(lambda: step in self._commits)
        return self._commits[step]

    def load_checkpoint(self) -> float:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            self._s3.get_file(CHECKPOINT, f"{folder}/file")
            self._loaded.load_state_dict(
                safetensors.torch.load_file(f"{folder}/file"), strict=False
            )
        return time.monotonic()

    def join(self, url: str, endpoint: str) -> float:
        """Returns the seconds in which a new receiver reads and verifies the newest version."""
        _use(endpoint)
        with weightsync.Receiver(self._loaded, listen=None, follow=url, swap="copy") as receiver:
            _until(lambda: receiver.version is not None)
            return float(json.loads(receiver._native.read(""))["totals"]["stage_seconds"])


def _until(condition: Any) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise weightsync.Error("the engine has not taken the version")
        time.sleep(0.02)


class Trainer(delta.Trainer):
    def open_stores(self, fast: str, slow: str) -> None:
        self._stores = {}
        for url, endpoint in ((ALONE, fast), (CHAIN, fast), (LIVE, slow)):
            self._s3 = _use(endpoint)
            store = weightsync.Store(url, anchor_every=1000)
            self._stores[url] = weightsync.Publisher(self._model, store=store, dtype=torch.bfloat16)

    def store(self, url: str) -> dict[str, float]:
        dist.barrier()
        start = time.monotonic()
        report = self._stores[url].publish(self._step).wait()
        found = {"start": start, "stall": report.capture_seconds, "bytes": report.bytes_stored}
        return found | {"step": self._step}

    def upload_checkpoint(self) -> float:
        dist.barrier()
        start = time.monotonic()
        whole = dict(weightsync.full_tensors(self._model, dtype=torch.bfloat16))
        del whole["lm_head.weight"]  # it is tied
        if dist.get_rank() == 0:
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                safetensors.torch.save_file(whole, f"{folder}/file")
                self._s3.put_file(f"{folder}/file", CHECKPOINT)
        return start

    def close(self) -> None:
        super().close()
        for publisher in self._stores.values():
            publisher.close()


def _link_to(server: str) -> str:
    target = throttle.OUTER, int(server.rpartition(":")[2])
    return f"http://{throttle.OUTER}:{throttle.Throttle(delta.GIGABIT, target).port}"


def _measure(rounds: int, rate: float, server: str) -> dict[str, float]:
    samples = collections.defaultdict[str, list[float]](list)
    direct, slow = ("loopback", "flip", True), _link_to(server)
    with (
        workers.start(functools.partial(Engine, False), 1) as engine,
        workers.start(functools.partial(Trainer, False), RANKS) as ranks,
    ):
        ranks.call("connect", direct, *engine.call("listen", "flip", f"{throttle.OUTER}:0", 0))
        ranks.call("open_stores", server, _link_to(server))
        engine.call("follow", slow)
        for _ in range(10):  # AdamW's first steps change more than its later ones
            ranks.call("train", rate)
        full = ranks.call("store", ALONE)[0]["bytes"]
        for _ in range(DELTAS + 1):
            ranks.call("train", rate)
            ranks.call("store", CHAIN)
        for ways in shuffled(["store", "direct", "checkpoint"], rounds):
            ranks.call("train", rate)
            for way in ways:
                if way == "store":
                    found = ranks.call("store", LIVE)
                    (served,) = engine.call("time_of", found[0]["step"])
                    samples["store"].append(served - min(each["start"] for each in found))
                    samples["stall"].append(max(each["stall"] for each in found))
                    samples["bytes"].append(found[0]["bytes"])
                elif way == "direct":
                    samples[way].append(
                        max(each["capture"] for each in ranks.call("publish", direct))
                    )
                else:
                    start = min(ranks.call("upload_checkpoint"))
                    samples[way].append(engine.call("load_checkpoint")[0] - start)
            for key, value in zip(("changed", "zstd"), *engine.call("compare"), strict=True):
                samples[key].append(value)
        ranks.call("close")
        joins = [(url, endpoint) for url in (ALONE, CHAIN) for endpoint in (slow, server)]
        for order in shuffled(joins, 3):
            for url, endpoint in order:
                samples[f"{url} {endpoint == slow}"] += engine.call("join", url, endpoint)
    return {key: statistics.median(each[WARM_UP:]) for key, each in samples.items()} | {
        "full": full
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rate", type=float, default=delta.RATES[1], help="AdamW's learning rate")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, s3_server.running(Path(folder)):
        of = _measure(given.rounds, given.rate, os.environ["AWS_ENDPOINT_URL"])
    table(f"Through S3, with {of['changed']:.2%} changed", "what", "measured", "against", "ratio")
    for what, size in (("a full version", of["full"]), ("XOR with zstd", of["zstd"])):
        sizes = (f"{each / 1e6:.2f} MB" for each in (of["bytes"], size))
        row(f"a delta, against {what}", *sizes, f"{size / of['bytes']:.2f}x")
    gain = f"{of['checkpoint'] / of['store']:.1f}x"
    row("until serving, against a checkpoint", ms(of["store"]), ms(of["checkpoint"]), gain)
    for is_slow, link in ((True, delta.SLOW), (False, "loopback")):
        late, alone = (of[f"{url} {is_slow}"] for url in (CHAIN, ALONE))
        row(f"a late join at {link}, of the anchor", ms(late), ms(alone), f"{late / alone:.2f}")
    share = f"{of['stall'] / of['direct']:.2f}"
    row("the stall, of a delta to an engine", ms(of["stall"]), ms(of["direct"]), share)


if __name__ == "__main__":
    main()
