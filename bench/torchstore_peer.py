"""Syncs from two ranks to an engine with torchstore. It runs in its own Python environment.

The arguments are a file descriptor and the number of parameters. For each line of input, it sends
one version and writes the time in seconds to that descriptor.
"""

import asyncio
import sys
import time

import torch
import torchstore
from monarch.actor import Actor, current_rank, endpoint
from torchstore.utils import spawn_actors

RANKS = 2
BUCKET = 4 << 20  # elements; of the sizes from 1 M to 34 M, this was the fastest


def _buckets(elements: int, dtype: torch.dtype) -> list[torch.Tensor]:
    whole, rest = divmod(elements // RANKS, BUCKET)
    return [torch.zeros(size, dtype=dtype) for size in [BUCKET] * whole + [rest]]


class Rank(Actor):  # type: ignore[misc]
    def __init__(self, elements: int) -> None:
        torch.set_num_threads(1)
        self._rank = current_rank().rank
        self._weights = _buckets(elements, torch.float32)
        self._cast = _buckets(elements, torch.bfloat16)

    @endpoint  # type: ignore[untyped-decorator]
    async def change(self, step: int) -> None:
        for bucket in self._weights:
            bucket.fill_(step + self._rank)

    @endpoint  # type: ignore[untyped-decorator]
    async def put(self) -> None:
        async def one(number: int) -> None:
            cast = self._cast[number].copy_(self._weights[number])
            await torchstore.put(f"{self._rank}/{number}", cast)

        await asyncio.gather(*map(one, range(len(self._cast))))


class Engine(Actor):  # type: ignore[misc]
    def __init__(self, elements: int) -> None:
        self._weights = [_buckets(elements, torch.bfloat16) for _ in range(RANKS)]

    @endpoint  # type: ignore[untyped-decorator]
    async def get(self) -> None:
        await asyncio.gather(
            *(
                torchstore.get(f"{rank}/{number}", bucket)
                for rank, buckets in enumerate(self._weights)
                for number, bucket in enumerate(buckets)
            )
        )

    @endpoint  # type: ignore[untyped-decorator]
    async def holds(self, step: int) -> bool:
        return all(
            bool((bucket == step + rank).all())
            for rank, buckets in enumerate(self._weights)
            for bucket in buckets
        )


async def main() -> None:
    elements = int(sys.argv[2])
    await torchstore.initialize()
    ranks = await spawn_actors(RANKS, Rank, "ranks", elements=elements)
    engine = await spawn_actors(1, Engine, "engine", elements=elements)
    with open(int(sys.argv[1]), "w") as answers:
        for step, _ in enumerate(sys.stdin, 1):
            await ranks.change.call(step)
            start = time.perf_counter()
            await ranks.put.call()
            await engine.get.call()
            seconds = time.perf_counter() - start
            if not await engine.holds.call_one(step):
                raise RuntimeError("torchstore has brought other weights")
            print(seconds, file=answers, flush=True)
    await torchstore.shutdown()


if __name__ == "__main__":
    asyncio.run(main())
