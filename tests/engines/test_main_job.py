"""The job that weightsync is for, with a real model, a real vLLM and a real SGLang."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers

from servers import ADMIN_KEY, MODEL, PLUGIN, SETTINGS, serving, serving_sglang


def train(folder, *engines):
    settings = os.environ | SETTINGS | {"WEIGHTSYNC_ADMIN_KEY": ADMIN_KEY}
    script = Path(__file__).with_name("fsdp_trainer.py")
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [sys.executable, script, rank, folder, *(each.url for each in engines)]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=settings)))
            stack.callback(ranks[-1].kill)
        assert [each.wait(900) for each in ranks] == [0, 0]


def says(engine):
    return list(engine.says())


def test_after_each_step_of_two_fsdp_ranks_both_engines_equal_a_cold_start(versions, tmp_path):
    with serving(MODEL, *PLUGIN) as vllm, serving_sglang(MODEL) as sglang:
        earlier = [says(vllm), says(sglang)]  # which also fills their prefix caches
        train(tmp_path, vllm, sglang)
        assert vllm.version() == sglang.version() == "3"
    for step in (1, 2, 3):
        checkpoint, *synced = json.loads((tmp_path / f"{step}.json").read_text())
        assert all(said not in earlier for said in synced)
        earlier += synced
        saved = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        for start, said in zip((serving, serving_sglang), synced, strict=True):
            with start(checkpoint) as cold:
                assert says(cold) == said, f"step {step}"
                if step == 3:
                    versions.assert_computes(cold, saved, tolerance=1e-3)
