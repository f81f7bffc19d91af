"""The plugins' own tracing and loading on a GPU, with two workers whose weights are under a graph.

The engine's model is a stand-in here. tests/engines has the real ones, on a CPU.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import outside
import weightsync
from weightsync import _native
from weightsync._model.tensors import UNKNOWN
from weightsync._plugin.placement import Placement
from weightsync._plugin.slice_loader import SliceLoader
from weightsync._plugin.traced_placement import TracedPlacement
from weightsync._plugin.tracing import trace_copies
from weightsync._plugin.weight_state import WeightState
from weightsync._plugin.worker_plan import ModelSlices, WorkerPlan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
DEVICE = torch.device("cuda", 0)
SHAPE = 512, 4096


class StandInModel(torch.nn.Linear):
    """Holds half of the columns of "w". If it `computes`, its loader must run for each version."""

    def __init__(self, rank, computes):
        super().__init__(2048, 512, False, DEVICE, torch.bfloat16)
        self._rank, self._computes = rank, computes

    def load_weights(self, weights):
        for _, tensor in weights:
            own = tensor.chunk(2, 1)[self._rank]
            self.weight.data.copy_(own * 1 if self._computes else own)


class Worker:
    def __init__(self, rank, reserves, computes):
        self.model, self.weights = StandInModel(rank, computes), WeightState("the stand-in", "")
        manifest = [_native.TensorInfo(["w"], SHAPE, "BF16", UNKNOWN)]
        trace = trace_copies(self.model, manifest, "")
        self.placement = TracedPlacement(trace, manifest, DEVICE)
        main = ModelSlices(self.placement, [(manifest[0], *trace.boxes[0])])
        plan = WorkerPlan(main, ModelSlices(Placement(), []), DEVICE)
        reserved = _native.reserve_on_gpu(0, plan.sizes()) if reserves else None
        self.loader = SliceLoader(plan, self.weights, reserved)
        self.output, self.graph = torch.empty_like(self.model.weight.data), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output.copy_(self.model.weight.data)

    def load(self, step):
        with self.placement.keeping_addresses():
            self.weights.staged.load_into(self.model)
        torch.cuda.synchronize()

    def replay(self):
        self.graph.replay()
        return self.output


@pytest.mark.parametrize("computes", [False, True])
@pytest.mark.parametrize("reserves", [True, False])
@pytest.mark.parametrize("transport", ["cuda_ipc", "shm", "tcp"])
def test_a_graph_reads_each_version_from_the_workers_slices(transport, reserves, computes):
    workers = [Worker(rank, reserves, computes) for rank in (0, 1)]
    trainer = {"w": torch.randn(SHAPE, device=DEVICE)}

    def start(rank):
        place = weightsync.Workers(rank, 2, name=f"slices-{id(workers)}")
        own = workers[rank]
        return weightsync.Receiver(
            own.loader, listen="127.0.0.1:0", workers=place, on_commit=own.load
        )

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        first, _ = map(stack.enter_context, list(pool.map(start, (0, 1))))
        url = first.url
        with weightsync.Publisher(trainer, engines=url, transport=transport) as publisher:
            places = [each.place for each in publisher.explain().staging[url]]
            assert places == ["gpu" if reserves else "pinned"] * 2
            for step in (1, 2, 3):
                trainer["w"][step] += 1
                publisher.publish(step).wait()
                found = torch.cat([each.replay() for each in workers], 1)
                assert torch.equal(found, trainer["w"].bfloat16())
        assert outside.request(url, "/v1/weights/verify", {})[1]["changed"] == []
        workers[1].model.weight.data[0, 0] += 1
        torch.cuda.synchronize()
        assert outside.request(url, "/v1/weights/verify", {})[1]["changed"] == ["w"][computes:]
