from pathlib import Path

import torch
import transformers

import outside
import weightsync
from weightsync._commands.demo.tiny import save_tiny_model


def test_serve_answers_from_the_published_weights(tmp_path, monkeypatch):
    command = Path(weightsync.__file__).parents[1] / "bin/weightsync"  # where `./run gpu` puts it
    monkeypatch.setattr(outside, "COMMAND", str(command))
    save_tiny_model(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).cuda()
    torch.nn.init.normal_(model.lm_head.weight)
    prompt = tokenizer("Hello", return_tensors="pt").input_ids.cuda()
    tokens = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]

    with outside.serving(tmp_path, "--device=cuda") as url:
        with weightsync.Publisher(model, engines=url) as publisher:
            assert publisher.publish(1).wait().engines[0].transport == "cuda_ipc"
        body = {"prompt": "Hello", "max_tokens": 8, "temperature": 0}
        _, reply = outside.request(url, "/v1/completions", body)
    assert reply["choices"][0]["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
