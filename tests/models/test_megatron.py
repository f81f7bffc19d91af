"""Real Megatron-Core models on two ranks are never saved by halves."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import ranks
import weightsync
from reference import assert_same

CASES = {}
case = ranks.adding_to(CASES)


@contextlib.contextmanager
def gpt(tensor=1, pipeline=1):
    # The release for Python 3.11 uses TorchScript, which torch has dropped.
    vars(torch.jit).setdefault("script", lambda function: function)
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    sizes = {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline}
    parallel_state.initialize_model_parallel(**sizes)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=2,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        **sizes,
    )
    torch.manual_seed(0)
    first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    yield GPTModel(config, get_gpt_layer_local_spec(), 32, 8, pre_process=first, post_process=last)
    parallel_state.destroy_model_parallel()


@case(("tensor",), ("pipeline",))
def a_split_model_is_refused(kind, folder):
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    with gpt(**{kind: 2}) as model:
        for group in (None, alone):
            with pytest.raises(weightsync.Error, match=f"2 ranks by Megatron's {kind} parallelism"):
                weightsync.Publisher(model, checkpoints=folder, group=group)
        with pytest.raises(weightsync.Mismatch, match="different"):
            weightsync.full_tensors(dict(model.named_parameters()))


@case()
def a_model_that_each_rank_holds_whole_is_taken(folder):
    with gpt() as model:
        assert_same(dict(weightsync.full_tensors(model)), dict(model.named_parameters()))


@pytest.mark.parametrize("name", CASES)
def test_on_both_ranks(name):
    ranks.assert_passes(__name__, 2, name)
