"""`./run models` runs this with transformers 4, whose rules for names are of another kind."""

import peft
import pytest
import transformers

import weightsync
from architectures import as_saved, assert_computes, build, logits_of
from reference import assert_same


@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "t5", "mixtral", "gpt_oss", "qwen2_5_vl", "llava"]
)
def test_the_engine_and_the_checkpoint_have_what_save_pretrained_would(name, tmp_path):
    assert transformers.__version__.startswith("4.")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    if name == "gpt_oss":
        config.target_modules = {"q_proj"}
    model, engine = peft.get_peft_model(build(name), config).eval(), build(name, seed=1)
    with (
        weightsync.Receiver(engine, listen=None) as receiver,
        weightsync.Publisher(model, engines=receiver, checkpoints=tmp_path) as publisher,
    ):
        saved = publisher.publish(1, save=True).wait().checkpoint
    whole = dict(weightsync.full_tensors(model))
    assert_same(whole, as_saved(engine, ties=whole))
    for found in (engine, type(engine).from_pretrained(saved)):
        assert_computes(found, name, logits_of(model, name))
