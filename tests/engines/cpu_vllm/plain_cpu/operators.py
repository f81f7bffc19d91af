"""The operators that vllm/_cpu_ops.py calls, in plain PyTorch.

A `row` is a request's place in the batch, and a `request` its place in the runner's state.
"""

import itertools

import torch
from torch.nn import functional

ALL = []


def operator(function):
    ALL.append(function)
    return function


def _spans(requests, starts):
    """Each request of the batch, with its range among the batch's tokens."""
    return zip(requests.tolist(), itertools.pairwise(starts.tolist()), strict=False)


@operator
def init_cpu_memory_env(nodes):
    """Memory is not bound to a NUMA node."""


@operator
def get_scheduler_metadata(*_):
    """The attention below does not divide its work among threads."""


@operator
def gather_block_table_cpu(tables, out, requests, block_counts, padded_rows):
    for row, request in enumerate(requests.tolist()):
        count = int(block_counts[request])
        out[row, :count] = tables[request, :count]


@operator
def compute_slot_mapping_cpu(tables, slots, requests, starts, positions, size, is_enabled, padding):
    slots.fill_(padding)
    for request, (start, end) in _spans(requests, starts) if is_enabled else ():
        own = positions[start:end]
        slots[start:end] = tables[request, own // size].long() * size + own % size


@operator
def prepare_prefill_inputs_cpu(
    inputs, upcoming, requests, starts, tokens, prompt_lengths, computed
):
    for request, (start, end) in _spans(requests, starts):
        done, length = int(computed[request]), int(prompt_lengths[request])
        if done < length:
            after = done + end - start
            inputs[start:end] = tokens[request, done:after]
            upcoming[..., request] = tokens[request, after] if after < length else 0


@operator
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (request, (start, end)) in enumerate(_spans(requests, starts)):
        done = int(computed[request])
        lengths[row] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


@operator
def combine_sampled_and_draft_tokens_cpu(
    inputs, requests, last_sampled, starts, lengths, prompt_lengths, drafts, _, logits, new_tokens
):
    assert logits == len(requests) and new_tokens == 1, "this runner has no speculative decoding"
    last = starts[1 : logits + 1].long() - 1
    decodes = lengths[:logits] > prompt_lengths[requests]
    inputs[last[decodes]] = last_sampled.view(-1)[requests[decodes]].to(inputs.dtype)
    return last


@operator
def post_update_cpu(
    requests, computed, last_sampled, counts, sampled, accepted, rejected, starts, tokens, lengths
):
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        for token in sampled[row, : accepted[row]].tolist():
            last_sampled[request] = tokens[request, lengths[request]] = token
            lengths[request] += 1
            if counts is not None:
                counts[request, token] += 1
        scheduled = 0 if starts is None else starts[row + 1] - starts[row]
        computed[request] += scheduled - rejected[row]


@operator
def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, tokens):
    following = torch.zeros(count, dtype=torch.int64)
    for request, (start, end) in _spans(requests, starts):
        known = tokens[request, computed[request] + 1 :][: end - start]
        following[start : start + len(known)] = known
    return following


@operator
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, divides, *_):
    chosen = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if temperature := float(temperatures[request]):
            seed = hash((int(seeds[request]), int(positions[row]))) % 2**63
            weights = (logits[row].double() / (temperature if divides else 1)).softmax(-1)
            chosen[row] = weights.multinomial(1, generator=torch.Generator().manual_seed(seed))
    return chosen


@operator
def apply_logit_bias_cpu(
    logits, requests, positions, allowed_counts, allowed, bias_counts, biased, biases, *stopping
):
    least_lengths, stop_counts, _, stops, _ = stopping
    for own, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=True):
        if count := int(allowed_counts[request]):
            forbidden = torch.ones_like(own, dtype=torch.bool)
            forbidden[allowed[request, :count]] = False
            own[forbidden] = -torch.inf
        count = int(bias_counts[request])
        own[biased[request, :count]] += biases[request, :count]
        if position + 1 < least_lengths[request]:
            own[stops[request, : stop_counts[request]]] = -torch.inf


@operator
def cpu_topk_topp_exact(logits, top_k, top_p):
    ranked, order = logits.sort(-1, descending=True)
    if top_k is not None:
        ranked[torch.arange(ranked.shape[1]) >= top_k[:, None]] = -torch.inf
    if top_p is not None:
        shares = ranked.softmax(-1)
        ranked[(shares.cumsum(-1) - shares >= top_p[:, None]) & (top_p[:, None] < 1)] = -torch.inf
    logits.scatter_(-1, order, ranked)


@operator
def gelu_quick(out, values):
    out.copy_(values * torch.sigmoid(1.702 * values))


@operator
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_):
    """A cache is [blocks, heads, tokens of a block, head size]."""
    (used,) = torch.where(slots[: len(keys)] >= 0)
    size = key_cache.shape[2]
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[slots[used] // size, :, slots[used] % size] = new[used]


@operator
def cpu_attention_with_kv_cache(queries, key_cache, value_cache, out, starts, lengths, *settings):
    scale, is_causal, alibi, window, tables, soft_cap, _, sinks, *_ = settings
    assert is_causal and alibi is None and not soft_cap and sinks is None
    for row, (length, (start, end)) in enumerate(_spans(lengths, starts)):
        blocks = tables[row, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length].float()
            for cache in (key_cache, value_cache)
        )
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = (distance >= 0) & (distance < (window if window > 0 else length))
        own = queries[None, start:end].transpose(1, 2).float()
        out[start:end] = functional.scaled_dot_product_attention(
            own, keys, values, visible, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


@operator
def prepack_moe_weight(weight, out, isa):
    out.copy_(weight)


@operator
def cpu_fused_moe(out, states, gate_up, down, gate_up_bias, down_bias, shares, chosen, *settings):
    is_weighted_already, activation, _ = settings
    assert activation == "silu" and gate_up_bias is down_bias is None and not is_weighted_already
    total = torch.zeros(out.shape)
    for expert in range(len(down)):
        tokens, places = torch.where(chosen == expert)
        gate, up = functional.linear(states[tokens], gate_up[expert]).chunk(2, -1)
        result = functional.linear(functional.silu(gate) * up, down[expert])
        total.index_add_(0, tokens, result.float() * shares[tokens, places, None])
    out.copy_(total)
