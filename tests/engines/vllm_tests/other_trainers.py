"""Trains with one of TRL's trainers against a vLLM server, in vLLM's environment.

Arguments: the trainer, the sharding, the model, a folder and the server's URL. After each sync, it
asks the server for a text's log-probabilities, to print how far they are from the trainer's.
"""

import json
import sys

import datasets
import peft
import requests
import torch
import trl
import trl_on_cpu

import weightsync.trl

TOKENS = [5, 9, 2, 40, 7, 11]


def reward(completions, **_):
    return [float(len(str(text)) + i) for i, text in enumerate(completions)]


def served_by(url, model):
    request = {"model": model, "prompt": TOKENS, "max_tokens": 1, "echo": True, "logprobs": 0}
    reply = requests.post(f"{url}/v1/completions", json=request, timeout=60).json()
    return torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(TOKENS)])


def main(kind, sharding, model, folder, url):
    options = {
        "vllm_server_base_url": url,
        "max_steps": 3,
        "learning_rate": 0.02,
        "per_device_train_batch_size": 2,
        "num_generations": 2,
        "max_completion_length": 8,
        "save_strategy": "no",
        "gradient_checkpointing": False,
        "bf16": False,
    }
    options |= {} if sharding == "none" else trl_on_cpu.arguments_for(sharding)
    prompt = "The heron stood in the"
    if kind == "AsyncGRPO":
        trl_on_cpu.use_plain_tree_attention()
        options |= {"dtype": "float32", "token_budget": 256}
        prompt = [{"role": "user", "content": prompt}]
    else:
        options |= {"use_vllm": True, "vllm_mode": "server"}
    trainer = getattr(weightsync.trl, f"{kind}Trainer")(
        model,
        reward,
        getattr(trl, f"{kind}Config")(folder, **options),
        train_dataset=datasets.Dataset.from_dict({"prompt": [prompt] * 32}),
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear"),
        weightsync={"checkpoints": f"{folder}/ours"},
    )
    trained, gaps, publish = [], [], trainer._publish

    def publish_and_compare(**options):
        publish(**options)
        mark = {"zero3": "ds_tensor", "fsdp2": "placements", "none": "shape"}[sharding]
        assert any(hasattr(each, mark) for each in trainer.model.parameters())
        tokens = torch.tensor([TOKENS])
        with torch.no_grad():
            logits = trainer.model_wrapped(input_ids=tokens).logits[0, :-1]
        trained.append(logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0])
        gaps.append((trained[-1] - served_by(url, model)).abs().max().item())

    trainer._publish = publish_and_compare
    trainer.train()
    if trainer.is_world_process_zero():
        moved = (trained[-1] - trained[0]).abs().max().item()
        versions = getattr(trainer, "model_version", None)
        print(
            "\nRESULT", json.dumps({"gaps": gaps, "moved": moved, "versions": versions}), flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
