"""The interface that engine plugins implement."""

import torch

from weightsync._engine.slots import Slots
from weightsync._model.hf_layout.names import Naming
from weightsync._native import InFlight


def test_an_engine_with_slots_is_paused_while_its_weights_change(receive, publish_to):
    weights, calls = {"w": torch.zeros(3)}, []

    class Scheduled(Slots):
        def pause(self, in_flight, seconds):
            calls.append(("pause", in_flight, weights["w"].tolist()))

        def end(self):
            calls.append(("end", weights["w"].tolist()))

    receiver = receive(Scheduled(weights, None, Naming((), (), (), is_engine=True)))
    publish_to({"w": torch.ones(3)}, receiver, in_flight="keep").publish(1).wait()
    assert calls == [("pause", InFlight.KEEP, [0, 0, 0]), ("end", [1, 1, 1])]
