"""After a sync, each worker's tensors equal those that SGLang's own loader gives it."""

from pathlib import Path

from servers import SGLANG_PYTHON, sglang_environment
from sweeping import run_ranks

HERE = Path(__file__).parent


def test_every_architecture_that_both_build_small(tmp_path):
    settings = sglang_environment(
        PYTHONPATH=f"{HERE.parent}:{HERE.parents[1] / 'models'}",
        SGLANG_PLUGINS="weightsync",
        SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{tmp_path}/store",
    )
    outcomes, counts = run_ranks(SGLANG_PYTHON, HERE / "sweep_rank.py", tmp_path, settings)
    assert "refused" in outcomes.pop("minicpm3")  # SGLang deletes a layer once it has loaded it
    expected = "right", "not built"
    assert not {kind: told for kind, told in outcomes.items() if not told.startswith(expected)}
    assert all(told.startswith("right:") for case, told in outcomes.items() if "+" in case)
    assert counts["right"] >= 40
