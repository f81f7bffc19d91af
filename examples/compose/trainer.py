"""Trains a LoRA under FSDP, publishes and saves each step, and survives an engine's restart."""

import argparse
import itertools
import time
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import weightsync

STEPS = 20  # after the last outage
RESTART_TIMEOUT = 300  # seconds for an engine to come back
TEXTS = ["The weights come by heron, every step.", "The heron is never late."]


def deliver(publisher: weightsync.Publisher, step: int) -> bool:
    """Publishes, with retries. Returns whether an engine was down meanwhile.

    Every rank gets the same errors, so all ranks retry together.
    """
    for attempt in itertools.count():
        try:
            report = publisher.publish(step, save=True).wait()
        except weightsync.EngineError as error:
            if attempt == RESTART_TIMEOUT:
                raise
            if attempt == 0:
                say(f"{error} Trying again.")
            time.sleep(1)
        else:
            ways = ", ".join(f"{engine.name} over {engine.transport}" for engine in report.engines)
            say(f"step {step} reached {ways} in {report.seconds * 1e3:.0f} ms")
            break
    return attempt > 0


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main(folder: Path, engines: list[str], outages: int, device: str) -> None:
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    tokens = torch.tensor([tokenizer.encode(TEXTS[dist.get_rank() % len(TEXTS)])], device=device)

    checkpoints = weightsync.Checkpoints(folder / "run", tokenizer=tokenizer)
    with weightsync.Publisher(model, engines=engines, checkpoints=checkpoints) as publisher:
        step, last = 0, STEPS
        while step < last or outages > 0:
            step += 1
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if deliver(publisher, step):
                outages, last = outages - 1, step + STEPS
    if dist.get_rank() == 0:
        (folder / "run/last").symlink_to(f"step-{step}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("engines", nargs="+")
    parser.add_argument("--outages", type=int, default=0, help="train on until it has seen so many")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    main(**vars(parser.parse_args()))
