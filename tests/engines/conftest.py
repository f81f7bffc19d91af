import functools
import os

import peft
import pytest
import torch
import transformers

from reference import weights_of
from servers import MODEL, PROMPT, serving, small_llama

# NIXL then works without an RDMA card, and listens on loopback alone.
os.environ["UCX_NET_DEVICES"] = "lo"


class Versions:
    """Two full versions and two adapters of a small model, in fp32, as trainers have them."""

    def __init__(self, root):
        self.root = root
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.start = root / "start"
        self.save_small(self.start)
        self.cold = functools.cache(self._cold)
        self.folder = functools.cache(self._folder)

    def save_small(self, folder, model=None):
        torch.manual_seed(0)
        model = model or transformers.LlamaForCausalLM(small_llama(self.tokenizer))
        for part in (model, self.tokenizer):
            part.save_pretrained(folder)
        return model.eval()

    def base(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.start, dtype=torch.float32)

    def trainer(self, kind, letter="a"):
        model = self.base()
        if kind == "lora":
            config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
            model = peft.get_peft_model(model, config)
        return self.become(model, letter)

    @torch.no_grad()
    def become(self, model, letter):
        torch.manual_seed(ord(letter))
        start = {} if isinstance(model, peft.PeftModel) else self.base().state_dict()
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.copy_(start.get(name, 0) + torch.randn_like(parameter) * 0.02)
        return model

    def assert_computes(self, engine, model, tolerance=1e-4):
        """The engine's greedy tokens and log-probabilities are those of a transformers model."""
        tokens = self.tokenizer.encode(PROMPT)
        said, likeliest = engine.says()
        for token, top in zip(said, likeliest, strict=True):
            with torch.no_grad():
                expected = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).topk(3)
            tokens.append(expected.indices[0].item())
            before, text = (self.tokenizer.decode([each]) for each in tokens[-2:])
            assert token == text or "\ufffd" in before + text  # vLLM joins parts of a character
            found = sorted(top.values(), reverse=True)
            assert found == pytest.approx(expected.values.tolist()[: len(found)], abs=tolerance)

    def _folder(self, kind, letter):
        """Written by transformers."""
        model, folder = self.base(), self.root / f"{kind}-{letter}"
        model.load_state_dict(weights_of(self.trainer(kind, letter), torch.float32))
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        return folder

    def _cold(self, kind, letter):
        """What a vLLM says that was started from it."""
        with serving(self.folder(kind, letter)) as server:
            return server.says()


@pytest.fixture(scope="session")
def versions(tmp_path_factory):
    return Versions(tmp_path_factory.mktemp("versions"))
