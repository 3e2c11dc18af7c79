"""The time and extra memory of a weight sync, for a small and a large model: `python -m benchmarks.sync`."""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning as L
import psutil
import torch

from benchmarks.random_models import SHAPES, make_random
from lightning_rollout import PolicyModule, RolloutCallback, RolloutDataModule
from lightning_rollout.engines import make_engine
from lightning_rollout.strategies.kinds import world
from lightning_rollout.utils.memory import release_cached_memory
from tests import tiny
from tests.support.strategies import make_strategy

MIB = 1 << 20
SYNCS = 6
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}  # else glibc's free lists count as tensors
DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else tiny.CPU


def resident(pid: int, kinds: tuple[str, ...]) -> int:
    """Pages of mapped files are left out: the system shares them between ranks, and drops them at will."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(kinds))


def trainer_bytes() -> int:
    return torch.cuda.memory_reserved() if DEVICE.type == "cuda" else resident(os.getpid(), ("RssAnon", "RssShmem"))


def engine_meter(engine: Any) -> Callable[[], int]:
    if DEVICE.type == "cuda":
        return lambda: -torch.cuda.mem_get_info(DEVICE)[0] - trainer_bytes()
    pids = [process.pid for process in psutil.Process(engine.process.pid).children(recursive=True)]
    return lambda: sum(resident(pid, ("RssAnon",)) for pid in pids)


@contextmanager
def growth(meter: Callable[[], int]) -> Iterator[list[int]]:
    """Yields a list of one: the highest rise of `meter` so far."""
    start, highest, done = meter(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            highest[0] = max(highest[0], meter() - start)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield highest
    finally:
        done.set()
        watcher.join()


def measure(folder: str, strategy: str, engine_name: str, buffer_bytes: int) -> None:
    """One rank of a real Trainer, which validates so that no optimizer state is in the figures."""
    options = {"gpu_memory_utilization": 0.3, "kv_cache_memory_bytes": 1 << 28, "enforce_eager": True}
    engine: Any = make_engine(engine_name, buffer_bytes=buffer_bytes, **options if engine_name == "vllm" else {})
    load_weights = engine.load_weights

    def timed(model: Any) -> float:
        world(trainer).gather(None)
        began = time.perf_counter()
        load_weights(model, 0)
        return time.perf_counter() - began

    def sync_repeatedly(model: Any, version: int) -> None:
        at_load = loading[0]
        release_cached_memory(DEVICE)
        with growth(trainer_bytes) as in_trainer, growth(engine_meter(engine)) as in_engine:
            for _ in range(SYNCS):
                timed(model)
        seconds = statistics.median(timed(model) for _ in range(SYNCS))
        weights = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        # These pages of the Transformers engine's weights are first touched by the sync.
        untouched = weights if (engine_name, DEVICE.type) == ("transformers", "cpu") else 0
        figures = (weights, at_load, in_trainer[0], in_engine[0] - untouched)
        if trainer.is_global_zero:
            print(f"| {strategy}", *(round(size / MIB) for size in figures), f"{seconds * 1e3:.0f} |", sep=" | ")

    engine.load_weights = sync_repeatedly
    trainer = L.Trainer(
        callbacks=[RolloutCallback(tiny.low_tokens, max_completion_length=1, engine=engine)],
        accelerator=DEVICE.type,
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=make_strategy(strategy, DEVICE),
        precision="bf16-mixed",
        logger=False,
        enable_progress_bar=False,
        default_root_dir=folder,
    )
    data = RolloutDataModule(tiny.make_rows(2), val=tiny.make_rows(2), chat=False)
    with growth(trainer_bytes) as loading:
        trainer.validate(PolicyModule(folder, tokenizer=tiny.make_tokenizer()), datamodule=data, verbose=False)


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = ["qwen2-0.5b", "qwen3-8b"] if on_gpu else ["qwen2-40m", "qwen2-400m"]
    parser.add_argument("--models", nargs="+", choices=list(SHAPES), default=sizes)
    parser.add_argument("--strategies", nargs="+", default=["one", "fsdp2", "zero3"])
    parser.add_argument("--engine", choices=["vllm", "transformers"], default="transformers")
    parser.add_argument("--buffer-mib", type=int, default=128 if on_gpu else 16)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        return measure(options.job, options.strategies[0], options.engine, options.buffer_mib * MIB)
    print(f"{options.engine} engine, two buffers of {options.buffer_mib} MiB. Sizes are MiB on the first rank.")
    print("| Strategy | Weights in bf16 | Peak at load | Extra in the trainer | Extra in the engine | Sync, ms |")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            make_random(name, torch.bfloat16).save_pretrained(folder)
            release_cached_memory(DEVICE)
            for strategy in options.strategies:
                ranks = 1 if strategy == "one" else torch.cuda.device_count() or 2
                launch = [
                    "torch.distributed.run",
                    "--standalone",
                    "--local-addr=127.0.0.1",
                    f"--nproc-per-node={ranks}",
                ]
                job = ["benchmarks.sync", *sys.argv[1:], "--job", folder, "--strategies", strategy]
                run = subprocess.run(
                    [sys.executable, "-m", *launch, "-m", *job],
                    capture_output=True,
                    text=True,
                    env=os.environ | RETURN_FREED_MEMORY,
                )
                if run.returncode:
                    sys.exit(run.stderr[-8000:])
                print(*(line for line in run.stdout.splitlines() if line.startswith("|")), flush=True)


if __name__ == "__main__":
    main()
