"""A module that holds a language model and a value head, as PPO trainers have it."""

import torch

import models


class WithValueHead(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.pretrained_model = model
        self.v_head = torch.nn.Linear(model.config.hidden_size, 1)

    def forward(self, input_ids):
        output = self.pretrained_model(input_ids=input_ids, output_hidden_states=True)
        return output.logits + self.v_head(output.hidden_states[-1])


def smallest(seed=0):
    """The model of the checkpoints in format_1/."""
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    return WithValueHead(models.llama(seed, **sizes))
