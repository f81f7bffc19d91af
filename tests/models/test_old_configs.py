"""A config.json that transformers 4 wrote fits the model that transformers 5 makes of it."""

import os
import subprocess
import sys

import safetensors.torch
import torch
import transformers as hf

import outside
import weightsync

WRITE_ALL = """
import contextlib, sys
import transformers as hf
from transformers.models.auto import modeling_auto as auto
assert hf.__version__.startswith("4.")
kinds = dict(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
for kind in kinds | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
    with contextlib.suppress(Exception):
        config = hf.AutoConfig.for_model(kind)
        config.save_pretrained(f"{sys.argv[1]}/{kind}")
        text = config.get_text_config()
        if text.rope_scaling is None:
            text.rope_theta, text.rope_scaling = 777.0, dict(yarn)
            config.save_pretrained(f"{sys.argv[1]}/{kind} with yarn")
"""


def test_no_type_of_model_is_refused_its_own_config(tmp_path):
    old = os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS_4"]}
    subprocess.run([sys.executable, "-c", WRITE_ALL, tmp_path], env=old, check=True, timeout=300)
    engine, refused, pushed = torch.nn.Linear(1, 1), {}, 0
    for folder in sorted(tmp_path.iterdir()):
        try:
            engine.config = hf.AutoConfig.from_pretrained(folder)
        except Exception:  # transformers 5 has dropped the type, or takes no YaRN for it
            continue
        safetensors.torch.save_file(engine.state_dict(), folder / "model.safetensors")
        with weightsync.Receiver(engine, listen="127.0.0.1:0") as receiver:
            done = outside.run("push", folder, receiver.url)
        pushed += 1
        if done.returncode:
            refused[folder.name] = done.stderr.partition(". The engine might not")[0]
    assert pushed > 200
    assert not refused, "\n".join(map(str, refused.items()))
