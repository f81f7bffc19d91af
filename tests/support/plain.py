"""A model in which every weight holds the number of its step."""

import os
from pathlib import Path

import torch


def model(value=0.0, dtype=torch.float32):
    made = torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.Linear(200, 7)).to(dtype)
    return filled(made.requires_grad_(False), value)


def filled(module, value):
    for parameter in module.parameters():
        parameter.fill_(value)
    return module


def value_of(module):
    (value,) = torch.cat([each.flatten() for each in module.parameters()]).unique().tolist()
    return value


def send(publisher, trainer, step, **options):
    filled(trainer, step)
    return publisher.publish(step, **options)


def file_under(module):
    """The inode of the shared memory that its weights lie in, or "0"."""
    address = next(module.parameters()).data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        first, end = (int(each, 16) for each in line.split()[0].split("-"))
        if first <= address < end:
            return line.split()[4]


def shared_files(pid="self"):
    """By their inodes."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        try:
            if "weightsync-snapshot" in os.readlink(path):
                found[path.stat().st_ino] = path.stat()
        except OSError:
            continue
    return found
