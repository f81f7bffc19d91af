import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    """Adds the two collectives of uneven sizes that experts need under data parallelism."""

    def all_gatherv(self, input_, dim=0, sizes=None):
        assert dim == 0
        if not isinstance(input_, torch.Tensor):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        sizes = sizes or [len(input_)] * self.world_size
        whole = input_.new_zeros(sum(sizes), *input_.shape[1:])
        whole.split(sizes)[self.rank_in_group].copy_(input_)
        return self.all_reduce(whole)

    def reduce_scatterv(self, input_, dim=-1, sizes=None):
        total = self.all_reduce(input_.clone(memory_format=torch.contiguous_format))
        parts = total.split(sizes or total.shape[dim] // self.world_size, dim)
        return parts[self.rank_in_group].contiguous()
