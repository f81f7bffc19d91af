"""A publish is refused if the engine's config would make it compute something else."""

import copy

import pytest
import torch
import transformers as hf

import architectures
import models
import outside
import weightsync
from architectures import assert_computes, logits_of

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    config = hf.LlamaConfig(**architectures.TEXT | copy.deepcopy(changes))
    return hf.LlamaForCausalLM(config).eval()


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | parameters}


@pytest.mark.parametrize(
    ("trainers", "engines", "told"),
    [
        (rope(**YARN), {}, 'rope_type is "yarn" in the trainer but "default" in the engine'),
        (rope(rope_theta=50.0), {}, "rope_theta is 50.0 in the trainer but 10000.0 in the engine"),
        (rope(**YARN, attention_factor=2.0), rope(**YARN), "is 2.0 in the trainer but not set"),
        ({"num_attention_heads": 4, "num_key_value_heads": 4}, {}, "num_attention_heads is 4 in"),
        ({"hidden_act": "relu"}, {}, 'hidden_act is "relu" in the trainer but "silu"'),
        ({"rms_norm_eps": 0.1}, {}, "rms_norm_eps is 0.1 in the trainer but 1e-06"),
        ({"is_causal": False}, {}, "is_causal is false in the trainer but true"),
        (
            rope(rope_type="dynamic", factor=8.0) | {"max_position_embeddings": 4},
            rope(rope_type="dynamic", factor=8.0),
            "max_position_embeddings is 4 in the trainer but 2048",
        ),
    ],
)
def test_a_setting_that_changes_the_logits_is_refused(trainers, engines, told, receive):
    model, engine = llama(**trainers), llama(**engines)
    assert not torch.allclose(logits_of(model, "llama"), logits_of(engine, "llama"), atol=1e-3)
    receiver = receive(engine)
    with pytest.raises(weightsync.Mismatch, match=f"cannot publish to {receiver.url}: .*{told}"):
        weightsync.Publisher(models.with_lora(model), engines=receiver.url)
    assert receiver.version is None


@pytest.mark.parametrize(
    "changes",
    [
        {"use_cache": False},
        {"max_position_embeddings": 32},
        {"attention_dropout": 0.5},
        {"attn_implementation": "eager"},
        {"pad_token_id": 3, "eos_token_id": [1, 2]},
        {"hidden_act": "swish"},
        {"dtype": "bfloat16", "pretraining_tp": 2, "initializer_range": 1.0},
        {"unsloth_version": "2026.1", "a_note_of_the_users": "first try"},
    ],
)
def test_a_setting_that_leaves_the_logits_may_differ(changes, receive, publish_to):
    model, engine = llama(**changes), llama(1)
    publish_to(model, receive(engine)).publish(1).wait()
    assert_computes(engine, "llama", logits_of(model, "llama"))


@pytest.mark.parametrize("name", ["rope_parameters", "rope_theta", "rope_parameters.rope_theta"])
def test_ignore_config_lifts_the_refusal_of_that_setting_alone(name, receive, publish_to):
    receiver = receive(llama(1))
    publish_to(llama(**rope(rope_theta=50.0)), receiver, ignore_config=[name]).publish(1).wait()
    assert receiver.version == 1
    other = llama(**rope(rope_theta=50.0), hidden_act="relu")
    with pytest.raises(weightsync.Mismatch, match=r": hidden_act is [^;]*$"):
        publish_to(other, receiver, ignore_config=name)


@pytest.mark.parametrize("given", [None, 3, [""], {"rope_theta": 1}])
def test_ignore_config_takes_only_names(given):
    with pytest.raises(weightsync.Error, match="ignore_config must be a list of the names"):
        weightsync.Publisher(llama(), ignore_config=given)


def test_the_padding_token_counts_for_a_reward_model(receive, publish_to):
    model, engine = (hf.LlamaForSequenceClassification(llama().config).eval() for _ in range(2))
    engine.load_state_dict(model.state_dict())
    model.config.pad_token_id = int(architectures.TOKENS[0, -1])
    assert not torch.allclose(logits_of(model, "llama"), logits_of(engine, "llama"))
    with pytest.raises(weightsync.Mismatch, match="pad_token_id is 11 in the trainer but not set"):
        publish_to(model, receive(engine))


def test_rope_scaling_stands_for_all_of_rope_but_its_base(receive, publish_to):
    receiver = receive(llama(1))
    publish_to(llama(**rope(**YARN)), receiver, ignore_config="rope_scaling").publish(1).wait()
    with pytest.raises(weightsync.Mismatch, match=r": rope_parameters\.rope_theta is [^;]*$"):
        publish_to(llama(**rope(**YARN, rope_theta=5.0)), receiver, ignore_config="rope_scaling")


def test_the_type_counts_only_if_the_classes_differ(receive, publish_to):
    settings = architectures.TEXT | {"head_dim": 8, "tie_word_embeddings": False}
    engine = receive(llama(1))
    granite = hf.GraniteForCausalLM(
        hf.GraniteConfig(**settings, architectures=["LlamaForCausalLM"])
    )
    with pytest.raises(weightsync.Mismatch, match='model_type is "granite" in the trainer'):
        publish_to(granite, engine)
    own = type("OwnConfig", (hf.LlamaConfig,), {"model_type": "own"})
    publish_to(hf.LlamaForCausalLM(own(**settings)), engine).publish(1).wait()
    assert engine.version == 1


def test_a_nested_setting_is_named_by_its_path(receive, publish_to):
    model, engine = architectures.build("llava"), architectures.build("llava", 1)
    engine.config.vision_config.layer_norm_eps = 0.5
    with pytest.raises(weightsync.Mismatch, match=r"vision_config\.layer_norm_eps is 1e-05 in"):
        publish_to(model, receive(engine))


def test_a_config_that_changes_during_the_run_is_compared_again(receive, publish_to):
    model, receiver = llama(), receive(llama(1))
    publisher = publish_to(model, receiver)
    publisher.publish(1).wait()
    model.config.rope_parameters["rope_theta"] = 50.0
    with pytest.raises(weightsync.Mismatch, match=r"rope_theta is 50\.0.*serves step 1"):
        publisher.publish(2)
    model.config.rope_parameters["rope_theta"] = 1e4
    publisher.publish(3).wait()
    assert receiver.version == 3


def test_an_engine_that_restarts_with_the_right_config_is_taken_back(receive, publish_to):
    right, wrong = receive(llama(1)), receive(llama(1, hidden_act="relu"))
    publisher = publish_to(llama(), right, wrong, require=1)
    assert "hidden_act is" in publisher.publish(1).wait().left_behind[wrong.url]
    wrong.close()
    again = receive(llama(1), listen=wrong.url)
    steps = (step for step in range(2, 2000) if not publisher.publish(step).wait().left_behind)
    assert next(steps) == again.version


class Engine(hf.LlamaForCausalLM):
    def load_weights(self, tensors):
        self.load_state_dict(dict(tensors))


def test_a_method_of_a_model_brings_that_models_config(receive, publish_to):
    model = llama(hidden_act="relu")
    with pytest.raises(weightsync.Mismatch, match="hidden_act"):
        publish_to(model, receive(Engine(llama().config).load_weights))
    with pytest.raises(weightsync.Mismatch, match="hidden_act"):
        publish_to(model.named_parameters, receive(llama()))


def test_verify_compares_the_config_of_an_engine_that_loads_by_itself(receive, tmp_path):
    llama(hidden_act="relu").save_pretrained(tmp_path)
    done = outside.run("verify", tmp_path, receive(Engine(llama().config).load_weights).url)
    assert 'cannot be hashed. The configs are not equal: hidden_act is "relu"' in done.stderr


def test_explain_says_what_was_not_compared(receive, publish_to):
    def notes(model, engine):
        return publish_to(model, receive(engine)).explain().engines[0].notes

    assert notes(llama(), llama(1)) == ()
    assert notes(llama(), llama(1).state_dict()) == (
        "The configs were not compared, as that of the engine cannot be read.",
    )
    assert "that of the trainer cannot" in notes(llama().state_dict(), llama(1))[0]
    assert notes(llama(extra=1), llama(1)) == (
        "These were not compared, as only one side states them: extra.",
    )
