"""Each instruction set that this processor has, against ATen and fp64."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reference import bits, digest, merged
from weightsync import _native
from weightsync._model.tensors import view_of

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
dtypes = st.sampled_from(FLOATS)
pytestmark = pytest.mark.parametrize("instructions", _native.instruction_sets())


def capture(instructions, source, dtype, factors=(), scale=0.0, misalign=0):
    """Also checks the digest, the flags, and that nothing beside the output is written."""
    room = torch.full((source.numel() + 128,), 7, dtype=dtype)
    out = room[32 + misalign :][: source.numel()].view(source.shape)
    factors = tuple(view_of(factor, "factor") for factor in factors)
    found = _native.capture(
        view_of(source, "in"), view_of(out, "out"), factors, scale, instructions
    )
    assert found == (digest(out), out.isnan().any(), out.isfinite().all())
    assert (room[: 32 + misalign] == 7).all() and (room[32 + misalign + out.numel() :] == 7).all()
    return out


def assert_same_values(found, expected):
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(bits(found[~found.isnan()]), bits(expected[~expected.isnan()]))


@pytest.mark.parametrize("source,target", list(itertools.product(FLOATS[1:], FLOATS)))
def test_every_half_value_converts_as_in_aten(instructions, source, target):
    everything = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source)
    for values in (everything, everything[~everything.isnan()]):  # NaN takes another path
        assert_same_values(capture(instructions, values, target), values.to(target))


@pytest.mark.parametrize("target", FLOATS[1:])
def test_each_tie_and_its_neighbours_round_as_in_aten(instructions, target):
    halves = torch.arange(2**15, dtype=torch.int16).view(target)
    halves = halves[halves.isfinite()].double()
    beyond = 2 * halves[-1:] - halves[-2:-1]
    ties = ((halves + torch.cat([halves[1:], beyond])) / 2).float()
    near = torch.cat([(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)])
    values = torch.cat([near, -near])
    assert_same_values(capture(instructions, values, target), values.to(target))


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize(
    "word", [0x7F800001, 0x7FFFFFFF, -1, 0x7F800000, -0x800000, 0x7F7F8000, 0x477FF000, 0x477FEFFF]
)
def test_one_bad_value_is_seen_wherever_it_lies(instructions, target, word):
    for at in (0, 15, 16, 31, 32, 70, 76):
        values = torch.ones(77)
        values.view(torch.int32)[at] = word
        assert_same_values(capture(instructions, values, target), values.to(target))


@given(st.integers(0, 3000), dtypes, dtypes, st.integers(0, 31), st.integers(0, 2**31))
def test_any_bits_at_any_length_and_alignment_cast_as_in_aten(
    instructions, count, source, target, misalign, seed
):
    torch.manual_seed(seed)
    values = torch.randint(256, (4 * count + 4,), dtype=torch.uint8).view(source)[1 : count + 1]
    values[values.isnan()] = 0
    found = capture(instructions, values, target, misalign=misalign)
    assert_same_values(found, values.to(target))


@given(
    st.integers(1, 20),
    st.integers(1, 150) | st.sampled_from([512, 2049, 2200]),
    st.sampled_from([1, 2, 5, 16, 33, 130]),
    st.tuples(dtypes, dtypes, dtypes),
    st.booleans(),
    st.floats(-4, 4, width=32),
    st.integers(0, 31),
)
def test_a_merge_is_the_documented_arithmetic_and_close_to_fp64(
    instructions, rows, columns, rank, kinds, transposed, scale, misalign
):
    torch.manual_seed(rows * columns)
    weight = torch.randn(rows, columns).to(kinds[0])
    left, right = torch.randn(rows, rank).to(kinds[1]), torch.randn(rank, columns).to(kinds[1])
    if transposed:
        left, right = left.T.contiguous().T, right.T.contiguous().T
    found = capture(instructions, weight, kinds[2], (left, right), scale, misalign)
    assert_same_values(found, merged(weight, left, right, scale).to(kinds[2]))

    exact = torch.addmm(weight.double(), left.double(), right.double(), alpha=scale)
    terms = abs(scale) * left.double().abs() @ right.double().abs()
    rounding = torch.finfo(kinds[2]).eps * (exact.abs() / 2 + torch.finfo(kinds[2]).tiny)
    chain = 2**-23 * (rank * terms + exact.abs())
    assert ((found.double() - exact).abs() <= rounding + chain).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("where", range(3))
def test_a_bad_value_in_a_weight_or_a_factor_is_seen(instructions, bad, where):
    weight, left, right = parts = torch.ones(7, 37), torch.ones(7, 3), torch.ones(3, 37)
    parts[where][-1, -1] = bad
    found = capture(instructions, weight, torch.float16, (left, right), 2.0)
    assert_same_values(found, merged(weight, left, right, 2.0).half())
    assert not found.isfinite().all()


def test_subnormals_survive_a_trainer_that_flushes_them(instructions, request):
    weight, left, right = torch.full((6, 64), 1e-39), torch.full((6, 1), 1e-20), torch.ones(1, 64)
    right *= 1e-19
    expected = merged(weight, left, right, 1.0).bfloat16()
    assert (expected > weight).all()
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    torch.set_flush_denormal(True)
    found = capture(instructions, weight, torch.bfloat16, (left, right), 1.0)
    assert torch.equal(bits(found), bits(expected))
