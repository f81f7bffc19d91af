"""An engine in a process of its own, which computes only by replaying a captured CUDA graph."""

import io
import os

import torch

import models
import weightsync

TOKENS = torch.arange(10).view(2, 5)


def place(process):
    """Gives the process a GPU. With too few GPUs, makes NCCL treat it as a separate host."""
    torch.cuda.set_device(process % torch.cuda.device_count())
    if torch.cuda.device_count() < 3:
        os.environ["NCCL_HOSTID"] = f"process{process}"


def logits(model):
    # A ready mask keeps transformers from reading the GPU, which a capture forbids.
    mask = torch.full((1, 1, 5, 5), -1e4, dtype=model.dtype, device=model.device).triu(1)
    return model(model.tokens, attention_mask=mask, use_cache=False).logits


def build(seed=1):
    model = models.llama(seed, hidden_size=32).bfloat16().cuda().eval()
    model.tokens = TOKENS.cuda()
    return model


class Engine:
    def __init__(self):
        place(2)
        self.receiver = None

    @torch.no_grad()
    def start(self, swap=None):
        if self.receiver:
            self.receiver.close()
        self.model = build()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            logits(self.model)
            torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.logits = logits(self.model)
        self.receiver = weightsync.Receiver(self.model, listen="127.0.0.1:0", swap=swap)
        return self.receiver.url

    def answer(self):
        """The version, its weights, and what the graph makes of them."""
        with self.receiver.pin() as version:
            self.graph.replay()
            saved = io.BytesIO()
            torch.save((version, self.model.state_dict(), self.logits), saved)
        return saved.getvalue()

    def start_plain(self, elements, swap):
        """Serves one tensor, with no graph."""
        if self.receiver:
            self.receiver.close()
        self.model = {"w": torch.zeros(elements, device="cuda")}
        self.receiver = weightsync.Receiver(self.model, listen="127.0.0.1:0", swap=swap)
        return self.receiver.url

    def values(self):
        return self.model["w"].unique().tolist()

    def pid(self):
        return os.getpid()
