"""vLLM on the operators of cpu_vllm/, against transformers. test_in_flight.py checks experts."""

import collections
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from servers import PROMPT, serving


@pytest.fixture(scope="module")
def vllm(versions):
    with serving(versions.start, "--max-num-batched-tokens=100") as server:  # prompts in chunks
        yield server


@torch.no_grad()
def log_probabilities(versions, tokens):
    return versions.base()(torch.tensor([tokens])).logits[0].log_softmax(-1)


def test_a_batch_and_a_cached_prefix_give_the_tokens_of_transformers(vllm, versions):
    model = versions.base()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: versions.assert_computes(vllm, model), range(3)))
    versions.assert_computes(vllm, model)


def test_the_log_probabilities_of_a_prompt_are_those_of_transformers(vllm, versions):
    tokens = versions.tokenizer.encode(PROMPT)
    reply = vllm.complete(prompt=tokens, max_tokens=1, prompt_logprobs=0)["choices"][0]
    found = [
        each[str(token)]["logprob"]
        for token, each in zip(tokens[1:], reply["prompt_logprobs"][1:], strict=True)
    ]
    expected = log_probabilities(versions, tokens)[range(len(found)), tokens[1:]]
    assert found == pytest.approx(expected.tolist(), abs=1e-4)


def sample(vllm, count, **options):
    reply = vllm.complete(
        prompt=[5, 6], max_tokens=1, n=count, seed=0, return_token_ids=True, **options
    )
    return collections.Counter(choice["token_ids"][0] for choice in reply["choices"])


def test_samples_follow_the_distribution_within_top_k_and_top_p(vllm, versions):
    top = (log_probabilities(versions, [5, 6])[-1] / 0.2).topk(3)
    shares, tokens = top.values.softmax(-1).tolist(), top.indices.tolist()
    counts = sample(vllm, 200, temperature=0.2, top_k=3)
    assert counts.keys() <= set(tokens)
    assert [counts[token] / 200 for token in tokens] == pytest.approx(shares, abs=0.12)
    assert sample(vllm, 20, temperature=0.2, top_k=3, top_p=shares[0] * 0.9) == {tokens[0]: 20}


def test_a_bias_and_a_list_of_allowed_tokens_steer_the_choice(vllm, versions):
    assert sample(vllm, 1, logit_bias={"77": 100}) == {77: 1}
    best = 70 + log_probabilities(versions, [5, 6])[-1, 70:80].argmax().item()
    assert sample(vllm, 1, allowed_token_ids=list(range(70, 80))) == {best: 1}
