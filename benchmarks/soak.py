"""A long run of a tiny model, which must stay flat in memory, descriptors and time: `python -m benchmarks.soak`."""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from typing import Any

import lightning as L
import psutil
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rollout import PolicyModule, RolloutCallback, RolloutDataModule, VLLMEngine
from tests import tiny

BLOCKS = 5
COLUMNS = ("step", "ms a step", "trainer MiB", "others MiB", "descriptors", "threads")
ALLOWED_GROWTH = (1.25, 1.03, 1.03, 1.0, 1.0)  # from the second block to the last


class Gauges(L.Callback):
    def __init__(self, block: int) -> None:
        self.rows: list[tuple[float, ...]] = []
        self._block, self._seconds, self._last = block, [], time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self._seconds.append(-self._last + (now := time.perf_counter()))
        self._last = now
        if trainer.global_step % self._block == 0:
            tree = [own := psutil.Process(), *own.children(recursive=True)]
            sizes = [one.memory_info().rss / 2**20 for one in tree]
            counts = [sum(one.num_fds() for one in tree), sum(one.num_threads() for one in tree)]
            self.rows.append((1000 * statistics.median(self._seconds), sizes[0], sum(sizes[1:]), *counts))
            self._seconds = []
            print(*(f"{value:12.0f}" for value in (trainer.global_step, *self.rows[-1])), flush=True)


def checksum(completion_ids: list[list[int]]) -> list[int]:
    """Never learnt, so that every step has the same work."""
    return [sum(ids) % 7 for ids in completion_ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--engine", choices=["vllm", "transformers"], default="vllm")
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    engine = VLLMEngine(kv_cache_memory_bytes=1 << 26) if options.engine == "vllm" else options.engine
    rollout, gauges = RolloutCallback(checksum, None, 4, 8, engine=engine), Gauges(options.steps // BLOCKS)
    print(*(f"{name:>12}" for name in COLUMNS))
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            callbacks=[rollout, gauges, ModelCheckpoint(every_n_train_steps=10)],
            devices=1,
            max_steps=options.steps,
            val_check_interval=20,
            check_val_every_n_epoch=None,
            log_every_n_steps=1,
            default_root_dir=folder,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(
            PolicyModule(tiny.make_model(), 1e-5, tokenizer=tiny.make_tokenizer()),
            datamodule=RolloutDataModule(tiny.make_rows(200), val=8, prompts_per_step=4, chat=False),
        )
    changes = zip(COLUMNS[1:], gauges.rows[1], gauges.rows[-1], ALLOWED_GROWTH, strict=True)
    if grown := [name for name, early, late, allowed in changes if late > allowed * early]:
        sys.exit(f"Not flat: {', '.join(grown)}")


if __name__ == "__main__":
    main()
