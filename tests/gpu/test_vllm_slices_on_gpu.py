"""The plugin's own loader on a GPU, with two workers whose weights are under a CUDA graph.

vLLM and its load plan are stand-ins here. tests/engines has the real ones, on a CPU.
"""

import contextlib
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import outside
import weightsync
from weightsync import _native
from weightsync._model.tensors import UNKNOWN

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
DEVICE = torch.device("cuda", 0)
SHAPE = 512, 4096
VLLM = (
    "vllm vllm.distributed.weight_transfer vllm.lora.peft_helper vllm.model_executor.model_loader"
)


@pytest.fixture
def plugin():
    with mock.patch.dict(sys.modules, {name: mock.MagicMock() for name in VLLM.split()}):
        from weightsync._vllm import slice_loader, weight_state, worker_plan

        yield slice_loader.SliceLoader, weight_state.WeightState, worker_plan.WorkerPlan


class Worker:
    """Holds half of the columns of "w"."""

    def __init__(self, plugin, rank, reserves):
        loader, state, plan = plugin
        self.model = torch.nn.Linear(2048, 512, False, DEVICE, torch.bfloat16)
        box = (0, 512), (2048 * rank, 2048 * (rank + 1))
        write = types.SimpleNamespace(module="", tensor="weight")
        stand_in = types.SimpleNamespace(
            entries={"w": types.SimpleNamespace(writes=[write])},
            get_dest=lambda _: [(box, self.model.weight.data)],
        )
        info = _native.TensorInfo(["w"], SHAPE, "BF16", UNKNOWN)
        own, self.weights = plan(self.model, stand_in, [(info, box)], [], set(), DEVICE), state()
        reserved = _native.reserve_on_gpu(0, own.sizes()) if reserves else None
        self.loader = loader(own, self.weights, reserved)
        self.output, self.graph = torch.empty_like(self.model.weight.data), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output.copy_(self.model.weight.data)

    def load(self, step):
        self.weights.staged.load_into(self.model)
        torch.cuda.synchronize()

    def replay(self):
        self.graph.replay()
        return self.output


@pytest.mark.parametrize("reserves", [True, False])
@pytest.mark.parametrize("transport", ["cuda_ipc", "shm", "tcp"])
def test_a_graph_reads_each_version_from_the_workers_slices(transport, reserves, plugin):
    workers = [Worker(plugin, rank, reserves) for rank in (0, 1)]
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
        assert outside.request(url, "/v1/weights/verify", {})[1]["changed"] == ["w"]
