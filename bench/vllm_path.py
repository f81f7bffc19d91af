"""Compares a sync through our vLLM plugin with vLLM's own loader and its reload from disk."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import weightsync
from servers import IS_OWN_VLLM, MODEL, PLUGIN, serving
from weightsync._commands.bench.rounds import WARM_UP
from weightsync._commands.bench.tables import ms, row, table


def by_disk(vllm: Any, model: Any, folder: Path) -> tuple[float, float]:
    """Saves and reloads. Returns the total time, and the time for which generation stops."""
    start = time.perf_counter()
    cast = {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}
    model.save_pretrained(folder, state_dict=cast)
    saved = time.perf_counter()
    vllm.reload(folder)
    return time.perf_counter() - start, time.perf_counter() - saved


def by_weightsync(publisher: weightsync.Publisher) -> tuple[float, float]:
    report = publisher.publish(1).wait()
    return report.seconds, report.engines[0].pause_seconds


def by_its_loader(vllm: Any, folder: Path) -> tuple[float, float]:
    call = {"method": "seconds_to_load", "args": [str(folder / "model.safetensors")]}
    seconds = float(vllm.ask("/collective_rpc", call)["results"][0][0])
    return seconds, seconds


def main(rounds: int) -> None:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    settings: dict[str, Any] = {"paths": [Path(__file__).resolve().parent]}
    settings["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    if IS_OWN_VLLM or not torch.cuda.is_available():
        settings["VLLM_RELOAD_MODE"] = "layerwise"  # as the plugin reloads on a CPU
    flags = *PLUGIN, "--worker-extension-cls=vllm_timer.Timer"
    with (
        tempfile.TemporaryDirectory() as name,
        serving(MODEL, *flags, dtype="bfloat16", **settings) as vllm,
    ):
        columns = "trainer to serving", "generation stops", "of its loader's time"
        table(f"vLLM {vllm.ask('/version')['version']}, {MODEL}", "transport", "way", *columns)
        for transport in ("shm", "tcp"):
            options: Any = {"transport": transport, "in_flight": "keep"}
            samples = []
            with weightsync.Publisher(model, engines=vllm.url, **options) as publisher:
                for _ in range(WARM_UP + rounds):
                    for parameter in model.parameters():
                        parameter.data += 0.001
                    disk, loader = by_disk(vllm, model, Path(name)), by_its_loader(vllm, Path(name))
                    samples.append((loader, disk, by_weightsync(publisher)))
            ways = "its loader, on tensors in memory", "saving and reloading", "weightsync"
            for i, way in enumerate(ways):
                whole, stop, ratio = (
                    statistics.median(each)
                    for each in zip(
                        *((*s[i], s[i][1] / s[0][1]) for s in samples[WARM_UP:]), strict=True
                    )
                )
                row(transport, way, ms(whole) if i else "", ms(stop), f"{ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    main(parser.parse_args().rounds)
