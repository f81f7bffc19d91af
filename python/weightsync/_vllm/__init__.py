"""The plugin that vLLM loads in each of its processes. docs/engines.md describes it."""


def register() -> None:
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory as Factory
    except ImportError:
        return  # a release that has no such backends
    if "weightsync" not in Factory._registry:
        Factory.register_engine("weightsync", "weightsync._vllm.backend", "Backend")
