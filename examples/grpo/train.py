"""GRPO with LoRA on FSDP ranks. The policy learns to add, from the rollouts of a running engine.

    weightsync serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32
    torchrun --standalone --nproc-per-node=2 train.py HuggingFaceTB/SmolLM2-135M-Instruct

Start it again after a crash, and it goes on from its last checkpoint. Each step prints a JSON line.
"""

import argparse
import http.client
import json
import random
import re
import time
import urllib.parse
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import weightsync

PROBLEMS, GROUP, TOKENS = 2, 6, 3  # problems per rank and step, rollouts each, tokens each
KL_WEIGHT = 0.01


def roll_out(url: str, prompt: list[int], seed: int, step: int) -> Any:
    """Returns one completion, with its tokens and the engine's log-probabilities for them."""
    asked = {"prompt": prompt, "max_tokens": TOKENS, "seed": seed}
    asked |= {"logprobs": 0, "return_token_ids": True}
    engine = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc, timeout=120)
    engine.request("POST", "/v1/completions", json.dumps(asked))
    reply = json.load(engine.getresponse())
    engine.close()
    if reply.get("weight_version") != {"first": step, "last": step}:
        raise RuntimeError(f"the rollout is not from step {step}: {reply}")
    return reply["choices"][0]


def reward_of(text: str, answer: int) -> float:
    return float(re.match(rf"\s*{answer}(?!\d)", text) is not None)


def log_probabilities(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Returns the log-probabilities of the last TOKENS tokens of each row."""
    logits: torch.Tensor = model(input_ids=tokens[:, :-1], logits_to_keep=TOKENS).logits
    return logits.log_softmax(-1).gather(-1, tokens[:, -TOKENS:, None]).squeeze(-1)


def learn(model: Any, tokenizer: Any, url: str, step: int) -> tuple[float, float]:
    """Accumulates one batch's gradient.

    Returns the batch's reward, and the largest difference from the engine's log-probabilities.
    """
    chance = random.Random(f"{step} {dist.get_rank()}")
    rows: list[list[int]] = []
    rewards = []
    served = torch.full((PROBLEMS * GROUP, TOKENS), torch.nan)  # NaN past a completion's end
    for _ in range(PROBLEMS):
        a, b = chance.randint(1, 9), chance.randint(1, 9)
        prompt = tokenizer.encode(f"Q: What is {a} plus {b}?\nA:")
        for _ in range(GROUP):
            choice = roll_out(url, prompt, chance.getrandbits(32), step - 1)
            made = choice["token_ids"]
            served[len(rows), : len(made)] = torch.tensor(choice["logprobs"]["token_logprobs"])
            rows.append(prompt + made + [0] * (TOKENS - len(made)))
            rewards.append(reward_of(choice["text"], a + b))

    tokens, is_made = torch.tensor(rows), ~served.isnan()
    groups = torch.tensor(rewards).view(PROBLEMS, GROUP)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    with torch.no_grad(), model.disable_adapter():  # the reference model is the base
        reference = log_probabilities(model, tokens)
    policy = log_probabilities(model, tokens)
    # Each batch is used once, so the ratio to the old policy is 1, and needs no clipping.
    ratio = (policy - policy.detach()).exp()
    divergence = (reference - policy).exp() - (reference - policy) - 1
    (KL_WEIGHT * divergence - ratio * advantages.view(-1, 1))[is_made].mean().backward()

    reward, gap = groups.mean(), (policy.detach() - served)[is_made].abs().max()
    dist.all_reduce(reward)
    dist.all_reduce(gap, dist.ReduceOp.MAX)
    return reward.item() / dist.get_world_size(), gap.item()


def main() -> None:
    parser = argparse.ArgumentParser(description="GRPO with LoRA, against a running engine.")
    parser.add_argument("model")
    parser.add_argument("--engine", default="http://127.0.0.1:8001")
    parser.add_argument("--checkpoints", default="ckpt")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=5)
    given = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*base.model.layers, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4)

    state = {"optimizer": optimizer}
    checkpoints = weightsync.Checkpoints(
        given.checkpoints, tokenizer=tokenizer, every=given.save_every, keep_last=2
    )
    done = weightsync.resume(checkpoints, model, state=state) or 0
    with weightsync.Publisher(model, engines=[given.engine], checkpoints=checkpoints) as publisher:
        publisher.publish(done, save=False).wait("serving")  # after a crash, the engine is ahead
        for step in range(done + 1, given.steps + 1):
            start = time.perf_counter()
            reward, gap = learn(model, tokenizer, given.engine, step)
            optimizer.step()
            optimizer.zero_grad()
            report = publisher.publish(step, state=state).wait("serving")
            line = {"step": step, "reward": reward, "gap": gap, "sync": report.seconds}
            if dist.get_rank() == 0:
                print(json.dumps(line | {"seconds": time.perf_counter() - start}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
