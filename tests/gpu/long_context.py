"""Long sequences with the settings that a run chooses by itself. For the stub's mode "count".

As a module, it takes any lengths and overrides: `python -m tests.gpu.long_context --help`.
"""

import argparse
import tempfile
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import lightning as L
import torch
from peft import LoraConfig

from benchmarks import made_up
from benchmarks.made_up import MadeUpEngine, Shape
from benchmarks.random_models import make_random
from lightning_rollout import PolicyModule
from lightning_rollout.engines import ColocatedEngine
from lightning_rollout.errors import InputError
from lightning_rollout.policy.stash import stashed_bytes
from lightning_rollout.train import assemble
from lightning_rollout.training.budget import Budget
from tests import tiny
from tests.gpu import GIB, require
from tests.gpu.large_adapters import TEMPLATE_TOKENS, longest, write_inputs
from tests.gpu.real_sizes import SHAPES, without_checks_of_values
from tests.gpu.recipes import by_chance, runs_out_of_memory
from tests.stub_gpu.counts import Counts, take_peak
from tests.stub_gpu.shims.aten import compute_integers_on_cpu
from tests.support.configs import settings_of

RUNS = {
    "32k": {"name": "Qwen/Qwen3-8B", "kind": "qlora", "tokens": 32_768, "completion_tokens": 16_384},
    "128k": {"name": "Qwen/Qwen3-8B", "kind": "lora", "tokens": 131_072, "completion_tokens": 32_768},
    "longest": {"name": "Qwen/Qwen3-8B", "kind": "lora", "tokens": 360_000, "completion_tokens": 32_768},
}


def with_host_memory(gib):
    """The stub never touches the pages that it pins."""
    return mock.patch("lightning_rollout.training.fitting.available_host_bytes", lambda: gib * GIB)


class Watcher(L.Callback):
    def __init__(self):
        self.longest = 0
        self.largest_tree = 0
        self.training_peak = 0

    def on_train_batch_start(self, trainer, module, batch, _):
        turns = [episode.turns[0] for group in batch.groups for episode in group.episodes]
        self.longest = max(self.longest, *(len(turn.prompt_ids) + len(turn.token_ids) for turn in turns))
        self.largest_tree = max(self.largest_tree, *(len(microbatch.input_ids) for microbatch in batch))
        torch.cuda.reset_peak_memory_stats()

    def on_train_batch_end(self, *_):
        self.training_peak = max(self.training_peak, torch.cuda.max_memory_allocated())

    def on_train_end(self, *_):
        self.pinned = Counts.now(all_processes=True).bytes_pinned
        self.peak = take_peak()
        self.runs_out = runs_out_of_memory()


def check_long_run(device, name, kind, tokens, completion_tokens, samples=2, overrides=()):
    """Two steps of one prompt on vLLM, and a validation. The control is that the card does run out."""
    compute_integers_on_cpu()
    settings = settings_of(
        f"model={kind}",
        f"model.name={name}",
        "data.train=rows.jsonl",
        "data.val=1",
        "data.prompts_per_step=1",
        f"rollout.num_generations={samples}",
        f"rollout.max_completion_length={completion_tokens}",
        "trainer.max_steps=2",
        "trainer.val_check_interval=2",
        "trainer.num_sanity_val_steps=0",
        "trainer.enable_progress_bar=false",
        *overrides,
    )
    settings["rollout"]["reward_funcs"] = [f"{by_chance.__module__}:by_chance"]
    watcher = Watcher()
    with tempfile.TemporaryDirectory() as folder, chdir(folder), ExitStack() as stand_ins:
        stand_ins.enter_context(without_checks_of_values())
        stand_ins.enter_context(with_host_memory(512))
        stand_ins.enter_context(mock.patch.object(ColocatedEngine, "generate", longest(ColocatedEngine.generate)))
        write_inputs(name, tokens - completion_tokens, tokens + TEMPLATE_TOKENS)
        trainer, model, data, rollout = assemble(settings, Path())
        trainer.callbacks.append(watcher)
        trainer.fit(model, datamodule=data)
    finding = (
        f"{watcher.peak / GIB:.1f} of {torch.cuda.mem_get_info(device)[1] / GIB:.1f} GiB at the peak, and "
        f"{watcher.training_peak / GIB:.1f} allocated in training, with sequences of {watcher.longest} tokens in "
        f"trees of {watcher.largest_tree}; {watcher.pinned / GIB:.1f} pinned on the host, "
        f"{stashed_bytes(device) / GIB:.1f} of them for activations. "
        f"{rollout.run.fitting.budget.describe()} {rollout.engine.sizes}"
    )
    require(rollout.run.policy.runs_in_chunks, "it does not run in chunks")
    return require(watcher.longest >= tokens and trainer.global_step == 2 and watcher.runs_out, finding)


def fit_alone(name, layers, shape, has_adapter=True, room_gib=None, checkpointing=None, **settings):
    """Without an engine. With `room_gib`, the card has only so much beside the model."""
    compute_integers_on_cpu()
    made_up.clear_the_gpu()
    dtype = torch.bfloat16 if has_adapter else torch.float32
    model = make_random(name, dtype, num_hidden_layers=layers, max_position_embeddings=1 << 20)
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]) if has_adapter else None
    tokenizer = tiny.make_tokenizer()
    module = PolicyModule(model, peft_config=adapter, tokenizer=tokenizer, gradient_checkpointing=checkpointing)
    taken = torch.cuda.mem_get_info()[0] - int(room_gib * GIB) if room_gib else 0
    ballast = torch.empty(taken, dtype=torch.uint8, device="cuda")
    with without_checks_of_values(), with_host_memory(512):
        run = made_up.fit(module, shape, **settings)
    require(run.rollout.run.policy.runs_in_chunks, "it does not run in chunks")
    fitting = run.rollout.run.fitting
    planned = fitting._planner._bytes(run.largest_tree, True, fitting.budget.chunking, passes=1)
    return Fit(fitting.budget, run.memory.peak - ballast.nbytes, run.memory.state, planned)


class Fit(NamedTuple):
    budget: Budget
    peak: int
    state: int
    planned: float  # for its largest tree in chunks, beside the state


class Colocated(MadeUpEngine):
    """Asks for room, as an engine on the trainer's GPU does."""

    def start(self, *_, **__):
        super().start()
        before = torch.cuda.memory_allocated()
        self.host.make_room_to_start()
        self.was_given = before - torch.cuda.memory_allocated()
        self.host.move_back()


def check_choices(device):
    """Eight of an 8B model's layers, on a card with less and less room. The control is a card with plenty."""

    def choices(prompt_tokens, room_gib, **settings):
        engine = Colocated()
        budget = fit_alone(
            "qwen3-8b", 8, Shape(prompt_tokens, 64, 2), room_gib=room_gib, engine=engine, **settings
        ).budget
        return budget.checkpointing, budget.chunking.offload, engine.was_given > GIB

    chosen = [choices(1000, None), choices(12_000, 3.5)]
    chosen.append(choices(1000, 3.5, checkpointing=False, offload_activations=False, offload=None))
    engine = Colocated()
    refusal = ""
    try:
        fit_alone("qwen3-8b", 8, Shape(100_000, 64, 2), room_gib=3.5, engine=engine)
    except InputError as error:
        refusal = str(error)
    finding = (
        f"checkpointing, offloaded activations and a base that leaves: {chosen[0]} with room, {chosen[1]} without, "
        f"and {chosen[2]} if all are turned off. {refusal}"
    )
    require(chosen == [(False,) * 3, (True,) * 3, (False,) * 3], finding)
    return require("100064 tokens needs" in refusal and not engine.started, finding)


def check_plan(device):
    """The plan is a little above the peak, and both are far below a byte for each pair of tokens."""
    long_prompt = Shape(122_880, 8192, 2)
    long_answers = Shape(4096, 64_000, 2)
    fits = [
        fit_alone("qwen3-8b", 4, long_prompt, offload_activations=True),
        fit_alone("qwen3-8b", 4, long_answers, offload_activations=False),
        fit_alone("qwen3-0.6b", 4, long_prompt, offload_activations=True),  # whose keys outweigh its states
        fit_alone("qwen2-1.5b", 4, long_answers, has_adapter=False, offload_activations=False),
    ]
    pairs = [(fit.planned, fit.peak - fit.state) for fit in fits]
    finding = ", ".join(f"{planned / GIB:.1f} GiB planned for {used / GIB:.1f}" for planned, used in pairs)
    return require(all(used <= planned < min(1.6 * used, 131_072**2) for planned, used in pairs), finding)


def check_answers(device):
    """From 2 to 16 answers after an 8K prompt, at 0.5B with a budget of 2,048. The control takes one pass."""

    def growth(**settings):
        shapes = [Shape(8192, 256, samples) for samples in (2, 16)]
        return [fit_alone("qwen2-0.5b", 24, shape, has_adapter=False, **settings).peak / GIB for shape in shapes]

    few, many = growth(max_tokens=2048)
    few_at_once, many_at_once = growth(max_tokens=16_384, checkpointing=False)
    finding = f"from {few:.2f} to {many:.2f} GiB (in one pass: from {few_at_once:.2f} to {many_at_once:.2f})"
    return require(many < 1.1 * few and many_at_once > 1.1 * few_at_once, finding)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("kind", choices=["lora", "qlora"])
    parser.add_argument("tokens", type=int, help="of a sequence, apart from the chat template's")
    parser.add_argument("completion_tokens", type=int, help="of those")
    parser.add_argument("overrides", nargs="*", help="of the command")
    parser.add_argument("--samples", type=int, default=2)
    print(check_long_run(torch.device("cuda:0"), **vars(parser.parse_args())))
