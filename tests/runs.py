"""A real Trainer on a tiny model."""

import lightning as L

from lightning_rollout import PolicyModule, RolloutCallback, RolloutDataModule
from lightning_rollout.strategies.kinds import shards_weights, uses_deepspeed
from tests import tiny


class Recorder(L.Callback):
    def __init__(self):
        self.batches, self.gradients, self.metrics = [], [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append((trainer.global_step, batch))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        skipped = all(parameter.grad is None for parameter in module.parameters())
        if not (skipped or shards_weights(trainer) or uses_deepspeed(trainer)):
            self.gradients.append(tiny.flat_gradient(module.model).cpu())  # off a GPU, whose memory is measured

    def on_train_batch_end(self, trainer, *_):
        self.metrics.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    @property
    def rows(self):
        return [[group.prompt.index for group in batch.groups] for _, batch in self.batches]

    @property
    def episodes(self):
        return [episode for _, batch in self.batches for group in batch.groups for episode in group.episodes]


def make_module(model=None, cls=PolicyModule, **options):
    model = tiny.make_model() if model is None else model
    return cls(model, **{"learning_rate": 3e-3, "tokenizer": tiny.make_tokenizer()} | options)


def fit(engine, module=None, data=None, rollout=None, callbacks=(), ckpt_path=None, **trainer_options):
    """`data` and `rollout` hold arguments that replace the defaults. Returns a Recorder, with the run's parts on it."""
    run = Recorder()
    run.module = module or make_module()
    run.data = RolloutDataModule(**{"train": tiny.make_rows(12), "prompts_per_step": 4, "chat": False} | (data or {}))
    defaults = {"reward_funcs": [tiny.low_tokens], "num_generations": 4, "max_completion_length": 8, "seed": 0}
    run.rollout = RolloutCallback(**defaults | {"engine": engine} | (rollout or {}))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = quiet | {"accelerator": "cpu", "devices": 1, "max_steps": 2, "enable_checkpointing": False}
    run.trainer = L.Trainer(callbacks=[run.rollout, run, *callbacks], **options | trainer_options)
    run.trainer.fit(run.module, datamodule=run.data, ckpt_path=ckpt_path, weights_only=True)
    return run
