"""Long sequences with the settings that a run chooses by itself. For the stub's mode "count".

As a module, it takes any lengths and overrides: `python -m tests.gpu.long_context --help`.
"""

import argparse
import tempfile
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest import mock

import lightning as L
import torch

from lightning_rollout.engines import ColocatedEngine
from lightning_rollout.policy.stash import stashed_bytes
from lightning_rollout.train import assemble
from tests.gpu import GIB, require
from tests.gpu.large_adapters import TEMPLATE_TOKENS, longest, write_inputs
from tests.gpu.real_sizes import SHAPES, without_checks_of_values
from tests.gpu.recipes import by_chance, runs_out_of_memory
from tests.stub_gpu.counts import Counts, take_peak
from tests.stub_gpu.shims.aten import compute_integers_on_cpu
from tests.support.configs import settings_of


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
    return require(watcher.longest >= tokens and trainer.global_step == 2 and watcher.runs_out, finding)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("kind", choices=["lora", "qlora"])
    parser.add_argument("tokens", type=int, help="of a sequence, apart from the chat template's")
    parser.add_argument("completion_tokens", type=int, help="of those")
    parser.add_argument("overrides", nargs="*", help="of the command")
    parser.add_argument("--samples", type=int, default=2)
    print(check_long_run(torch.device("cuda:0"), **vars(parser.parse_args())))
