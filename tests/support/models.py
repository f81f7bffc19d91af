"""Small real models, with sizes that no number of ranks divides."""

import peft
import torch
import transformers
from torch import nn


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    settings = {
        "vocab_size": 67,
        "hidden_size": 28,
        "intermediate_size": 43,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | changes))


def gpt2(seed=0, **changes):
    torch.manual_seed(seed)
    settings = {"vocab_size": 67, "n_embd": 22, "n_layer": 2, "n_head": 2, "n_positions": 17}
    settings |= {"bos_token_id": 0, "eos_token_id": 0}
    settings |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}  # ranks must not diverge
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings | changes))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Linear(7, 7)  # named as DDP names its child
        self.base_layer = nn.Linear(7, 1)  # and as PEFT does; one row, for several ranks
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
        self.register_buffer("scratch", torch.rand(2), persistent=False)

    def forward(self, x):
        return self.module(x) + self.base_layer(x)


class Oddities(nn.Module):
    """Ties across modules, scalars, integers, and names that look like wrappers'."""

    def __init__(self):
        super().__init__()
        self.module = nn.Embedding(67, 7)
        self.layers = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(7, 67, bias=False)
        self.head.weight = self.module.weight
        self.temperature = nn.Parameter(torch.rand(()) + 1)
        self.register_buffer("steps", torch.randint(2**40, ()))
        self.register_buffer("flags", torch.rand(5) > 0.5)
        self.register_buffer("nothing", torch.empty(0, 3))

    def forward(self, input_ids):
        x = self.module(input_ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x) / self.temperature


def oddities(seed=0):
    torch.manual_seed(seed)
    return Oddities()


def with_lora(model, **changes):
    """Both factors are random, so that a merge that was left out shows."""
    settings = {"r": 3, "lora_alpha": 7, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**settings | changes))


def loss_of(model, seed, device="cpu"):
    tokens = torch.randint(67, (2, 5), generator=torch.Generator().manual_seed(seed))
    output = model(input_ids=tokens.to(device))
    return getattr(output, "logits", output).float().square().mean()


def optimizer_for(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


def train_step(model, optimizer, seed, device="cpu"):
    loss = loss_of(model, seed, device)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@torch.no_grad()
def perturb(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * 0.05)
