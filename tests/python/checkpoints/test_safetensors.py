"""Our reader, beside the reference library, on generated files and on mutations of them."""

import json
import os

import hypothesis
import safetensors
import safetensors.torch
import torch
from hypothesis import strategies as st

import weightsync
from reference import CONVERTIBLE, bits
from weightsync import _native
from weightsync._checkpoints.state.stored import MappedTensors


@st.composite
def files(draw):
    tensors = {}
    for name in draw(st.sets(st.text(min_size=1, max_size=4), max_size=4)):
        shape = draw(st.lists(st.integers(0, 3), max_size=3))
        values = torch.arange(torch.Size(shape).numel()).view(shape)
        tensors[name] = values.to(draw(st.sampled_from(list(CONVERTIBLE.values()))))
    return safetensors.torch.save(tensors, draw(st.sampled_from([None, {"a": "b"}])))


def ours(data):
    descriptor = os.memfd_create("file")
    try:
        os.write(descriptor, data)
        mapped = MappedTensors(_native.map_file(f"/proc/self/fd/{descriptor}".encode()))
        return {
            name: (shape, dtype, bytes(bits(mapped[name]).tolist()))
            for name, (shape, dtype) in mapped.infos.items()
        }
    except weightsync.Error:
        return None
    finally:
        os.close(descriptor)


def theirs(data):
    try:
        found = safetensors.deserialize(data)
        return {name: (each["shape"], each["dtype"], bytes(each["data"])) for name, each in found}
    except safetensors.SafetensorError:
        return None


def split(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end], data[end:]


def joined(header, body):
    return len(header).to_bytes(8, "little") + header + body


@hypothesis.given(files())
def test_both_read_the_same_tensors(data):
    assert ours(data) == theirs(data) is not None


@hypothesis.settings(max_examples=1000)
@hypothesis.given(files(), st.data())
def test_both_refuse_the_same_mutations(data, draw):
    header, body = split(data)
    at = draw.draw(st.integers(0, len(header) - 1))
    put = draw.draw(
        st.sampled_from([b"", *(bytes([c]) for c in b'019-.e"[]{},: \0\xff'), b"9" * 20])
    )
    data = joined(header[:at] + put + header[at + draw.draw(st.integers(0, 1)) :], body)
    assert ours(data) == theirs(data)


def test_the_limits_of_the_format_hold():
    entry = json.dumps({"dtype": "U8", "shape": [1], "data_offsets": [0, 1]})
    good = f'{{"a":{entry}}}'.encode()
    assert ours(joined(good.ljust(100_000_000), b"1"))
    for header in (
        good.ljust(100_000_001),
        f'{{"a":{entry},"a":{entry}}}'.encode(),
        f'{{"a":{entry},"__metadata__":{{"n":1}}}}'.encode(),
        b"\xef\xbb\xbf" + good,
    ):
        assert ours(joined(header, b"1")) is None


def test_f4_counts_values_in_a_file_and_pairs_in_memory():
    pairs = torch.arange(6, dtype=torch.uint8).view(2, 3)
    data = safetensors.torch.save({"t": pairs.view(torch.float4_e2m1fn_x2)})
    assert theirs(data) == {"t": ([2, 6], "F4", bytes(range(6)))}
    assert ours(data) == {"t": ([2, 3], "F4", bytes(range(6)))}
    assert ours(data.replace(b"[2,6]", b"[4,3]")) is None  # which torch cannot hold
