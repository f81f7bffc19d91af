"""A traced loader, against the same loader run on real tensors."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from weightsync._model.tensors import UNKNOWN
from weightsync._native import TensorInfo
from weightsync._plugin.traced_placement import TracedPlacement
from weightsync._plugin.tracing import trace_copies
from weightsync._plugin.windows import Window

CPU = torch.device("cpu")
WHOLE, LOWER = ((0, 8), (0, 4)), ((4, 8), (0, 4))


def sliced(tensor, box):
    return tensor[tuple(slice(*each) for each in box)].clone(memory_format=torch.contiguous_format)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 6), max_size=4), st.data())
def test_any_view_is_the_same_when_it_is_taken_from_its_box(shape, data):
    whole = view = torch.arange(torch.Size(shape).numel()).view(shape)
    for change in data.draw(st.lists(st.sampled_from("ntsufe"), max_size=5)):
        if change == "u" or not view.dim():
            view = view.unsqueeze(0)
            continue
        dimension = data.draw(st.integers(0, view.dim() - 1))
        start = data.draw(st.integers(0, view.shape[dimension] - 1))
        if change == "n":
            stop, step = (data.draw(st.integers(low, 6)) for low in (start + 1, 1))
            view = view[(slice(None),) * dimension + (slice(start, stop, step),)]
        elif change == "t":
            view = view.transpose(0, dimension)
        elif change == "s":
            view = view.select(dimension, start)
        elif change == "e":
            view = view.expand(2, *view.shape)
        elif view.is_contiguous():
            view = view.view(-1) if view.numel() % 2 else view.view(2, -1)
    window = Window.of(view)
    assert torch.equal(window.into_slice(sliced(whole, window.box_in(shape)), shape), view)
    assert torch.equal(window.into_slice(whole, shape), view)


class Model(torch.nn.Module):
    """The second of two workers. It copies "plain", and gives "special" to a function."""

    def __init__(self, load_special):
        super().__init__()
        self.plain, self.special = (torch.nn.Parameter(torch.randn(4, 4)) for _ in range(2))
        self.register_buffer("derived", torch.zeros(4, 4))
        self.held, self._load_special = {}, load_special

    def load_weights(self, weights):
        for name, tensor in weights:
            if name == "plain":
                self.plain.data.copy_(tensor.narrow(0, 4, 4))
            elif name == "special":
                self._load_special(self, tensor)

    def state(self):
        return self.state_dict() | self.held


class Eager(Model):
    def load_weights(self, weights):
        super().load_weights(list(weights))


class Deriving(Model):
    def load_weights(self, weights):
        names = []
        super().load_weights((names.append(name) or name, each) for name, each in weights)
        self.post_load_weights(names=names)

    def post_load_weights(self, names):
        if "plain" in names:
            self.plain.data.mul_(2)  # which must not happen twice


class Caching(Model):
    def load_weights(self, weights):
        self.clear_cache()
        super().load_weights(weights)

    def clear_cache(self):
        self.held["times cleared"] = self.held.get("times cleared", 0) + 1


class Tying(Model):
    def load_weights(self, weights):
        weights = dict(weights)
        super().load_weights(weights.items())
        if "plain" not in weights:
            self.plain.data.zero_()


def transposed(model, tensor):
    model.special.data.copy_(tensor.to(model.special.device)[4:].t())


def computed(model, tensor):
    model.special.data.copy_(tensor[4:] * 2)


def with_derived(model, tensor):
    model.special.data.copy_(tensor[4:])
    torch.add(model.special, 1, out=model.derived)


def padded(model, tensor):
    model.special.data[:, :3].copy_(tensor[4:, :3])
    model.special.data[:, 3:].fill_(0)


def through_a_temporary(model, tensor):
    temporary = torch.zeros(4, 4)
    temporary[:] = tensor[4:]
    model.special.data.copy_(temporary)


def by_value(model, tensor):
    model.special.data.fill_(tensor[4, 0].item())


def replacing(model, tensor):
    model.special.data = tensor[4:].clone()


def keeping(model, tensor):
    model.held["kept"] = tensor


def branching(model, tensor):
    model.special.data.copy_(tensor[:4] if tensor[0, 0] > 0 else tensor[4:])


def by_address(model, tensor):
    assert tensor.data_ptr()
    model.special.data.copy_(tensor[4:])


def on_a_thread(model, tensor):
    with ThreadPoolExecutor() as pool:
        pool.submit(model.special.data.copy_, tensor[4:]).result()


def overwriting(model, tensor):
    model.special.data.copy_(tensor[4:])
    model.special.data[0].copy_(tensor[7])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("kind", "load", "box", "direct"),
    [
        (Model, transposed, LOWER, [0, 1]),
        (Eager, transposed, LOWER, [0, 1]),
        (Deriving, transposed, LOWER, [0, 1]),
        (Deriving, computed, LOWER, [1]),
        (Caching, transposed, LOWER, []),
        (Tying, computed, LOWER, []),
        (Model, computed, LOWER, [1]),
        (Model, with_derived, LOWER, [1]),
        (Model, padded, ((4, 8), (0, 3)), [1]),
        (Model, through_a_temporary, LOWER, [1]),
        (Model, by_value, ((4, 5), (0, 1)), [1]),
        (Model, replacing, LOWER, [1]),
        (Model, overwriting, LOWER, [1]),
        (Model, keeping, WHOLE, [1]),
        (Model, branching, WHOLE, []),
        (Model, by_address, WHOLE, []),
        (Model, on_a_thread, WHOLE, []),
    ],
)
def test_slices_give_what_the_loader_makes_of_whole_tensors(kind, load, box, direct, mode):
    torch.manual_seed(0)
    manifest = [TensorInfo([name], (8, 4), "F32", UNKNOWN) for name in ("special", "plain", "idle")]
    expected = copy.deepcopy(model := kind(load))
    with mode():
        trace = trace_copies(model, manifest, "post_load_weights")
    torch.testing.assert_close(model.state(), expected.state(), rtol=0, atol=0)
    assert box in trace.boxes[0] and trace.boxes[1] == [LOWER] and 2 not in trace.boxes
    assert sorted(trace.direct) == direct

    placement = TracedPlacement(trace, manifest, CPU, "post_load_weights")
    addresses = [each.data_ptr() for each in model.parameters()]
    for _ in range(2):
        version, pieces = {info.name: torch.randn(8, 4) for info in manifest}, {}
        with torch.no_grad(), placement.keeping_addresses():
            expected.load_weights(copy.deepcopy(version).items())
            placement.follow(model)
            for info, own in zip(manifest, (box, LOWER), strict=False):
                staged = sliced(version[info.name], own)
                if (pairs := placement.copies_from(info, own, staged)) is None:
                    pieces[info.name] = [(own, staged)]
                for to, source in pairs or ():
                    to.copy_(source)
            placement.finish(model, pieces)
        torch.testing.assert_close(model.state(), expected.state(), rtol=0, atol=0)
    assert [each.data_ptr() for each in model.parameters()] == addresses
    served = placement.served_view(manifest[1], LOWER)
    if kind is not Deriving and 1 in direct:
        assert torch.equal(served, version["plain"][4:])
    else:
        assert served is None


def test_a_loader_that_passes_over_tensors_with_no_data_gets_them_whole():
    class Skipping(torch.nn.Linear):
        def load_weights(self, weights):
            for _, tensor in weights:
                if not tensor.is_meta:
                    self.weight.data.copy_(tensor[4:])

    manifest = [TensorInfo(["weight"], (8, 4), "F32", UNKNOWN)]
    trace = trace_copies(Skipping(4, 4), manifest, "")
    assert (trace.boxes, trace.fed) == ({0: [WHOLE]}, [0])
