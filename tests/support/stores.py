"""What the tests of stores share, and a reader that follows only docs/formats.md."""

import base64
import json
import struct

import torch

import outside
import reference
from weightsync._model.tensors import DTYPES

BLOCK = 512 << 10


@torch.no_grad()
def nudge(model, seed=0):
    """Changes about 1% of the weights, as a step at an RL learning rate does."""
    chance = torch.Generator().manual_seed(seed)
    for tensor in model.values() if isinstance(model, dict) else model.parameters():
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        if tensor.is_floating_point():
            tensor.mul_(torch.where(torch.rand(tensor.shape, generator=chance) < 0.01, 1.02, 1.0))


def tensors(seed=0, rows=400):
    """The first takes several blocks."""
    torch.manual_seed(seed)
    return {"large": torch.randn(rows, 1500).bfloat16(), "small": torch.randn(7).bfloat16()}


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.items()}


def await_step(receiver, step):
    outside.until(lambda: receiver.version == step and not following(receiver)["behind"])


def status_of(receiver):
    return json.loads(receiver._native.read(""))


def following(receiver):
    return status_of(receiver)["follow"]


def await_error(receiver, text):
    outside.until(lambda: text in (following(receiver)["error"] or ""))


def entries_of(store):
    return sorted(path for path in (store / "versions").iterdir() if path.name[0] != ".")


def _digest_of_bytes(data):
    return reference.digest(torch.tensor(list(data), dtype=torch.uint8))


def _checked(path):
    text = path.read_bytes()
    fields = json.loads(text)
    assert fields["format"] == 1 and fields["checksum"] == _digest_of_bytes(text[45:])
    return fields


def _apply_changes(code, block):
    bits = "".join(f"{byte:08b}"[::-1] for byte in code)
    words, at, word = memoryview(block).cast("H"), 0, 0

    def take(count):
        nonlocal at
        at += count
        return int(bits[at - count : at][::-1] or "0", 2)

    def zeros():
        count = bits.index("1", at) - at
        take(count + 1)
        return count

    while len(bits) - at >= 8:
        count = 128 if take(1) else take(7)
        k = take(5)
        for _ in range(count):
            word += zeros() << k | take(k)
            n = zeros()
            magnitude = 1 << n | take(n)
            words[word] = (words[word] + (-magnitude if take(1) else magnitude)) % 2**16
            word += 1


def read_as_the_manual_says(store, entry):
    """Returns the step and the tensors of the version that a file in `versions` names."""
    record = _checked(entry)
    anchor = store / "anchors" / record["anchor"]
    index = _checked(anchor / "anchor.json")
    values = []
    for tensor in index["tensors"]:
        size = torch.empty(tensor["shape"], dtype=DTYPES[tensor["dtype"]]).nbytes
        file = (anchor / index["files"][tensor["file"]]).read_bytes()
        values.append(bytearray(file[tensor["offset"] : tensor["offset"] + size]))
    blocks = [memoryview(v)[at : at + BLOCK] for v in values for at in range(0, len(v), BLOCK)]
    for delta in (each for each in record["deltas"] if each["key"] > record["anchor"]):
        left = iter(blocks)
        for number, part in enumerate(delta["parts"]):
            path = store / "deltas" / delta["key"] / f"part-{number}"
            data, at = path.read_bytes() if part["blocks"] else b"", 8 * part["blocks"]
            for size, checksum in struct.iter_unpack("<II", data[:at]):
                block, stored, at = next(left), data[at : at + size], at + size
                assert checksum == int(_digest_of_bytes(stored)[-8:], 16)
                if size == len(block):
                    block[:] = stored
                elif size:
                    _apply_changes(stored, block)
    found = {}
    digests = struct.iter_unpack("<QQ", base64.b64decode(record["digests"]))
    for tensor, data, digest in zip(index["tensors"], values, digests, strict=True):
        whole = torch.frombuffer(data, dtype=DTYPES[tensor["dtype"]]).view(tensor["shape"])
        assert reference.digest(whole) == "{:016x}{:016x}".format(*digest)
        found |= dict.fromkeys(tensor["names"], whole)
    return record["step"], found
