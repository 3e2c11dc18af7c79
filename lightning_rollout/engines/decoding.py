"""Batched sampling from a Transformers model, with each distinct prompt prefilled once."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_rollout.engines.spec import Result, Watch
from lightning_rollout.policy import routing
from lightning_rollout.policy.logprobs import vision_arguments
from lightning_rollout.policy.truncation import truncate_logits
from lightning_rollout.records import Request, Sampling


class Job:
    def __init__(self, request: Request, watch: Watch | None) -> None:
        self.request, self.watch, self.prompt_ids = request, watch, tuple(request.prompt_ids)
        self.interrupted = False
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.routed: list[np.ndarray] = []
        # Jobs of one kind can share a batch. Images may have positions of their own, which padding would upset.
        images = request.images and (request.images.digest, self.prompt_ids)
        self.kind = (replace(request.sampling, max_tokens=1), images)

    def add(self, token: int, logprob: float) -> Result | None:
        """Returns the result, if this token was the last."""
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        sampling = self.request.sampling
        full = len(self.token_ids) == sampling.max_tokens
        if reason := "stop" if token in sampling.stop_ids else "length" if full else "abort" * self.interrupted:
            return Result(self.token_ids, self.logprobs, reason, np.concatenate(self.routed) if self.routed else None)
        if self.watch:
            self.watch([token])
        return None


Finished = list[tuple[Job, Result]]


def decode(model: Any, jobs: list[Job], vision: dict[str, Any], record_routing: bool) -> Iterator[Finished]:
    """Yields the jobs that finished at each step. All must be of one kind."""
    with ExitStack() as hooks:
        yield from _decode(model, jobs, vision, hooks.enter_context(routing.recording(model)) if record_routing else {})


@torch.inference_mode()
def _decode(model: Any, jobs: list[Job], vision: dict[str, Any], choices: dict[int, Tensor]) -> Iterator[Finished]:
    sampling, device = jobs[0].request.sampling, model.device
    prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(job.prompt_ids for job in jobs))}
    inputs = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1, padding_side="left").to(device)
    mask = (inputs >= 0).long()

    def forward(input_ids: Tensor, **arguments: Any) -> Any:
        if not vision:
            positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
            arguments |= {"attention_mask": mask, "position_ids": positions}
        return model(input_ids, use_cache=True, logits_to_keep=1, **arguments)

    output = forward(inputs.clamp(min=0), **vision_arguments(vision, inputs))
    rows = torch.tensor([prompts[job.prompt_ids] for job in jobs], device=device)
    cache, logits, mask = output.past_key_values, output.logits[rows, -1], mask[rows]
    cache.reorder_cache(rows)
    # Drawn ahead from each request's own seed, so that its luck does not depend on the rest of the batch.
    draws = pad_sequence([_draws(job.request) for job in jobs], batch_first=True).to(device)
    if choices:
        by_prompt = routing.stacked(choices).unflatten(0, inputs.shape).cpu().numpy()
        for job in jobs:
            job.routed.append(by_prompt[prompts[job.prompt_ids], -len(job.prompt_ids) :])
    for step in count():
        tokens, logprobs = _sample(logits, sampling, draws[:, step, None].contiguous())
        results = list(map(Job.add, jobs, tokens[:, 0].tolist(), logprobs.tolist()))
        yield [(job, result) for job, result in zip(jobs, results, strict=True) if result]
        if not (kept := [row for row, result in enumerate(results) if result is None]):
            return
        if len(kept) < len(jobs):
            rows = torch.tensor(kept, device=device)
            jobs, tokens, mask, draws = [jobs[row] for row in kept], tokens[rows], mask[rows], draws[rows]
            cache.reorder_cache(rows)
        mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)
        logits = forward(tokens, past_key_values=cache).logits[:, -1]
        if choices:
            for job, chosen in zip(jobs, routing.stacked(choices).cpu().numpy(), strict=True):
                job.routed.append(chosen[None])


def _draws(request: Request) -> Tensor:
    generator = torch.Generator().manual_seed(request.seed)
    return torch.rand(request.sampling.max_tokens, generator=generator, dtype=torch.float64)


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
