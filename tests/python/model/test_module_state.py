"""Extra state, and buffers that are not persistent, are carried over or refused."""

import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn

import architectures
import weightsync
from architectures import assert_computes, logits_of

X = torch.ones(3, 2)


class Gained(nn.Linear):
    def __init__(self, gain=1.0):
        super().__init__(2, 2)
        self.register_buffer("gain", torch.full((2,), gain), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.gain


def test_a_buffer_that_differs_from_the_engines_is_refused(receive, publish_to):
    told = r"gain \[2\] is \[3.0, 3.0\] in the trainer but \[1.0, 1.0\] in the engine"
    with pytest.raises(weightsync.Mismatch, match=told):
        publish_to(Gained(3.0), receive(Gained()))
    publish_to(Gained(0.1), receive(Gained(0.1).bfloat16())).publish(1).wait()


@pytest.mark.parametrize("call", ["publish", "save"])
def test_a_buffer_that_training_moves_is_refused(call, receive, publish_to, tmp_path):
    model = Gained(0.1)
    publisher = publish_to(model, receive(Gained(0.1).state_dict()), checkpoints=tmp_path)
    model.gain = model.gain.bfloat16()  # as FSDP's mixed precision does
    getattr(publisher, call)(1).wait()
    model.gain.data[1] = 2
    with pytest.raises(weightsync.Mismatch, match=r"gain has changed .* persistent=True"):
        getattr(publisher, call)(2)


@pytest.mark.parametrize("option", ["ignore_config", "skip"])
def test_the_user_may_let_a_buffer_differ(option, receive, publish_to):
    model, receiver = Gained(3.0), receive(Gained())
    publisher = publish_to(model, receiver, **{option: "gain"})
    model.gain += 1
    publisher.publish(1).wait()
    assert receiver.version == 1


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        for name in ("table", "tokens_seen", "cos_cached"):
            self.register_buffer(name, torch.zeros(3, 2), persistent=False)

    def forward(self, x):
        self.tokens_seen.add_(len(x)) if self.training else None
        self.remember(x)
        return super().forward(self.table) + self.cos_cached * 0

    def remember(self, x):
        self.table[: len(x)] = x


def test_caches_and_counters_may_differ(receive, publish_to):
    model, engine = Caching(), Caching().eval()
    model(5 * X)
    publisher = publish_to(model, receive(engine))
    model(7 * X)
    model.cos_cached += 1
    publisher.publish(1).wait()
    assert engine(X).equal(model(X))


def test_a_buffer_that_was_hung_on_a_librarys_module_counts(receive, publish_to):
    model, engine = architectures.build("gemma3"), architectures.build("gemma3", 1).bfloat16()
    publish_to(model, receive(engine)).publish(1).wait()  # whose own buffers derive from the config
    for side, value in ((model, 2.0), (engine, 1.0)):
        side.model.norm.register_buffer("gain", torch.tensor(value), persistent=False)
    with pytest.raises(weightsync.Mismatch, match=r"model\.norm\.gain is 2.0 in the trainer"):
        publish_to(model, receive(engine))


@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_layer_that_the_engine_or_from_pretrained_lacks_is_refused(
    is_persistent, receive, publish_to, tmp_path
):
    model = architectures.build("qwen3")
    layer = model.model.layers[0].mlp.down_proj
    layer.__class__ = Gained
    layer.register_buffer("gain", torch.tensor(3.0), persistent=is_persistent)
    holder = nn.ModuleDict({"held": model})
    with pytest.raises(weightsync.Mismatch, match=r" model\.layers\.0\.mlp\.down_proj\.gain"):
        publish_to(holder, receive(architectures.build("qwen3")))
    with pytest.raises(weightsync.CheckpointError, match="a Linear in place of the Gained that"):
        publish_to(model, checkpoints=tmp_path).save(1).wait()


class Stateful(nn.Linear):
    def __init__(self, state):
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize(
    "state_at",
    [
        lambda step: 0.1 * step,
        lambda step: torch.full((2,), 0.1 * step),
        lambda step: {"gain": 0.1 * step, "of": (step, step > 1, "text", None, X * step)},
    ],
    ids=["number", "tensor", "nested"],
)
def test_extra_state_reaches_the_engine(state_at, receive, publish_to, swap):
    model, engine = Stateful(state_at(0)), Stateful(state_at(0))
    publisher = publish_to(model, receive(engine, swap=swap))
    for step in (1, 2, 3):
        model.state = state_at(step)
        publisher.publish(step).wait()
        assert repr(engine.state) == repr(state_at(step))


def test_extra_state_that_cannot_travel_is_compared(receive, publish_to):
    with pytest.raises(weightsync.Mismatch, match="mode is 'fast' in the trainer but 'slow' in"):
        publish_to(Stateful({"mode": "fast"}), receive(Stateful({"mode": "slow"})))
    model = Stateful("fast")
    publisher = publish_to(model, receive(Stateful("fast")))
    model.state = "slow"
    with pytest.raises(weightsync.Mismatch, match="_extra_state has changed"):
        publisher.publish(1)


@pytest.mark.parametrize("state_at", [torch.tensor, lambda value: {"gain": value}])
def test_resume_reads_extra_state_from_an_export(state_at, publish_to, tmp_path):
    publish_to(Stateful(state_at(3.0)), checkpoints=tmp_path).save(1).wait()
    loaded = Stateful(state_at(1.0))
    weightsync.resume(tmp_path, loaded, weights_only=True)
    assert loaded.state == state_at(3.0)


def test_a_checkpoint_is_a_state_dict_with_the_extra_state(publish_to, tmp_path):
    saved = publish_to(Stateful(X * 3), checkpoints=tmp_path).save(1).wait().checkpoint
    loaded = Stateful(X)
    loaded.load_state_dict(safetensors.torch.load_file(saved / "model.safetensors"))
    assert loaded.state.equal(X * 3)


class LlamaWithGain(hf.LlamaForCausalLM):
    gain = torch.tensor(1.0)

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = output.logits * self.gain
        return output

    def get_extra_state(self):
        return self.gain

    def set_extra_state(self, state):
        self.gain = state


def test_a_checkpoint_loads_with_its_extra_state_or_is_refused(publish_to, tmp_path):
    model = LlamaWithGain(architectures.build("llama").config).eval()
    model.gain = torch.tensor(3.0)
    publisher = publish_to(model, checkpoints=tmp_path)
    saved = publisher.save(1).wait().checkpoint
    assert_computes(LlamaWithGain.from_pretrained(saved), "llama", logits_of(model, "llama"))
    model.gain = {"gain": 3.0}
    with pytest.raises(weightsync.CheckpointError, match=r"would not load _extra_state\.gain"):
        publisher.save(2).wait()
