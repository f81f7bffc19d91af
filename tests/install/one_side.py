"""`one_side.py engine`, or `one_side.py trainer URL`. Prints its torch, and its weights hashed."""

import hashlib
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import weightsync


def tell(tensors):
    words = torch.cat([each.bfloat16().flatten() for each in tensors]).view(torch.int16)
    print(torch.__version__, hashlib.sha256(str(words.tolist()).encode()).hexdigest(), flush=True)


model = torch.nn.Sequential(torch.nn.Linear(300, 201), torch.nn.LayerNorm(201))
if sys.argv[1] == "engine":
    with weightsync.Receiver(model.bfloat16(), listen="127.0.0.1:0") as receiver:
        print(receiver.url, flush=True)
        sys.stdin.read()
        tell(model.parameters())
else:
    dist.init_process_group("gloo")
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    state, folder = {"optimizer": optimizer}, "ckpt"
    with weightsync.Publisher(model, engines=sys.argv[2:], checkpoints=folder) as publisher:
        for step in (1, 2, 3):
            for each in model.parameters():  # on a CPU, an old FSDP2 can run no forward pass
                each.grad = each.detach().clone()
            optimizer.step()
            publisher.publish(step, save=True, state=state).wait()
    optimizer.step()
    assert weightsync.resume(folder, model, state=state) == 3
    whole = [each.full_tensor() for each in model.parameters()]
    if dist.get_rank() == 0:
        tell(whole)
    dist.destroy_process_group()
