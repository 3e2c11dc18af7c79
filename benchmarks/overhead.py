"""What a step costs beside the model: scheduling, the engine's socket, scoring, packing and logging.

The engine's process answers at once with random tokens, and the loss runs no model. `python -m benchmarks.overhead`
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise
from typing import Any

import lightning as L
import numpy as np

from lightning_rollout import PolicyModule, RolloutCallback, RolloutDataModule
from lightning_rollout.engines import Result, make_engine
from lightning_rollout.engines.transformers.backend import TransformersBackend
from tests import tiny

GENERATIONS, PROMPT_TOKENS, COMPLETION_TOKENS = 8, 100, 256


class InstantBackend(TransformersBackend):
    async def generate(self, key: int, request: Any, watch: Any) -> Result:
        ids = np.random.default_rng(request.seed).integers(tiny.VOCABULARY, size=COMPLETION_TOKENS)
        return Result(ids.tolist(), (-ids / 9).tolist(), "length")


class NoModel(PolicyModule):
    def training_step(self, batch: Any, batch_idx: int) -> Any:
        for microbatch in batch:  # as a pass would leave it, for the logprob check
            microbatch.logprobs = microbatch.entropy = microbatch.sampling_logprobs
        return self.model.model.norm.weight.sum()


class Clock(L.Callback):
    def __init__(self) -> None:
        self.steps: list[tuple[float, dict[str, float]]] = []

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self.steps.append((time.perf_counter(), {name: float(one) for name, one in trainer.callback_metrics.items()}))


def measure(samples: int, steps: int) -> None:
    prompts, clock, generator = samples // GENERATIONS, Clock(), np.random.default_rng(0)
    rows = [{"prompt": " ".join(generator.choice(tiny.WORDS, PROMPT_TOKENS))} for _ in range(prompts)]
    engine = make_engine(partial(InstantBackend, max_batch_tokens=1, gives_back=False))
    rollout = RolloutCallback(
        lambda completions: list(map(len, completions)), None, GENERATIONS, COMPLETION_TOKENS, engine=engine
    )
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            callbacks=[rollout, clock],
            devices=1,
            max_steps=steps + 1,
            log_every_n_steps=1,
            default_root_dir=folder,
            **quiet,
        ).fit(
            NoModel(tiny.make_model(), tokenizer=tiny.make_tokenizer()),
            datamodule=RolloutDataModule(rows, prompts_per_step=prompts, max_tokens_per_microbatch=16384, chat=False),
        )
    seconds = statistics.median(after[0] - before[0] for before, after in pairwise(clock.steps))
    phases = ", ".join(
        f"{phase} {statistics.median(step[f'time/{phase}'] for _, step in clock.steps[1:]):.2f}"
        for phase in ("generate", "reward", "experience", "train")
    )
    print(
        f"{samples} samples: {seconds:.2f} s a step, {1e6 * seconds / samples:.0f} us a sample ({phases})", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[8192, 81920])
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    for count in options.samples:
        measure(count, options.steps)
