"""Things that training code does to a model between two publishes. Each takes a random.Random."""

import copy

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.nn.utils import parametrize, prune

CHANGES = []


def change(function):
    CHANGES.append(torch.no_grad()(function))
    return function


def _linear(model, chance):
    """Returns a plain layer of the base model, with its parent and its name there."""
    found = [
        (parent, name, child)
        for prefix, parent in model.named_modules()
        for name, child in parent.named_children()
        if type(child) is nn.Linear and "weight" in child._parameters
        if "lora_" not in prefix and ".layers." in f".{prefix}"
    ]
    return chance.choice(found)


def _parameter(model, chance, wanted=lambda parameter: True):
    return chance.choice([p for p in model.parameters() if wanted(p)])


def _lora_layers(model):
    return [module for module in model.modules() if isinstance(module, LoraLayer)]


@change
def nothing_but_values(model, chance):
    _parameter(model, chance).add_(0.25)


@change
def replace_a_parameter(model, chance):
    layer = _linear(model, chance)[2]
    layer.weight = nn.Parameter(torch.randn_like(layer.weight), layer.weight.requires_grad)


@change
def replace_a_module(model, chance):
    parent, name, layer = _linear(model, chance)
    new = nn.Linear(layer.in_features, layer.out_features, bias=chance.random() < 0.3)
    setattr(parent, name, new.to(layer.weight.dtype))


@change
def assign_new_data(model, chance):
    parameter = _parameter(model, chance)
    parameter.data = torch.randn_like(parameter)


@change
def transpose_within_the_same_memory(model, chance):
    parameter = _parameter(model, chance, lambda p: p.ndim == 2 and p.shape[0] == p.shape[1])
    parameter.data = parameter.data.t()


@change
def swap_two_parameters_memory(model, chance):
    first = _parameter(model, chance)
    second = _parameter(model, chance, lambda p: (p.shape, p.dtype) == (first.shape, first.dtype))
    first.data, second.data = second.data, first.data


@change
def share_memory_between_two_parameters(model, chance):
    first = _parameter(model, chance)
    second = _parameter(model, chance, lambda p: (p.shape, p.dtype) == (first.shape, first.dtype))
    first.data = second.data


@change
def swap_tensors(model, chance):
    parameter = _parameter(model, chance)
    new = nn.Parameter(torch.randn_like(parameter), parameter.requires_grad)
    torch.utils.swap_tensors(parameter, new)


@change
def offload_and_reload(model, chance):
    kept = [(parameter, parameter.data.clone()) for parameter in model.parameters()]
    for parameter, values in kept:
        parameter.data = values


@change
def free_and_refill_a_storage(model, chance):
    parameter = _parameter(model, chance)
    storage, size = parameter.untyped_storage(), parameter.untyped_storage().nbytes()
    values = torch.randn_like(parameter)
    storage.resize_(0)
    blocker = torch.zeros(size, dtype=torch.uint8)  # takes the old address
    storage.resize_(size)
    parameter.copy_(values)
    del blocker


@change
def cast(model, chance):
    model.to(chance.choice([torch.float32, torch.bfloat16, torch.float16]))


@change
def read_the_same_bytes_as_another_dtype(model, chance):
    parameter = _parameter(model, chance)
    parameter.data = torch.rand_like(parameter, dtype=torch.float16)
    return lambda: setattr(parameter, "data", parameter.data.view(torch.bfloat16))


@change
def resize_the_embeddings(model, chance):
    model.resize_token_embeddings(chance.randrange(60, 80), mean_resizing=False)


@change
def untie_or_tie_the_head(model, chance):
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    is_tied = head.weight is embeddings.weight
    head.weight = nn.Parameter(torch.randn_like(head.weight)) if is_tied else embeddings.weight


@change
def register_a_buffer(model, chance):
    layer = _linear(model, chance)[2]
    layer.register_buffer("inv_freq", torch.rand(3), persistent=chance.random() < 0.7)


@change
def add_or_remove_a_pruning_hook(model, chance):
    pruned = [module for module in model.modules() if hasattr(module, "weight_mask")]
    if pruned:
        prune.remove(pruned[0], "weight")
    else:
        prune.l1_unstructured(_linear(model, chance)[2], "weight", 0.5)


@change
def add_or_remove_a_parametrization(model, chance):
    found = [module for module in model.modules() if parametrize.is_parametrized(module)]
    if found:
        parametrize.remove_parametrizations(found[0], "weight")
    else:
        parametrize.register_parametrization(_linear(model, chance)[2], "weight", nn.Tanh())


def _double_when_saving(module, state, prefix, metadata):
    state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2


@change
def add_or_remove_a_state_dict_hook(model, chance):
    norm = next(module for name, module in model.named_modules() if name.endswith("model.norm"))
    if norm._state_dict_hooks:
        norm._state_dict_hooks.clear()
    else:
        norm.register_forward_hook(lambda module, inputs, output: output * 2)
        norm.register_state_dict_post_hook(_double_when_saving)


@change
def switch_adapters(model, chance):
    if isinstance(model, peft.PeftModel):
        names = list(model.peft_config)
        model.base_model.set_adapter(chance.sample(names, chance.randint(1, len(names))))


@change
def switch_one_layers_adapter(model, chance):
    for layer in chance.sample(layers := _lora_layers(model), min(1, len(layers))):
        layer.set_adapter(chance.choice(list(layer.r)))


@change
def disable_or_enable_an_adapter(model, chance):
    for layer in chance.sample(layers := _lora_layers(model), min(1, len(layers))):
        if not layer.merged:
            layer.enable_adapters(layer.disable_adapters)


@change
def merge_or_unmerge_an_adapter(model, chance):
    for layer in chance.sample(layers := _lora_layers(model), min(1, len(layers))):
        if not layer.disable_adapters:
            layer.unmerge() if layer.merged else layer.merge()


@change
def rescale_an_adapter(model, chance):
    for layer in chance.sample(layers := _lora_layers(model), min(1, len(layers))):
        layer.scale_layer(chance.uniform(0.5, 1.5))


@change
def rescale_an_adapter_by_a_tensor(model, chance):
    for layer in chance.sample(layers := _lora_layers(model), min(1, len(layers))):
        scales = [torch.tensor(chance.uniform(0.5, 1.5)) for _ in layer.scaling]
        layer.scaling.update(zip(layer.scaling, scales, strict=True))
        return lambda: [scale.mul_(0.5) for scale in scales]


@change
def add_an_adapter(model, chance):
    if isinstance(model, peft.PeftModel) and len(model.peft_config) < 3:
        config = copy.deepcopy(model.peft_config["default"])
        config.r = chance.randint(1, 4)
        model.add_adapter(f"extra{len(model.peft_config)}", config)
