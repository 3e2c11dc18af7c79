"""Held-out reward under every preset on `last_word`, with a plot: `python -m benchmarks.presets`."""

import argparse
import logging
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import lightning as L
import torch
from matplotlib import pyplot

from benchmarks.workload import MODEL, TRAINER
from lightning_rollout import PolicyModule, RolloutCallback, RolloutDataModule, make_algorithm
from lightning_rollout.algorithms import PRESETS, settings_of
from lightning_rollout.data.tasks import last_word
from lightning_rollout.engines import Engine, make_engine


class Curve(L.Callback):
    def __init__(self) -> None:
        self.rewards: list[float] = []
        self.kls: list[float] = []

    def on_validation_end(self, trainer: L.Trainer, module: Any) -> None:
        self.rewards.append(float(trainer.callback_metrics["val/reward"]))

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self.kls.append(float(trainer.callback_metrics.get("kl", 0.0)))


def train(module: PolicyModule, data: RolloutDataModule, rollout: RolloutCallback, rollouts: int, every: int) -> Curve:
    """Validates before the first rollout, and after every few."""
    curve, updates = Curve(), settings_of(module.algorithm).updates_per_rollout
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            callbacks=[rollout, curve],
            max_steps=rollouts * updates,
            val_check_interval=every * updates,
            check_val_every_n_epoch=None,
            num_sanity_val_steps=-1,
            default_root_dir=folder,
            **TRAINER,
        ).fit(module, datamodule=data)
    return curve


def started_engine(name: str) -> Engine:
    engine = make_engine(name)
    engine.start(PolicyModule(MODEL).model.to("cuda" if torch.cuda.is_available() else "cpu"), 256, torch.bfloat16)
    return engine


def plot(curves: dict[str, list[float]], every: int, file: Path) -> None:
    figure, panels = pyplot.subplots(2, -(-len(curves) // 2), figsize=(10, 4), sharex=True, sharey=True, layout="tight")
    for panel, (name, rewards) in zip(panels.flat, curves.items(), strict=False):
        steps = range(0, every * len(rewards), every)
        for other in curves.values():
            panel.plot(steps, other, color="0.88", linewidth=1)
        panel.plot(steps, rewards, marker="o", markersize=3)
        panel.set(title=name, ylim=(0, 1.03))
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Rollouts")
    figure.supylabel("Held-out reward")
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=list(PRESETS), default=list(PRESETS))
    parser.add_argument("--rollouts", type=int, default=20)
    parser.add_argument("--every", type=int, default=5)
    parser.add_argument("--engine", choices=["vllm", "transformers"], default="transformers")
    parser.add_argument("--plot", type=Path, default=Path("docs/presets.png"))
    options = parser.parse_args()
    if options.presets[0] == "distill":
        parser.error("The first preset's result is the teacher, so `distill` cannot come first.")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    curves, teacher = {}, None
    with closing(started_engine(options.engine)) as engine:
        for name in options.presets:
            began = time.perf_counter()
            module = PolicyModule(
                MODEL, 3e-5, make_algorithm(name, **{"teacher": teacher} if name == "distill" else {})
            )
            data = RolloutDataModule(last_word(1024), val=64, prompts_per_step=4)
            rollout = RolloutCallback("similarity", max_completion_length=10, engine=engine, seed=0)
            curves[name] = train(module, data, rollout, options.rollouts, options.every).rewards
            teacher = teacher or module.model
            figures = " | ".join(f"{reward:.2f}" for reward in curves[name])
            print(f"| `{name}` | {figures} | {time.perf_counter() - began:.0f} s |", flush=True)
    plot(curves, options.every, options.plot)


if __name__ == "__main__":
    main()
