"""A `load_weights` function that takes slices on a GPU, which may be nearly full."""

import pytest
import torch

import weightsync
from weightsync import Slot


@pytest.fixture(params=["with room", "full"])
def place(request):
    """Returns a function that leaves the GPU as the case needs it, and says where to stage."""
    taken = []

    def place():
        if request.param == "with room":
            return "gpu"
        free, total = torch.cuda.mem_get_info()
        taken.append(torch.empty(free - total // 25, dtype=torch.uint8, device="cuda"))
        return "pinned"

    yield place
    taken.clear()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("transport", ["cuda_ipc", "shm", "tcp"])
def test_a_loader_gets_its_slices_on_its_gpu(transport, place):
    trainer, taken = {"w": torch.randn(512, 4096, device="cuda")}, []
    like = torch.empty(512, 2048, dtype=torch.bfloat16, device="meta")
    slots = [Slot("w", like, shape=(512, 4096), offsets=(0, at)) for at in (2048, 0)]

    def load_weights(weights):
        taken[:] = [tensor.clone() for _, tensor in weights]

    with (
        weightsync.Receiver(load_weights, slots=slots, device="cuda", listen="127.0.0.1:0") as own,
        weightsync.Publisher(trainer, engines=own.url, transport=transport) as publisher,
    ):
        expected = place()
        assert publisher.explain().staging[own.url][0].place == expected
        for step in (1, 2, 3):
            trainer["w"][step] += 1
            publisher.publish(step).wait()
            assert [tensor.device for tensor in taken] == [trainer["w"].device] * 2
            assert torch.equal(torch.cat(taken[::-1], 1), trainer["w"].bfloat16())
