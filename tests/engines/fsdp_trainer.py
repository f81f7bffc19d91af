"""One of two FSDP ranks that train a LoRA, and publish and save each of three steps.

Arguments: the rank, a folder, vLLM's URL and SGLang's. Rank 0 writes what they say at each step.
"""

import datetime
import json
import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import weightsync
from servers import MODEL, Server

TEXTS = [
    "The heron stood in the shallows. Then it wrote a letter to the harbour master.",
    "The boats go by. Then it counts them twice, and tells the gulls.",
]


def main(rank, folder, urls):
    store, timeout = f"file://{folder}/store", datetime.timedelta(minutes=10)
    dist.init_process_group("gloo", store, timeout, world_size=len(TEXTS), rank=rank)
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    mesh = init_device_mesh("cpu", (len(TEXTS),))
    for part in (*base.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    tokens = torch.tensor([tokenizer.encode(TEXTS[rank])])

    checkpoints = weightsync.Checkpoints(folder / "run", tokenizer=tokenizer)
    with weightsync.Publisher(
        model, engines=urls, checkpoints=checkpoints, dtype=torch.float32, timeout=300
    ) as publisher:
        for step in (1, 2, 3):
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            report = publisher.publish(step, save=True).wait()
            if rank == 0:
                said = [Server(url, None).says() for url in urls]
                (folder / f"{step}.json").write_text(json.dumps([str(report.checkpoint), *said]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
