import functools
import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers

from reference import weights_of
from servers import MODEL, serving, small_llama


class Versions:
    """Two full versions and two adapters of a real model, in fp32, as trainers have them."""

    def __init__(self, root):
        self.root = root
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.start = root / "start"
        self.start.mkdir()
        for name in ("config.json", "model.safetensors"):
            shutil.copy(huggingface_hub.hf_hub_download(MODEL, name), self.start)
        self.tokenizer.save_pretrained(self.start)
        self.cold = functools.cache(self._cold)
        self.folder = functools.cache(self._folder)

    def save_small(self, folder):
        model = transformers.LlamaForCausalLM(small_llama(self.tokenizer))
        for part in (model, self.tokenizer):
            part.save_pretrained(folder)
        return model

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
