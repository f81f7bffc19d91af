"""`weightsync serve`, through the openai client, against transformers' own generation."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers

import models
import outside
import weightsync
from weightsync._commands.demo.tiny import save_tiny_model
from weightsync._commands.serve.request import parse

MESSAGES = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 24}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder)
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<bot>"
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with outside.serving(folder) as url:
        yield url


@pytest.fixture
def client(url):
    return client_of(url)


@pytest.fixture
def model(folder, url):
    """What the engine serves, as step 0."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with weightsync.Publisher(model, engines=[url]) as publisher:
        publisher.publish(0)
    return model


@pytest.fixture(scope="module")
def generate(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def generate(model, prompt):
        tokens = tokenizer(prompt, return_tensors="pt").input_ids
        made = model.generate(tokens, do_sample=False, max_new_tokens=24, pad_token_id=0)
        return tokenizer.decode(made[0, tokens.shape[1] :], skip_special_tokens=True)

    return generate


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


def test_it_lists_its_model(client, folder):
    assert [model.id for model in client.models.list()] == [str(folder)]


def test_a_completion_is_what_transformers_generates(client, model, generate):
    reply = client.completions.create(prompt="Once é", **GREEDY)
    assert reply.choices[0].text == generate(model, "Once é")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 24)
    assert reply.choices[0].finish_reason == "length"
    assert reply.weight_version == {"first": 0, "last": 0}


def test_log_probabilities_are_the_models_own_at_any_temperature(client, model):
    asked = {"prompt": [5, 6, 7], "max_tokens": 6, "temperature": 1.7, "seed": 3, "logprobs": 2}
    (choice,) = client.completions.create(
        model="any", extra_body={"return_token_ids": True}, **asked
    ).choices
    made = choice.token_ids
    expected = model(torch.tensor([[5, 6, 7, *made]])).logits[0, 2:-1].log_softmax(-1).detach()
    assert choice.logprobs.token_logprobs == pytest.approx(
        expected[range(len(made)), made], abs=1e-5
    )
    likeliest = [max(each.values()) for each in choice.logprobs.top_logprobs]
    assert likeliest == pytest.approx(expected.max(-1).values, abs=1e-5)
    for refused in ({"stream": True}, {"logprobs": 21}):
        with pytest.raises(openai.BadRequestError, match="logprobs"):
            client.completions.create(model="any", **asked | refused)
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        client.chat.completions.create(messages=MESSAGES, logprobs=True, **GREEDY)


def test_a_chat_goes_through_the_template_and_streams_the_same(client, model, generate):
    expected = generate(model, "<user>Hello<bot>")
    reply = client.chat.completions.create(messages=MESSAGES, **GREEDY)
    assert reply.choices[0].message.content == expected
    chunks = list(client.chat.completions.create(messages=MESSAGES, stream=True, **GREEDY))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert len(chunks) > 2 and chunks[-1].choices[0].finish_reason == "length"


def test_a_stop_string_is_never_sent(client, model, generate):
    whole = generate(model, "Once")
    stop = re.search("[^\ufffd]{2}", whole[3:]).group()
    chunks = list(client.completions.create(prompt="Once", stop=[stop], stream=True, **GREEDY))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole[: whole.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_sampling_follows_the_seed_and_top_p(client, model, generate):
    def sample(**options):
        reply = client.completions.create(model="any", prompt="Once", max_tokens=24, **options)
        return reply.choices[0].text

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample(top_p=0) == generate(model, "Once")


def test_every_reply_is_from_the_one_version_that_it_names(client, url, model, generate):
    expected = {0: generate(model, "Once")}

    def ask():
        replies = []
        while not replies or replies[-1].weight_version["last"] < 6:
            replies.append(client.completions.create(prompt="Once", **GREEDY))
        return replies

    with ThreadPoolExecutor(2) as pool, weightsync.Publisher(model, engines=[url]) as publisher:
        askers = [pool.submit(ask) for _ in range(2)]
        for step in range(1, 7):
            models.perturb(model)
            expected[step] = generate(model, "Once")
            report = publisher.publish(step).wait()
    replies = [reply for asker in askers for reply in asker.result()]
    assert len({reply.choices[0].text for reply in replies}) > 2
    assert replies[-1].system_fingerprint == report.version_id
    for reply in replies:
        assert reply.weight_version["first"] == reply.weight_version["last"]
        assert reply.choices[0].text == expected[reply.weight_version["last"]]


def test_a_client_that_leaves_mid_stream_lets_go_of_its_pin(client, url, model):
    with client.completions.create(prompt="Once", stream=True, **GREEDY | {"max_tokens": 500}) as s:
        next(s)
    with weightsync.Publisher(model, engines=[url], timeout=10) as publisher:
        assert publisher.publish(1).wait().step == 1


def test_with_token_pins_a_reply_spans_versions(folder, model):
    with (
        outside.serving(folder, "--pin=token") as url,
        weightsync.Publisher(model, engines=[url]) as publisher,
    ):
        long = GREEDY | {"max_tokens": 500}
        stream = client_of(url).completions.create(prompt="Once", stream=True, **long)
        assert next(stream).weight_version == {"first": None, "last": None}
        publisher.publish(1).wait()
        assert list(stream)[-1].weight_version == {"first": None, "last": 1}


@pytest.mark.parametrize(
    "route,body,cause",
    [
        ("completions", b"\xff", "not JSON"),
        ("completions", b'{"prompt": "\\ud800"}', "not JSON text"),
        ("completions", b" " * 5_000_000, "over 4 MiB"),
        ("completions", [], "JSON object"),
        ("completions", {}, "prompt must be"),
        ("completions", {"prompt": ""}, "empty"),
        ("completions", {"prompt": ["a", "b"]}, "one string"),
        ("completions", {"prompt": [257]}, "outside the model's 257"),
        ("completions", {"prompt": "a" * 512}, "512 tokens"),
        ("completions", {"prompt": "a" * 4_000_000}, "has over 32752 tokens"),
        ("chat/completions", {"messages": [{"role": "u", "content": "a" * 99_999}]}, "has over"),
        ("completions", b"[" + b"{}," * 1_000_000, "2000002 JSON values"),
        ("completions", "[]".encode("utf-16"), "not JSON text"),
        ("completions", {"prompt": "a", "max_tokens": 512}, "max_tokens must be.* to 511"),
        ("completions", {"prompt": "a", "temperature": "hot"}, "temperature must be"),
        ("completions", {"prompt": "a", "n": 2}, "n is not supported"),
        ("completions", {"prompt": "a", "stop": [""]}, "stop must be"),
        ("chat/completions", {"messages": "Hello"}, "messages must be"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "messages must be"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_its_cause(url, route, body, cause):
    status, reply = outside.request(url, f"/v1/{route}", body)
    assert status == 400
    assert re.search(cause, reply["error"]["message"])


def test_a_long_prompt_that_just_fits_is_tokenized_whole(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["a long word"])  # which a cut between two pieces makes several tokens
    text = "a long word" * 9000
    body = json.dumps({"prompt": text}).encode()
    assert list(parse(body, False, tokenizer, 300, 9001).prompt) == tokenizer.encode(text)


def test_a_completion_has_the_limits_of_any_request(url):
    head = b"POST /v1/completions HTTP/1.1\r\n%s\r\n\r\n"
    for header in (b"Transfer-Encoding: chunked", b"Content-Length: 8388609"):
        with socket.create_connection(("127.0.0.1", int(url.rsplit(":")[-1])), 30) as caller:
            caller.sendall(head % header + b"0" * 100_000)
            assert caller.recv(12) == b"HTTP/1.1 413"


def test_a_checkpoint_with_no_tokenizer_still_takes_versions_from_its_trainer(tmp_path):
    models.gpt2().save_pretrained(tmp_path)
    with outside.serving(tmp_path, "--token=secret") as url:
        assert outside.run("push", tmp_path, url).returncode == 1
        assert outside.run("push", tmp_path, url, "--token=secret").returncode == 0
        status, reply = outside.request(url, "/v1/completions", {"prompt": "a"})
    assert status == 400 and "--tokenizer" in reply["error"]["message"]


def test_a_bad_start_is_one_line(url, folder, tmp_path):
    for arguments, cause in (
        ([tmp_path / "nothing", "--port=0"], "not a folder"),
        ([folder, f"--port={url.split(':')[-1]}"], "already in use"),
        ([folder, "--port=0", "--device=cuda:99"], "cannot use the device 'cuda:99'.*"),
    ):
        done = outside.run("serve", *arguments)
        assert done.returncode == 1
        assert re.fullmatch(f"weightsync: .*{cause}\n", done.stderr)
