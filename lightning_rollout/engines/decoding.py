"""Batched sampling from a Transformers model, with each distinct prompt prefilled once."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_rollout.engines.spec import Result
from lightning_rollout.policy import routing
from lightning_rollout.policy.truncation import truncate_logits
from lightning_rollout.records import Sampling


@dataclass(eq=False)
class Request:
    prompt_ids: tuple[int, ...]
    sampling: Sampling
    seed: int


def decode(model: Any, requests: list[Request], record_routing: bool) -> Iterator[list[tuple[Request, Result]]]:
    """Yields the requests that finished at each step. All must have the same `sampling`."""
    with ExitStack() as hooks:
        yield from _decode(model, requests, hooks.enter_context(routing.recording(model)) if record_routing else {})


@torch.inference_mode()
def _decode(model: Any, requests: list[Request], choices: dict[int, Tensor]) -> Iterator[list[tuple[Request, Result]]]:
    sampling, device = requests[0].sampling, model.device
    prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(request.prompt_ids for request in requests))}
    inputs = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1, padding_side="left").to(device)
    mask = (inputs >= 0).long()
    output = _forward(model, inputs.clamp(min=0), mask, None)
    rows = torch.tensor([prompts[request.prompt_ids] for request in requests], device=device)
    cache, logits, mask = output.past_key_values, output.logits[rows, -1], mask[rows]
    cache.reorder_cache(rows)
    # Drawn ahead from each request's own seed, so that its luck does not depend on the rest of the batch.
    generators = [torch.Generator().manual_seed(request.seed) for request in requests]
    draws = torch.stack([torch.rand(sampling.max_tokens, generator=own, dtype=torch.float64) for own in generators])
    draws = draws.to(device)
    running: list[tuple[Request, list[int], list[float]]] = [(request, [], []) for request in requests]
    routed: dict[Request, list[np.ndarray]] = {request: [] for request in requests}
    if choices:
        by_prompt = routing.stacked(choices).unflatten(0, inputs.shape).cpu().numpy()
        routed = {one: [by_prompt[prompts[one.prompt_ids], -len(one.prompt_ids) :]] for one in requests}
    for step in range(sampling.max_tokens):
        tokens, logprobs = _sample(logits, sampling, draws[:, step, None].contiguous())
        finished, kept = [], []
        for row, (token, logprob) in enumerate(zip(tokens[:, 0].tolist(), logprobs.tolist(), strict=True)):
            request, token_ids, token_logprobs = running[row]
            token_ids.append(token)
            token_logprobs.append(logprob)
            if token in sampling.stop_ids or len(token_ids) == sampling.max_tokens:
                reason = "stop" if token in sampling.stop_ids else "length"
                experts = np.concatenate(routed[request]) if choices else None
                finished.append((request, (token_ids, token_logprobs, reason, experts)))
            else:
                kept.append(row)
        yield finished
        if not kept:
            return
        if finished:
            rows = torch.tensor(kept, device=device)
            running, tokens, mask, draws = [running[row] for row in kept], tokens[rows], mask[rows], draws[rows]
            cache.reorder_cache(rows)
        mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)
        logits = _forward(model, tokens, mask, cache).logits[:, -1]
        if choices:
            for (request, *_), chosen in zip(running, routing.stacked(choices).cpu().numpy(), strict=True):
                routed[request].append(chosen[None])


def _forward(model: Any, input_ids: Tensor, mask: Tensor, cache: Any) -> Any:
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
    return model(
        input_ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True, logits_to_keep=1
    )


def _sample(logits: Tensor, sampling: Sampling, draws: Tensor) -> tuple[Tensor, Tensor]:
    if sampling.temperature == 0:
        logprobs = logits.float().log_softmax(dim=-1)
        tokens = logprobs.argmax(dim=-1, keepdim=True)
    else:
        logprobs = truncate_logits(logits.float() / sampling.temperature, sampling).log_softmax(dim=-1)
        cumulative = logprobs.exp().cumsum(dim=-1, dtype=torch.float64)  # fp32 would round the tail away
        tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
    if logprobs[:, 0].isnan().any():
        raise FloatingPointError("The model's logits are not finite.")
    return tokens, logprobs.gather(1, tokens)[:, 0]
