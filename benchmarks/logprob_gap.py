"""The engine/trainer logprob gap on GSM8K, beside what stale weights would give: `python -m benchmarks.logprob_gap`."""

import argparse
import copy
import tempfile
from typing import Any

import lightning as L
import torch

from benchmarks.workload import MODEL, checksum_reward
from lightning_rollout import PolicyModule, RolloutCallback, RolloutDataModule, token_logprobs


class StaleWeights(L.Callback):
    """Scores each batch with the weights of the step before, too."""

    previous = None

    @torch.no_grad()
    def on_train_batch_start(self, trainer: L.Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        if self.previous is not None:
            gaps = [(token_logprobs(self.previous, part) - part.sampling_logprobs).abs() for part in batch]
            module.log("stale", torch.cat(gaps).mean())
        self.previous = copy.deepcopy(module.model)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        metrics = trainer.callback_metrics
        stale = f", with weights one step old {metrics['stale']:.3f}" if "stale" in metrics else ""
        print(f"step {trainer.global_step}: gap {metrics['sampling/sampling_logp_difference/mean']:.3f}{stale}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    data = RolloutDataModule(options.data, prompt_key="question", prompts_per_step=4, chat=True, dataset_config="main")
    rollout = RolloutCallback(["math", checksum_reward], max_completion_length=128, engine="vllm", seed=0)
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            callbacks=[rollout, StaleWeights()],
            devices=1,
            max_steps=4,
            precision="bf16-mixed",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            default_root_dir=folder,
        ).fit(PolicyModule(options.model, learning_rate=2e-4), datamodule=data)


if __name__ == "__main__":
    main()
