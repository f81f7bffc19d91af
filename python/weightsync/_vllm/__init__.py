"""The plugin that vLLM loads in each of its processes. docs/engines.md describes it."""

import logging


def register() -> None:
    """Runs even in a vLLM that does not select weightsync, so it must never raise."""
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory as Factory

        Factory.register_engine("weightsync", "weightsync._vllm.backend", "Backend")
    except Exception:
        logging.getLogger("weightsync").debug("vLLM has not taken the backend", exc_info=True)
