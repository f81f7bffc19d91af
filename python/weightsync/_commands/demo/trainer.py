"""One rank of the demo's trainer."""

import dataclasses
import warnings

import peft
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import weightsync
from weightsync._commands.pretrained import chat_tokens, load_model, load_tokenizer

_LEARNT = 0.03  # a loss at which the answer comes out word for word


class Trainer:
    def __init__(self, name: str, questions: list[str], answer: str, rate: float) -> None:
        self._tokenizer = load_tokenizer(name)
        question = {"role": "user", "content": questions[dist.get_rank()]}
        self._prompt = chat_tokens(self._tokenizer, [question])
        self._answer = self._tokenizer.encode(answer, add_special_tokens=False)
        self._answer.append(self._tokenizer.eos_token_id)

        torch.manual_seed(0)
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it for GPT-2, and says so
        base = load_model(name, "float32")
        lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        self._model = peft.get_peft_model(base, lora)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in base.modules():
            if type(module).__name__ in (base._no_split_modules or ()):
                fully_shard(module, mesh=mesh, reshard_after_forward=False)
        fully_shard(self._model, mesh=mesh)
        trainable = [p for p in self._model.parameters() if p.requires_grad]
        self._optimizer = torch.optim.AdamW(trainable, lr=rate, betas=(0.8, 0.95))

    def connect(self, url: str, folder: str) -> None:
        checkpoints = weightsync.Checkpoints(folder, tokenizer=self._tokenizer)
        self._publisher = weightsync.Publisher(self._model, engines=[url], checkpoints=checkpoints)

    def step(self, step: int, last_step: int) -> tuple[float, weightsync.Report]:
        """Trains and publishes one step. Also saves it if it is the last, or the loss is low."""
        logits = self._model(input_ids=torch.tensor([self._prompt + self._answer[:-1]])).logits
        predicted = logits[0, len(self._prompt) - 1 :]
        loss = torch.nn.functional.cross_entropy(predicted, torch.tensor(self._answer))
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        worst = loss.detach()
        dist.all_reduce(worst, dist.ReduceOp.MAX)

        update = self._publisher.publish(step, save=step == last_step or worst.item() < _LEARNT)
        serving = update.wait("serving")
        return worst.item(), dataclasses.replace(update.wait(), seconds=serving.seconds)

    def close(self) -> None:
        self._publisher.close()
