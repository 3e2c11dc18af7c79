import statistics
import tempfile
from contextlib import closing
from unittest import mock

import torch

from lightning_rollout import TransformersEngine
from lightning_rollout.utils.memory import release_cached_memory
from tests import tiny
from tests.gpu import MIB, ON_THE_STUB, require
from tests.runs import fit, make_module
from tests.stub_gpu.counts import Counts


def check_learning(device, make_engine):
    """The control is a class of tokens as large as the rewarded one, which must not rise with it."""
    steps, length = (12, 3) if ON_THE_STUB else (20, 8)
    module = make_module(learning_rate=6e-3 if ON_THE_STUB else 3e-3)
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": device.type, "precision": "bf16-mixed", "default_root_dir": folder}
        rollout = {"max_completion_length": length}
        run = fit(make_engine(), module, rollout=rollout, max_steps=steps, gradient_clip_val=1.0, **options)
    before, after = (statistics.mean(step["reward"] for step in part) for part in (run.metrics[:2], run.metrics[-2:]))
    last_tokens = [token for episode in run.episodes[-32:] for token in episode.token_ids]
    unrewarded = statistics.mean(token >= tiny.VOCABULARY - 15 for token in last_tokens)
    finding = f"reward {before:.2f} to {after:.2f} (as many other tokens: {unrewarded:.2f})"
    return require(after > before + 0.4 and unrewarded < 0.2, finding)


def check_accumulation(device):
    """On a full card, gradients wait on the host through a validation between accumulated batches, and come back.

    In the control there is room, and they stay.
    """

    def run():
        def note_gradients(completion_ids):
            gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
            on_card.append(sum(gradient.untyped_storage().nbytes() for gradient in gradients))
            return tiny.low_tokens(completion_ids)

        module, on_card = make_module(), []
        data = {"val": tiny.make_rows(1), "prompts_per_step": 2}
        rollout = {"reward_funcs": note_gradients, "max_completion_length": 3}
        options = {"max_steps": 1, "accumulate_grad_batches": 2, "val_check_interval": 1, "num_sanity_val_steps": 0}
        trained = fit(engine, module, data, rollout, accelerator="cuda", default_root_dir=folder, **options)
        return trained.gradients[0], max(on_card)

    with tempfile.TemporaryDirectory() as folder, closing(TransformersEngine()) as engine:
        engine.start(tiny.make_model().to(device), 64)
        expected, staying = run()
        with mock.patch("lightning_rollout.strategies.host.free_bytes", lambda _: 0):
            gradient, left = run()
    error = tiny.relative_error(gradient, expected)
    finding = f"{left} bytes of gradients stay, and their relative error is {error:.0e} (with room: {staying} stay)"
    return require(left == 0 < staying and error < 1e-5, finding)


def check_offload(device):
    """While the engine is awake, the trainer holds neither Adam's state nor its weights."""

    def run(offload):
        def note_memory(completion_ids):
            held.append(torch.cuda.memory_allocated(device))
            pinned.append(Counts.now().bytes_pinned if ON_THE_STUB else 0)
            return tiny.low_tokens(completion_ids)

        held, pinned = [], [Counts.now().bytes_pinned if ON_THE_STUB else 0]
        module = make_module(tiny.make_model(hidden_size=1024, intermediate_size=2100, initializer_range=0.02))
        rollout = {"reward_funcs": note_memory, "offload": offload, "max_completion_length": 2}
        with tempfile.TemporaryDirectory() as folder:
            trained = fit("transformers", module, rollout=rollout, accelerator="cuda", default_root_dir=folder)
        state = 3 * 4 * module.model.num_parameters()
        del module, trained
        release_cached_memory(device)
        # What is left now is the libraries' workspaces.
        return held[-1] - torch.cuda.memory_allocated(device), pinned[-1] - pinned[0], state

    (held, pinned, state), (unmoved, *_) = run("all"), run(None)
    finding = f"{held / MIB:.0f} MiB stay, of {state / MIB:.0f} (without offload: {unmoved / MIB:.0f})"
    if ON_THE_STUB:  # the matrices are just over a power of two
        finding += f"; {pinned / MIB:.0f} MiB are pinned"
        require(0.99 * state < pinned < 1.01 * state, finding)
    return require(held < state / 10 and unmoved > 0.9 * state, finding)
