from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

_apply = CPUUnquantizedExperts.apply


def apply(self, *, topk_ids, expert_map, **others):
    """vLLM's CPU class ignores the map, which gives wrong results under expert parallelism."""
    local = topk_ids if expert_map is None else expert_map[topk_ids].to(topk_ids.dtype)
    return _apply(self, topk_ids=local, expert_map=expert_map, **others)


def map_to_local_experts():
    CPUUnquantizedExperts.apply = apply
