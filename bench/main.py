"""`./run bench`: the benchmark behind docs/performance.md."""

import argparse

from suite import costs, delta, fleet, kernel, on_gpu, peers, saves, scaling, sliced, variants
from weightsync._commands.bench import compare_with_loop, describe_run


def main() -> None:
    parts = {
        "sync": lambda: compare_with_loop(tiny, rounds, elements),
        "peers": lambda: peers.run(tiny, rounds, elements, {}),
        "scaling": lambda: scaling.run(rounds, elements),
        "delta": lambda: delta.run(tiny, rounds),
        "slices": lambda: sliced.run(tiny, rounds),
        "fleet": lambda: fleet.run(tiny, rounds),
        "variants": lambda: variants.run(tiny, rounds),
        "colocated": lambda: costs.colocated(tiny, rounds),
        "saves": lambda: saves.run(tiny, rounds),
        "pause": lambda: costs.pause(tiny, 10 * rounds),
        "memory": lambda: costs.memory(tiny, 2 * elements),
        "kernel": lambda: kernel.run(tiny, rounds),
    }
    parser = argparse.ArgumentParser(prog="./run bench")
    parser.add_argument("--only", choices=parts, help="one part")
    parser.add_argument("--gpu", action="store_true", help="the GPU's parts, and not the CPU's")
    parser.add_argument("--rounds", type=int, default=9, help="for each median (9)")
    parser.add_argument("--tiny", action="store_true", help="a small model, to see that it runs")
    given = parser.parse_args()
    tiny: bool = given.tiny
    rounds: int = given.rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    if given.gpu and given.only not in (None, "kernel"):
        parser.error("with --gpu, the only part that runs alone is kernel")
    if given.gpu:
        return on_gpu.run(rounds, tiny, only_kernels=bool(given.only))
    elements: int = describe_run(tiny, rounds)
    for name in [given.only] if given.only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
