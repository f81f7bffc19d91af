"""One rank of a real trainer, or one worker of a real tensor-parallel engine.

It reads calls as lines of JSON, and answers each with one line.
"""

import json
import sys

import torch
import torch.distributed as dist
import transformers

import models
import weightsync
from wrappings import fsdp2

TOKENS = torch.arange(10).view(2, 5)
SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 1024}
SIZES |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4}


def llama(seed):
    return models.llama(seed, **SIZES, tie_word_embeddings=False)


class Trainer:
    def start(self, url, is_replicated=False, **options):
        self.model = llama(0) if is_replicated else fsdp2(llama(0))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.publisher = weightsync.Publisher(self.model, engines=url, **options)

    def publish_in_process(self, **options):
        """Publishes to an engine in each rank's process, and says whether that got the weights."""
        engine, expected = llama(1), llama(0).state_dict()
        with (
            weightsync.Receiver(engine, **options) as receiver,
            weightsync.Publisher(fsdp2(llama(0)), engines=receiver, timeout=10) as publisher,
        ):
            publisher.publish(1).wait()
            return all(torch.equal(own, expected[name]) for name, own in engine.named_parameters())

    def train(self):
        loss = self.model(TOKENS, labels=TOKENS).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def nudge(self):
        """Changes few weights."""
        self.model.model.norm.weight.detach().mul_(1.5)

    def publish(self, step, save=False):
        (engine,) = self.publisher.publish(step, save=save).wait().engines
        return {"transport": engine.transport, "bytes": engine.bytes_sent, "notes": engine.notes}

    def explain(self):
        return str(self.publisher.explain())

    @torch.no_grad()
    def logits(self):
        logits = self.model(TOKENS).logits.tolist()
        getattr(self.model, "reshard", list)()
        return logits

    def close(self):
        self.publisher.close()


class Worker:
    def load(self, folder):
        """Returns the bytes of this worker's slices."""
        config = transformers.distributed.DistributedConfig(tp_plan="auto")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=config
        )
        return sum(getattr(each, "_local_tensor", each).nbytes for each in self.model.parameters())

    def start(self, **options):
        self.receiver = weightsync.Receiver(self.model, **options)

    @torch.no_grad()
    def logits(self):
        with self.receiver.pin() as version:
            return version, self.model(TOKENS).logits.tolist()

    def version(self):
        return self.receiver.version

    def close(self):
        self.receiver.close()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    peer = Trainer() if sys.argv[1] == "trainer" else Worker()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            answer = {"result": getattr(peer, method)(**arguments)}
        except weightsync.Error as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)
