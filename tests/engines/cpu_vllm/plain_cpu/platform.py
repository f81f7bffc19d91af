import os
import socket
import sys
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform

from plain_cpu import operators


class PlainCpuPlatform(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        # The other runner is the GPU's. Triton for CPUs is not on PyPI, so its kernels need
        # Triton's interpreter, which is slow. Only that runner has speculative decoding.
        return os.environ.get("TRITON_INTERPRET") != "1"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        parallel = vllm_config.parallel_config
        executor = parallel.distributed_executor_backend
        # The base class wants Triton on x86, and its changes to the environment tune OpenMP.
        with mock.patch("vllm.triton_utils.HAS_TRITON", True), mock.patch.dict(os.environ):
            super().check_and_update_config(vllm_config)
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        parallel.distributed_executor_backend = executor  # as on a GPU
        vllm_config.compilation_config.custom_ops = ["none"]  # vLLM's own PyTorch layers

    @classmethod
    def import_kernels(cls):
        for operator in operators.ALL:
            setattr(torch.ops._C, operator.__name__, operator)

    @classmethod
    def get_device_communicator_cls(cls):
        from plain_cpu import experts  # only a worker gets here, and vLLM's layers are imported

        experts.map_to_local_experts()
        return "plain_cpu.communicator.Communicator"


class LoopbackStore(torch.distributed.TCPStore):
    """PyTorch's store would listen on every interface, whichever host it is given."""

    def __init__(self, host_name, port, world_size=None, is_master=False, *others, **options):
        if is_master and options.get("master_listen_fd") is None:
            listener = socket.create_server((os.environ.get("VLLM_HOST_IP", "127.0.0.1"), port))
            port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        super().__init__(host_name, port, world_size, is_master, *others, **options)


for name in ("torch.distributed", "torch.distributed.rendezvous", "vllm.distributed.utils"):
    if name in sys.modules:
        sys.modules[name].TCPStore = LoopbackStore
