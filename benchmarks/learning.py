"""Time to a held-out reward on `last_word`, against TRL: `python -m benchmarks.learning`."""

import argparse
import random

from benchmarks.meters import TARGET_REWARD
from benchmarks.step import run_apart
from benchmarks.workload import MODEL, Workload
from lightning_rollout.data.tasks import last_word

PROMPTS_A_STEP, HELD_OUT = 4, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=50, help="at most")
    parser.add_argument("--trl-microbatch", type=int, default=32)
    options, totals = parser.parse_args(), {}
    for seed in options.seeds:
        rows = last_word(HELD_OUT + options.steps * PROMPTS_A_STEP)
        train = random.Random(seed).sample(rows[HELD_OUT:], len(rows) - HELD_OUT)
        plain = {"engine": "vllm", "engine_overrides": {}, "compile_layers": False, "lora": False, "tools": False}
        workload = Workload(
            MODEL, train, options.steps, PROMPTS_A_STEP, 10, held_out=rows[:HELD_OUT], seed=seed, **plain
        )
        for side, microbatch in (("lightning-rollout", None), ("TRL", options.trl_microbatch)):
            steps, _ = run_apart(workload, microbatch)
            seconds, reward = steps[-1]["ended"] - steps[0]["ended"], steps[-1]["reward"]  # the first step warms up
            totals[side] = totals.get(side, 0) + seconds
            missed = "" if reward >= TARGET_REWARD else ", short of the target"
            print(
                f"seed {seed}, {side:18}{reward:.2f} after {len(steps)} steps and {seconds:.0f} s{missed}", flush=True
            )
    print(f"{totals['TRL'] / totals['lightning-rollout']:.2f} times as fast as TRL")


if __name__ == "__main__":
    main()
