"""Layers that run in chunks, with their activations on the GPU or in host memory."""

from dataclasses import replace

import torch

from lightning_rollout import PolicyGradient, token_logprobs
from lightning_rollout.data.packing import pack
from lightning_rollout.policy import stash
from lightning_rollout.records import Chunking, Sampling
from tests import tiny
from tests.gpu import ON_THE_STUB, require
from tests.gpu.gradients import on_trees


def gradient_and_kept_bytes(model, microbatch):
    model.zero_grad()
    microbatch = microbatch.to(model.device)
    loss = PolicyGradient().loss(token_logprobs(model, microbatch), microbatch)
    kept = torch.cuda.memory_allocated()
    loss.backward()
    return tiny.flat_gradient(model).cpu(), kept


def check_chunks(device):
    """Against the whole micro-batch at once, for sinks, windows and a hybrid. In the control, nothing is fetched."""
    (whole,) = pack(tiny.make_samples(prompts=1, longest=90 if ON_THE_STUB else 200), Sampling(1), 1.0, 1 << 20)
    on_gpu, on_host = (replace(whole, chunking=Chunking(70, offload)) for offload in (False, True))
    errors = []
    for kind in ("gpt_oss", "qwen3_5_text"):
        model = on_trees(tiny.make_model(kind), device)
        expected, _ = gradient_and_kept_bytes(model, whole)
        chunked, kept = gradient_and_kept_bytes(model, on_gpu)
        offloaded, kept_with_offload = gradient_and_kept_bytes(model, on_host)
        errors += [tiny.relative_error(gradient, expected) for gradient in (chunked, offloaded)]
    pinned = stash.stashed_bytes(device)
    fetch = stash._Saved.fetch
    stash._Saved.fetch = lambda saved: saved.returned.zero_()
    try:
        wrong = tiny.relative_error(gradient_and_kept_bytes(model, on_host)[0], expected)
    finally:
        stash._Saved.fetch = fetch
    inputs = len(whole.input_ids) * model.config.hidden_size * 4 * model.config.num_hidden_layers
    finding = (
        f"relative error {max(errors):.1e} (with nothing fetched: {wrong:.2f}); offload frees "
        f"{kept - kept_with_offload} bytes (the layers' inputs: {inputs})"
    )
    require(stash.stashed_bytes(device) == pinned, "a later pass pinned more host memory")
    return require(max(errors) < 1e-3 and not wrong < 0.1 and kept - kept_with_offload >= inputs, finding)
