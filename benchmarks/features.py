"""Times the parts that the step benchmark leaves out, small and large: `python -m benchmarks.features`."""

import argparse
import asyncio
import json
import logging
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import lightning as L
from transformers import AutoTokenizer

from benchmarks.random_models import make_random
from benchmarks.workload import MODEL, TRAINER, checksum_reward
from lightning_rollout import PolicyModule, RolloutCallback, RolloutDataModule, TransformersEngine
from lightning_rollout.chat.codec import Codec
from lightning_rollout.data.tasks import last_word
from lightning_rollout.engines.pool import Pool
from lightning_rollout.records import Completion, Request, Sampling


@contextmanager
def timed(label: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    print(f"{label:52}{time.perf_counter() - began:8.2f} s", flush=True)


def prompts(folder: Path) -> None:
    """Of 20 words, through the chat template."""
    tokenizer, generator = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    words, model = [word[1:] for word in sorted(tokenizer.get_vocab()) if word[0] == "Ġ"], PolicyModule(MODEL)
    model.read_shapes_only()
    for count in (10_000, 1_000_000):
        with (file := folder / "prompts.jsonl").open("w") as lines:
            for number in range(count):
                print(json.dumps({"prompt": " ".join(generator.choices(words, k=20)), "answer": number}), file=lines)
        with timed(f"read {count} prompts"):
            data = RolloutDataModule(file, chat=True)
        with timed(f"template and tokenise {count} prompts"):
            data.tokenize(Codec(tokenizer, model.model), 4096)
        del data
        with timed(f"`lightning-rollout check` on {count} prompts"):
            command = [sys.executable, "-m", "lightning_rollout.train", "check", f"data.train={file}", "data.chat=true"]
            command.append("experiment=last_word")
            subprocess.run(command, check=True, capture_output=True)


def saving(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for name in ("qwen2-40m", "qwen2-400m"):
        module = PolicyModule(make_random(name, vocab_size=len(tokenizer)), tokenizer=tokenizer)
        trainer = L.Trainer(
            callbacks=[RolloutCallback(checksum_reward, None, 2, 2, engine="transformers")],
            max_steps=1,
            default_root_dir=folder,
            **TRAINER,
        )
        trainer.fit(module, datamodule=RolloutDataModule(last_word(1)))
        size = 4 * module.model.num_parameters()
        with timed(f"checkpoint of {3 * size / 2**30:.1f} GiB"):
            trainer.save_checkpoint(folder / "a.ckpt")
        (folder / "a.ckpt").unlink()
        with timed(f"export of {size / 2**30:.1f} GiB"):
            module.save_pretrained(folder / name)


def pool(_: Path) -> None:
    """Eight engines that answer at once."""

    class Instant:
        version = 0

        async def generate(self, request: Request, watch: Any) -> Completion:
            await asyncio.sleep(0)
            return Completion(request.prompt_ids, [1], [0.0], "stop", 0)

    async def run(count: int) -> None:
        (engines := Pool()).add({index: Instant() for index in range(8)})
        await engines.resume(range(8))
        requests = [Request([1], Sampling(1), seed) for seed in range(count)]
        with timed(f"{count} requests at once through the pool"):
            await asyncio.gather(*(engines.generate(one, route=one.seed // 8) for one in requests))

    for count in (1000, 100_000):
        asyncio.run(run(count))


def ppo(folder: Path) -> None:
    """A rollout and its two updates, the second of two."""

    class Clock(L.Callback):
        def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
            steps.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    with closing(TransformersEngine(dtype="bfloat16")) as engine:
        engine.start(PolicyModule(MODEL).model, 256)
        for samples, tokens in ((8, 16), (32, 64)):
            steps: list[dict[str, float]] = []
            rollout = RolloutCallback(checksum_reward, None, 8, tokens, engine=engine, seed=0)
            L.Trainer(callbacks=[rollout, Clock()], max_steps=4, default_root_dir=folder, **TRAINER).fit(
                PolicyModule(MODEL, algorithm="ppo"),
                datamodule=RolloutDataModule(last_word(64), prompts_per_step=samples // 8),
            )
            phases = ", ".join(
                f"{phase} {steps[2][f'time/{phase}']:.2f}" for phase in ("generate", "experience", "train")
            )
            seconds = sum(step["time/step"] for step in steps[2:])
            print(f"{f'PPO on {samples} samples of up to {tokens} tokens':52}{seconds:8.2f} s ({phases})", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (prompts, saving, pool, ppo)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    for chosen in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[chosen](Path(scratch))
