"""Where the traced elements are said to lie, against the same operations on numbered elements."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from weightsync._engine.slot_views import places_of
from weightsync._model.hf_layout.conversions import Move
from weightsync._model.hf_layout.tracing import Traced


@st.composite
def operations(draw, shape):
    dims = st.integers(-len(shape), len(shape) - 1)
    dim, other = draw(dims), draw(dims)
    size = shape[dim]
    index = draw(st.integers(0, size - 1))
    factor = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    order = draw(st.permutations(range(size)))
    return draw(
        st.sampled_from(
            [
                lambda x: x.transpose(dim, other).contiguous(),
                lambda x: x.unflatten(dim, (factor, -1)),
                lambda x: x.reshape(-1, size),
                lambda x: torch.cat(x.chunk(index + 1, dim)[::-1], dim),
                lambda x: torch.stack(x.unbind(dim), other),
                lambda x: x.split([index, size - index], dim)[1],
                lambda x: x[index % len(x) :: 2],
                lambda x: x.movedim(dim, 0)[list(order)].unsqueeze(1).squeeze(1),
            ]
        )
    )


@settings(max_examples=300)
@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=3), st.data())
def test_parts_and_places_are_where_the_operations_put_the_elements(shape, data):
    source = torch.arange(math.prod(shape)).view(shape)
    expected, traced = source, Traced.of("w", shape)
    for _ in range(data.draw(st.integers(1, 5))):
        operation = data.draw(operations(expected.shape))
        expected, traced = operation(expected), operation(traced)

    found = torch.full((expected.numel(),), -1)
    for _, offsets, extents, origin, strides in traced.parts:
        box = tuple(slice(at, at + n) for at, n in zip(offsets, extents, strict=True))
        found.as_strided(extents, strides, origin).copy_(source[box])
    assert found.view(traced.shape).equal(expected)

    moves = [Move("stored", tuple(traced.shape), part) for part in traced.parts]
    found, offsets = torch.full(expected.shape, -1), [0] * len(shape)
    dim = data.draw(st.integers(0, len(shape) - 1))
    for shard in source.chunk(data.draw(st.integers(1, 3)), dim):
        local = shard.clone(memory_format=torch.contiguous_format)
        for place in places_of(moves, offsets, local.shape, local.stride()):
            box = tuple(slice(a, a + n) for a, n in zip(place.offsets, place.extents, strict=True))
            assert (found[box] == -1).all()
            found[box] = local.as_strided(place.extents, place.strides, place.start_element)
        offsets[dim] += shard.shape[dim]
    assert found.equal(expected)
