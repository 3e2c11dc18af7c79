"""A training script for the tests that need a trainer in another process."""

import os
import signal
import sys
from pathlib import Path

import lightning as L
import torch

from lightning_rollout import TransformersEngine, VLLMEngine
from tests import tiny
from tests.runs import fit


def until_told(engine):
    """Trains one step, says so, and then ends as its standard input asks."""

    class Pause(L.Callback):
        def on_train_batch_end(self, *_):
            print("trained", flush=True)
            if input() == "raise":
                raise RuntimeError("asked to")

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
    engine = VLLMEngine(kv_cache_memory_bytes=1 << 26) if engine == "vllm" else TransformersEngine()
    fit(engine, callbacks=[Pause()], max_steps=1, accelerator=tiny.DEVICE)


def distributed(devices):
    """Seven prompts in threes: two ranks are uneven, and in the last batch one is empty."""

    def only_on_one_rank(completion_ids, number, log_metric):
        if number[0] == 0:
            log_metric("rare", 7)
        return tiny.low_tokens(completion_ids)

    data = {
        "train": tiny.make_rows(7),
        "val": tiny.make_rows(3),
        "prompts_per_step": 3,
        "max_tokens_per_microbatch": 30,
    }
    before = dict(os.environ)
    run = fit(
        "transformers",
        data=data,
        rollout={"reward_funcs": only_on_one_rank},
        devices=int(devices),
        accumulate_grad_batches=2,
    )
    result = {
        "gradients": run.gradients,
        "metrics": [*run.metrics, {name: float(value) for name, value in run.trainer.callback_metrics.items()}],
        "passes": [len(batch.microbatches) for _, batch in run.batches],
        "rows": run.rows,
        "launcher_kept": all(os.environ[name] == value for name, value in before.items()),
    }
    torch.save(result, Path(f"{devices}-{run.trainer.global_rank}.pt"))


if __name__ == "__main__":
    {"until_told": until_told, "distributed": distributed}[sys.argv[1]](*sys.argv[2:])
