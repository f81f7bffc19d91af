"""Public folders from the Hub, with old names and extra tensors, work with every command."""

import huggingface_hub
import pytest
import torch
import transformers as hf

import weightsync
from outside import run
from reference import assert_same
from weightsync._commands import convert

MODELS = {
    "google-bert/bert-base-uncased": (hf.AutoModelForMaskedLM, []),
    "openai-community/gpt2": (hf.AutoModelForCausalLM, ["merges.txt"]),
    "google-t5/t5-small": (hf.AutoModelForSeq2SeqLM, ["spiece.model"]),
    "sentence-transformers/all-MiniLM-L6-v2": (
        hf.AutoModel,
        ["modules.json", "1_Pooling/config.json"],
    ),
    "openai/whisper-tiny": (hf.AutoModelForSpeechSeq2Seq, ["normalizer.json"]),
}


def succeeds(*arguments):
    done = run(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", MODELS)
def test_a_public_folder_is_pushed_verified_converted_and_resumed(name, tmp_path):
    auto, other_files = MODELS[name]
    try:
        source = convert.located(name, with_weights=True)
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{name} did not download: {error}")
    expected = auto.from_pretrained(source)
    model = auto.from_config(expected.config)
    with weightsync.Receiver(model, listen="127.0.0.1:0") as receiver:
        succeeds("push", source, receiver.url)
        assert_same(model, expected)
        succeeds("verify", source, receiver.url)
        convert.run(name, str(tmp_path), None, None, None, None, "100MB")
        succeeds("verify", tmp_path, receiver.url)
    succeeds("verify", source, tmp_path)
    assert_same(auto.from_pretrained(tmp_path), expected)
    for file in ("config.json", "tokenizer.json", *other_files):
        assert (tmp_path / file).read_bytes() == (source / file).read_bytes()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert weightsync.resume(source, model, weights_only=True) == 0
    assert_same(model, expected)
