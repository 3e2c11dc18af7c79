"""Batched sampling from a Transformers model, with each distinct prompt prefilled once."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from lightning_rollout.engines.spec import Result, Watch
from lightning_rollout.engines.transformers.kv_cache import make_room
from lightning_rollout.policy import routing
from lightning_rollout.policy.image_layout import vision_arguments
from lightning_rollout.policy.truncation import truncate_logits
from lightning_rollout.records import Request, Sampling


class Job:
    def __init__(self, request: Request, watch: Watch | None) -> None:
        self.request = request
        self.watch = watch
        self.prompt_ids = tuple(request.prompt_ids)
        self.interrupted = False
        self.finished = False
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.routed: list[np.ndarray] = []
        # Jobs of one kind can share a batch. Images may have positions of their own, which padding would upset.
        images = (request.images.digest, self.prompt_ids) if request.images else None
        self.kind = (replace(request.sampling, max_tokens=1), images)

    def add(self, token: int, logprob: float) -> Result | None:
        """Returns the result, if this token was the last."""
        if self.finished:
            return None
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        reason = self._finish_reason(token)
        if reason:
            self.finished = True
            return Result(self.token_ids, self.logprobs, reason, np.concatenate(self.routed) if self.routed else None)
        if self.watch:
            self.watch([token])
        return None

    def _finish_reason(self, token: int) -> str | None:
        if token in self.request.sampling.stop_ids:
            return "stop"
        if len(self.token_ids) == self.request.sampling.max_tokens:
            return "length"
        return "abort" if self.interrupted else None


Finished = list[tuple[Job, Result]]
_WORTH_KEEPING = 7 / 8  # finished rows run on until they are an eighth, since dropping any copies the whole KV cache
_TOKENS_A_BIN = 256


def decode(model: Any, jobs: list[Job], vision: dict[str, Any], record_routing: bool) -> Iterator[Finished]:
    """Yields the jobs that finished at each step. All must be of one kind."""
    with ExitStack() as hooks:
        choices = hooks.enter_context(routing.recording(model)) if record_routing else {}
        yield from _decode(model, jobs, vision, choices)


@torch.inference_mode()
def _decode(model: Any, jobs: list[Job], vision: dict[str, Any], choices: dict[int, Tensor]) -> Iterator[Finished]:
    sampling = jobs[0].request.sampling
    device = model.device
    prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(job.prompt_ids for job in jobs))}
    unpadded = [torch.tensor(prompt) for prompt in prompts]
    inputs = pad_sequence(unpadded, batch_first=True, padding_value=-1, padding_side="left").to(device)
    mask = (inputs >= 0).long()
    last = max(len(job.prompt_ids) + job.request.sampling.max_tokens for job in jobs) - 1  # for finished rows too

    def forward(input_ids: Tensor, **arguments: Any) -> Any:
        if not vision:
            positions = (mask.cumsum(dim=1) - 1).clamp(0, last)[:, -input_ids.shape[1] :]
            arguments |= {"attention_mask": mask, "position_ids": positions}
        return model(input_ids, use_cache=True, logits_to_keep=1, **arguments)

    output = forward(inputs.clamp(min=0), **vision_arguments(vision, inputs))
    rows = torch.tensor([prompts[job.prompt_ids] for job in jobs], device=device)
    cache = output.past_key_values
    logits = output.logits[rows, -1]
    mask = mask[rows]
    cache.reorder_cache(rows)
    make_room(cache)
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
        kept = [row for row, job in enumerate(jobs) if not job.finished]
        if not kept:
            return
        if len(kept) <= _WORTH_KEEPING * len(jobs):
            rows = torch.tensor(kept, device=device)
            jobs = [jobs[row] for row in kept]
            tokens = tokens[rows]
            mask = mask[rows]
            draws = draws[rows]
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
    logits = logits.float()
    if sampling.temperature:
        logits = truncate_logits(logits if sampling.temperature == 1 else logits / sampling.temperature, sampling)
    logprobs = logits.log_softmax(dim=-1)
    if logprobs[:, 0].isnan().any():
        raise FloatingPointError("The model's logits are not finite.")
    tokens = _invert(logprobs.exp(), draws) if sampling.temperature else logprobs.argmax(dim=-1, keepdim=True)
    return tokens, logprobs.gather(1, tokens)[:, 0]


def _invert(probabilities: Tensor, draws: Tensor) -> Tensor:
    """Where each draw falls in the cumulative distribution: first its bin of tokens, and then its place in that."""
    spare = -probabilities.shape[1] % _TOKENS_A_BIN
    if spare:
        probabilities = pad(probabilities, (0, spare))
    bins = probabilities.view(len(draws), -1, _TOKENS_A_BIN)
    chosen, draws = _locate(bins.sum(dim=-1), draws)
    chosen_bins = bins.take_along_dim(chosen[..., None], dim=1)[:, 0]
    places, _ = _locate(chosen_bins, draws)
    return chosen * _TOKENS_A_BIN + places


def _locate(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that each draw falls in, and how far into it. In fp64, since fp32 would round the tail away."""
    ends = weights.cumsum(dim=-1, dtype=torch.float64)
    points = draws.clamp(0, 1 - 1e-12) * ends[:, -1:]
    places = torch.searchsorted(ends, points, right=True)
    return places, 1 - (ends.gather(1, places) - points) / weights.gather(1, places)
