"""An extension of vLLM's worker, with which tests change its pace and look at its weights."""

import hashlib
import json
import os
import signal
import time
from pathlib import Path

import torch


def _checksum_of(tensor):
    return hashlib.sha256(tensor.data.cpu().contiguous().view(torch.uint8).numpy()).hexdigest()


class Extension:
    def slow_down(self, seconds):
        """Keeps a small model's requests in flight for as long as a large one's."""
        execute = type(self).execute_model

        def slowly(*arguments, **options):
            time.sleep(seconds)
            return execute(self, *arguments, **options)

        self.execute_model = slowly

    def describe_parameters(self, folder):
        """Writes a file, as vLLM drops the answers of all data-parallel replicas but the first."""
        described = {
            name: [each.data_ptr(), each.nbytes, _checksum_of(each)]
            for name, each in self.model_runner.get_model().named_parameters()
        }
        Path(folder, f"{os.getpid()}.json").write_text(json.dumps(described))

    def damage(self, name, rank):
        if self.rank == int(rank):
            self.model_runner.get_model().get_parameter(name).data.view(-1)[0] += 1

    def move(self, name):
        """Some models give a parameter new memory in their first forward pass."""
        parameter = self.model_runner.get_model().get_parameter(name)
        parameter.data = parameter.data.clone()

    def die_at(self, phase, rank):
        """Kills a worker as it finishes staging the next version, or as it loads it."""
        from weightsync._plugin import worker_plan

        if self.rank == int(rank):
            owner = worker_plan.WorkerPlan if phase == "prepare" else worker_plan.StagedSlices
            setattr(owner, phase, lambda *_: os.kill(os.getpid(), signal.SIGKILL))

    def zero_draft(self):
        """vLLM's own reset leaves the draft out."""
        draft = self.get_draft_model()
        for parameter in () if draft is None else draft.parameters():
            parameter.data.zero_()

    def record_proposals(self):
        speculator, self._proposals = self.model_runner.speculator, []

        def recording(*arguments, **options):
            tokens = type(speculator).propose(speculator, *arguments, **options)
            self._proposals += tokens.flatten().tolist()
            return tokens

        speculator.propose = recording

    def recorded_proposals(self):
        return self._proposals
