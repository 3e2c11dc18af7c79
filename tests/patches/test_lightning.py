"""What patches/lightning.py assumes, on a plain LightningModule."""

import lightning as L
import pytest
import torch
from lightning.fabric.utilities.load import _METADATA_FILENAME
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_rollout.patches import lightning as patches

COUNTS = ("ready", "started", "processed", "completed")


class Module(L.LightningModule):
    def __init__(self, within_step=lambda *_: None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.within_step = within_step

    def training_step(self, batch, batch_idx):
        self.within_step(self, batch_idx)
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return [0, 1, 2]

    def val_dataloader(self):
        return [0]


def make_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(accelerator="cpu", devices=1, enable_checkpointing=False, **quiet | options)


def fit(module, ckpt_path=None, **options):
    trainer = make_trainer(limit_val_batches=0, **options)
    trainer.fit(module, datamodule=Data(), ckpt_path=ckpt_path)
    return trainer


def test_batches_are_counted_within_the_epoch_and_over_all():
    def note(module, batch_idx):
        progress = patches.batch_progress(module.trainer)
        seen.append((patches.batch_index(module.trainer), progress.current.processed, progress.total.processed))

    seen = []
    fit(Module(note), max_steps=5)
    assert seen == [(0, 0, 0), (1, 1, 1), (2, 2, 2), (0, 0, 3), (1, 1, 4)]


def test_a_checkpoint_holds_the_counts_that_a_resume_follows():
    def save(trainer, *_):
        if trainer.global_step == 4:
            trainer.save_checkpoint("saved.ckpt")

    fit(Module(), max_steps=5, callbacks=[LambdaCallback(on_train_batch_end=save)])
    checkpoint = torch.load("saved.ckpt")
    batches = patches.saved_batch_progress(checkpoint)
    epochs = {"ready": 2, "started": 2, "processed": 1, "completed": 1}
    assert patches.batches_in_checkpoint(checkpoint) == 4
    assert patches.saved_epoch_progress(checkpoint) == {"current": epochs, "total": epochs}
    assert batches == {
        "current": {"ready": 1, "started": 1, "processed": 1, "completed": 0},
        "total": {"ready": 4, "started": 4, "processed": 4, "completed": 3},
        "is_last_batch": False,
    }

    batches["current"] = dict.fromkeys(COUNTS, 2)
    batches["total"] = dict.fromkeys(COUNTS, 4)
    patches.advance_logger_step(checkpoint, 100)
    torch.save(checkpoint, "moved.ckpt")
    logger = L.pytorch.loggers.CSVLogger(".", flush_logs_every_n_steps=1)
    module = Module(lambda module, batch_idx: module.log("batch", batch_idx))
    fit(module, "moved.ckpt", max_steps=5, logger=logger, log_every_n_steps=1)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        assert file.read().split() == ["batch,epoch,step", "2.0,1,103"]


def test_the_file_that_marks_a_sharded_checkpoint():
    assert patches.SHARDED_CHECKPOINT_FILE == _METADATA_FILENAME


def test_attaching_makes_the_links_that_fit_makes():
    def links(trainer, module, data):
        return [patches.attached_trainer(module), data.trainer, trainer.lightning_module, trainer.datamodule]

    def compare(module, _):
        trainer = module.trainer
        assert links(trainer, module, trainer.datamodule) == [trainer, trainer, module, trainer.datamodule]
        states.append(trainer.state.fn)

    states = []
    fit(Module(compare), max_steps=1)
    trainer, module, data = make_trainer(), Module(), Data()
    assert patches.attached_trainer(module) is None
    patches.attach_as_for_fit(trainer, module, data)
    assert links(trainer, module, data) == [trainer, trainer, module, data]
    assert states == [trainer.state.fn]


def test_one_device_has_a_cluster_environment():
    slurm = SLURMEnvironment()
    assert patches.cluster_environment(make_trainer(plugins=[slurm])) is slurm


def test_a_hidden_val_dataloader_counts_as_none():
    data = Data()
    assert is_overridden("val_dataloader", data)
    patches.hide_val_dataloader(data)
    assert not is_overridden("val_dataloader", data)


@pytest.mark.parametrize(("patched", "weight"), [(True, -22), (False, -2)])
def test_gradients_from_within_the_step_are_kept(patched, weight):
    def backward(module, batch_idx):
        if patched:
            patches.zero_gradients_before_the_step(module, batch_idx)
        (module.weight * 10).backward()

    module = Module(backward)
    fit(module, max_steps=2)
    assert module.weight == weight
    assert "optimizer_zero_grad" not in vars(module)


def test_the_trainer_saves_and_loads_through_the_wrappers():
    def around(strategy, own, *args, **kwargs):
        calls.append((strategy, own.func.__name__))
        return own(*args, **kwargs)

    calls = []
    trainer = make_trainer(max_steps=1, limit_val_batches=0)
    for _ in range(2):  # as with two fits
        patches.wrap_save_checkpoint(trainer.strategy, around)
        patches.wrap_load_checkpoint(trainer.strategy, around)
    trainer.fit(Module(), datamodule=Data())
    trainer.save_checkpoint("saved.ckpt")
    resumed = Module()
    trainer.fit(resumed, datamodule=Data(), ckpt_path="saved.ckpt")
    assert calls == [(trainer.strategy, "save_checkpoint"), (trainer.strategy, "load_checkpoint")]
    assert resumed.weight == -1
