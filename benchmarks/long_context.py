"""Training on a prompt that is longer than the token budget: `python -m benchmarks.long_context`.

Each run is a process of its own, and uses only the public API, so `--against` can name a checkout of another release.
"""

import argparse
import itertools
import json
import os
import random
import resource
import string
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

import lightning as L

from lightning_rollout import PolicyModule, RolloutCallback, RolloutDataModule

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]  # a token each


class Clock(L.Callback):
    def on_train_batch_start(self, trainer: L.Trainer, module: Any, batch: Any, _: int) -> None:
        self.figures = {"tokens": sum(len(microbatch.input_ids) for microbatch in batch)}
        self._began = (time.perf_counter(), time.process_time())

    def on_train_batch_end(self, *_: Any) -> None:
        self.figures["seconds"] = time.perf_counter() - self._began[0]
        self.figures["cpu"] = time.process_time() - self._began[1]
        self.figures["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def train(job: dict[str, Any]) -> dict[str, float]:
    """The figures are those of the last step."""
    generator = random.Random(0)
    rows = [{"prompt": " ".join(generator.choices(WORDS, k=job["prompt_tokens"]))} for _ in range(job["steps"])]
    data = RolloutDataModule(rows, prompts_per_step=1, max_tokens_per_microbatch=job["budget"], chat=False)
    rollout = RolloutCallback(checksum, None, job["answers"], job["answer_tokens"], engine=job["engine"], seed=0)
    clock = Clock()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(devices=1, precision="bf16-mixed", max_steps=job["steps"], callbacks=[rollout, clock], **quiet)
    trainer.fit(PolicyModule(job["model"]), datamodule=data)
    return clock.figures


def train_apart(job: dict[str, Any], checkout: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", __file__, "--job", json.dumps(job)]
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        ended = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr[-8000:])
    figures = json.loads(ended.stdout.splitlines()[-1])
    line = "{tokens} tokens in {seconds:.1f} s, with {cpu:.1f} s of CPU; the trainer's peak is {peak:.2f} GiB"
    print(f"{checkout.name}, {job['answers']} answers: {line.format(**figures)}", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen2-20m", help="a name in benchmarks/random_models.py")
    parser.add_argument("--engine", default="transformers")
    parser.add_argument("--prompt-tokens", type=int, default=8192)
    parser.add_argument("--answer-tokens", type=int, default=256)
    parser.add_argument("--answers", type=int, nargs="+", default=[2, 8, 16])
    parser.add_argument("--budget", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--against", type=Path, help="also runs that checkout, with 8 answers")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(train(options.job)))
        return
    from benchmarks.random_models import save_random
    from benchmarks.workload import MODEL

    with tempfile.TemporaryDirectory() as folder:
        fillers = map("".join, itertools.product(string.ascii_lowercase, repeat=3))
        texts = [" ".join(WORDS * 1000), " ".join(fillers)]  # for a tokenizer of the model's size
        job = vars(options) | {"model": save_random(options.model, MODEL, texts, folder), "against": None}
        ours = {count: train_apart(job | {"answers": count}, Path(__file__).parents[1]) for count in options.answers}
        growth = ours[max(ours)]["peak"] / ours[min(ours)]["peak"] - 1
        print(f"From {min(ours)} to {max(ours)} answers, the peak grows by {growth:.1%}.")
        if options.against:
            theirs = train_apart(job | {"answers": 8}, options.against)
            print(f"Training is {theirs['seconds'] / ours[8]['seconds']:.2f} times as fast.")


if __name__ == "__main__":
    main()
