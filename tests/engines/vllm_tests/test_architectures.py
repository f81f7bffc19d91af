"""After a sync, each worker's parameters equal those that vLLM's own loader gives it."""

from pathlib import Path

import pytest

from servers import VLLM_PYTHON, environment, has_plain_operators
from sweeping import run_ranks

HERE = Path(__file__).parent
FAULTS = "wrong", "refused", "does not start"
COMMON = "llama gpt2 gpt_neox gemma3_text phi3 qwen3_moe mixtral deepseek_v3 qwen2 bloom"


def sweep(folder, *cases, **settings):
    if not has_plain_operators():
        pytest.skip("it builds vLLM's models on a CPU")
    paths = HERE.parent, HERE.parents[1] / "models"
    own = environment(*paths, VLLM_LOGGING_LEVEL="ERROR", **settings)
    return run_ranks(VLLM_PYTHON, HERE / "sweep_rank.py", folder, own, *cases)


def test_every_architecture_that_both_build_small(tmp_path):
    outcomes, counts = sweep(tmp_path)
    assert "VLLM_RELOAD_MODE=layerwise" in outcomes.pop("mixtral+padded")
    assert not {kind: told for kind, told in outcomes.items() if told.startswith(FAULTS)}
    assert counts["right"] + counts["right by tracing"] > 80


def test_common_architectures_with_no_load_plan(tmp_path):
    outcomes, counts = sweep(tmp_path, *COMMON.split(), VLLM_RELOAD_MODE="layerwise")
    assert counts["right by tracing"] == len(outcomes), outcomes
