"""Synchronous, partial and asynchronous rollouts on long-tailed lengths: `python -m benchmarks.modes`.

The task is the default one, with one prompt in eight that asks for a story and is rewarded for its length.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping

from benchmarks.meters import TARGET_REWARD
from benchmarks.workload import MODEL, TRAINER
from lightning_rollout import PolicyModule, RayEngine, RemoteEngine, RolloutCallback, RolloutDataModule
from lightning_rollout.data.tasks import last_word
from lightning_rollout.rewards.builtin import similarity

# The engine, and `max_staleness`.
MODES = {
    "sync": ("vllm", 0),
    "partial": ("vllm", 3),
    "ray-sync": ("ray", 0),
    "async": ("ray", 3),
    "remote": ("remote", 3),
}
LONGEST = 96


def make_rows(count: int) -> list[dict[str, Any]]:
    rows: list[Any] = last_word(count)
    for row in rows[3::8]:
        row |= {"prompt": [{"role": "user", "content": f"Write a long story about a {row['answer']}."}], "answer": None}
    return rows


def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[Any]) -> Any:
    return similarity(completions, answer) if answer[0] else [len(ids) / LONGEST for ids in completion_ids]


class Totals(L.Callback):
    """Validation's time counts too, since asynchronous engines go on with their work during it."""

    def __init__(self) -> None:
        self.tokens, self.staleness, self.began = 0, 0.0, 0.0

    def on_train_start(self, *_: Any) -> None:
        self.began = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, place: int) -> None:
        self.tokens += sum(episode.num_tokens for group in batch.groups for episode in group.episodes)
        self.staleness = max(self.staleness, float(trainer.callback_metrics["weights/staleness"]))
        self.seconds = time.perf_counter() - self.began


def run(mode: str, options: argparse.Namespace) -> None:
    (kind, staleness), totals, threads = MODES[mode], Totals(), torch.get_num_threads()
    with ExitStack() as stack:
        folder, engine = stack.enter_context(tempfile.TemporaryDirectory()), kind
        if kind == "ray":
            engine = RayEngine(backend="vllm")
        elif kind == "remote":
            engine = RemoteEngine(options.url, folder)
        if kind != "vllm" and staleness:  # on a CPU, the two sides run at once and must share the cores
            torch.set_num_threads(max(1, threads - 1))
            stack.callback(torch.set_num_threads, threads)
        data = RolloutDataModule(make_rows(512), last_word(32, seed=1), prompts_per_step=4, shuffle=False)
        lengths = {"max_completion_length": LONGEST, "val_max_completion_length": 10}
        rollout = RolloutCallback(reward, engine=engine, max_staleness=staleness, seed=options.seed, **lengths)
        trainer = L.Trainer(
            callbacks=[
                rollout,
                totals,
                EarlyStopping("val/reward", patience=99, mode="max", stopping_threshold=TARGET_REWARD),
            ],
            max_steps=options.steps,
            val_check_interval=4,
            check_val_every_n_epoch=None,
            num_sanity_val_steps=-1,
            default_root_dir=folder,
            **TRAINER,
        )
        trainer.fit(PolicyModule(options.model, 3e-5), datamodule=data)
    before, after = rollout.initial_validation["val/reward"], trainer.callback_metrics["val/reward"]
    print(
        f"{mode:9} {totals.tokens / totals.seconds:5.0f} tokens/s; reward {before:.2f} to {after:.2f} in "
        f"{trainer.global_step} steps and {totals.seconds:.0f} s; staleness up to {totals.staleness:.0f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES)[:4])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--url", help="of a server on this machine, for the mode 'remote'")
    parser.add_argument(
        "--steps", type=int, default=60, help=f"at most: a run ends at a held-out reward of {TARGET_REWARD}"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for mode in options.modes:
        run(mode, options)


if __name__ == "__main__":
    main()
