"""Three LoRA runs take turns on one base model, which is in memory once.

    python turns.py FOLDER

Between its turns a run is parked in shared memory, as its adapter and optimizer state alone. At the
end, each is flushed to FOLDER.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import weightsync

RUNS = {
    "counting": (4, range(16)),
    "backwards": (8, range(16, 0, -1)),
    "evens": (2, range(0, 32, 2)),
}
STEPS = 10


def new_model(rank: int) -> Any:
    torch.manual_seed(0)  # in place of from_pretrained
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=128, intermediate_size=256, num_hidden_layers=2
    )
    lora = peft.LoraConfig(r=rank, target_modules="all-linear")
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)


def take_a_turn(memory: Path, name: str) -> None:
    rank, text = RUNS[name]
    model, tokens = new_model(rank), torch.tensor([text])
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    losses: list[float] = []
    state = {"optimizer": optimizer, "losses": losses}
    # With mapped=True, the frozen weights use the checkpoint file's pages.
    done = weightsync.resume(memory / name, model, state=state, mapped=True) or 0
    for _ in range(STEPS):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    # With share=, the frozen weights' file is a hard link to that of the first run.
    checkpoints = weightsync.Checkpoints(
        memory / name, export="adapter", keep_last=1, share=memory / next(iter(RUNS))
    )
    with weightsync.Publisher(model, checkpoints=checkpoints) as publisher:
        publisher.save(done + STEPS, state=state)
    print(f"{name:<10} step {done + STEPS}  loss {losses[-1]:.3f}")


def main(disk: Path) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        memory = Path(folder)
        for name in [*RUNS] * 3:
            take_a_turn(memory, name)
        bases = {path.stat().st_ino for path in memory.glob("*/latest/resume/base-*")}
        print(f"{len(RUNS)} runs share {len(bases)} base")
        command = Path(sys.executable).with_name("weightsync")
        for name in RUNS:
            subprocess.run(
                [command, "checkpoints", memory / name, "--copy-to", disk / name], check=True
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
