"""Whether the demo learns on every seed, and how soon: `python -m benchmarks.demo`."""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, product
from pathlib import Path

TARGET_REWARD, TIME_LIMIT = 0.8, 300


def best_validation(metrics_file: Path) -> tuple[float, int]:
    """The highest `val/reward` so far, and after how many steps it came."""
    if not metrics_file.exists():
        return 0.0, 0
    rows = csv.DictReader(metrics_file.read_text().splitlines())
    scores = [(float(row["val/reward"]), int(row["step"]) + 1) for row in rows if row.get("val/reward")]
    return max(scores, default=(0.0, 0))


def run(algorithm: str, seed: int, engine: str, threads: int, changes: list[str]) -> bool:
    """Runs the command until it reaches the target, ends or is out of time."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"algorithm={algorithm}", f"seed={seed}", f"engine={engine}", f"paths.output_dir={folder}"]
        command = [sys.executable, "-m", "lightning_rollout.train", *overrides, *changes]
        began = time.monotonic()
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            while True:
                time.sleep(0.5)
                has_ended = process.poll() is not None
                reward, steps = best_validation(Path(folder, "metrics.csv"))
                seconds = time.monotonic() - began
                if has_ended or reward >= TARGET_REWARD or seconds > TIME_LIMIT:
                    break
            process.kill()
    print(
        f"{algorithm}, seed {seed}, {engine}, {threads} threads: {reward:.2f} after {steps} steps and {seconds:.0f} s",
        flush=True,
    )
    return reward >= TARGET_REWARD and seconds <= TIME_LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", default="grpo")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--overrides", nargs="+", default=[], help="for the command")
    options = parser.parse_args()
    setups = cycle(product(options.threads, ("transformers", "vllm")))
    reached = [
        run(options.algorithm, seed, engine, threads, options.overrides)
        for seed, (threads, engine) in zip(options.seeds, setups, strict=False)
    ]
    print(f"{sum(reached)} of {len(reached)} reached {TARGET_REWARD} within {TIME_LIMIT} s")


if __name__ == "__main__":
    main()
