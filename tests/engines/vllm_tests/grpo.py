"""Trains with TRL's GRPO, in vLLM's environment. Arguments: the model, a folder, and a URL if any.

TRL itself measures how far vLLM's log-probabilities are from the trainer's. It prints those.
"""

import functools
import json
import sys

import datasets
import peft
import trl
from trl.generation import vllm_generation

from weightsync import Mismatch
from weightsync.trl import GRPOTrainer


def reward(completions, **_):
    return [float(len(text) + i) for i, text in enumerate(completions)]


def main(model, folder, url=None):
    # TRL leaves it at 16 bits, which only some CPUs repack, and many are slow at.
    vllm_generation.LLM = functools.partial(
        vllm_generation.LLM, dtype="float32", enforce_eager=True
    )
    where = (
        {"vllm_mode": "server", "vllm_server_base_url": url} if url else {"vllm_mode": "colocate"}
    )
    arguments = trl.GRPOConfig(
        folder,
        use_vllm=True,
        vllm_max_model_length=128,
        max_steps=3,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=8,
        logging_steps=1,
        save_steps=2,
        gradient_checkpointing=False,
        bf16=False,
        **where,
    )
    trainer = GRPOTrainer(
        model,
        reward,
        arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["The heron stood in the"] * 8}),
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear"),
        weightsync={"checkpoints": f"{folder}/ours"},
    )
    trainer.train()
    tokens = trainer.processing_class("The heron stood in the river.", return_tensors="pt")
    tokens = tokens.input_ids.to(trainer.model.device)
    trained = trainer.model(tokens).logits.log_softmax(-1)
    with trainer.model.disable_adapter():
        moved = (trained - trainer.model(tokens).logits.log_softmax(-1)).abs().mean().item()
    key = "sampling/sampling_logp_difference/mean"
    gaps = [entry[key] for entry in trainer.state.log_history if key in entry]
    trainer.model.config.rms_norm_eps, refusal = 0.5, ""
    try:
        trainer.vllm_generation.sync_weights()
    except Mismatch as error:
        refusal = str(error)
    print("\nRESULT", json.dumps({"gaps": gaps, "moved": moved, "refusal": refusal}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
