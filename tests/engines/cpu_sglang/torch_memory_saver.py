"""A stand-in for the allocator behind SGLang's --enable-memory-saver, which needs a GPU.

It releases the parameters alone. As on a GPU, they cannot be read or written while they are
released, and they come back without their values.
"""

import contextlib
import gc

import torch
from torch.nn import Parameter

configure_subprocess = contextlib.nullcontext


class StandInSaver:
    enabled = True
    disable = contextlib.nullcontext

    def __init__(self):
        self._parameters = []
        self._memory = []  # that they had before the release

    @contextlib.contextmanager
    def region(self, tag, enable_cpu_backup):
        assert not enable_cpu_backup
        yield
        if tag == "weights":
            self._parameters = [p for p in gc.get_objects() if issubclass(type(p), Parameter)]

    def pause(self, tag):
        # SGLang next synchronizes the device that PyTorch was built for, and not the one it uses.
        torch.cuda.synchronize = torch.cpu.synchronize
        if tag == "weights":
            self._memory = [parameter.data.zero_() for parameter in self._parameters]
            for parameter in self._parameters:
                parameter.data = torch.empty_like(parameter)
                parameter.untyped_storage().resize_(0)

    def resume(self, tag):
        if tag == "weights":
            for parameter, memory in zip(self._parameters, self._memory, strict=True):
                parameter.data = memory


torch_memory_saver = StandInSaver()
