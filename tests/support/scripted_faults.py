"""Training scripts that meet a fault. Like a user's, this one has no `__main__` guard."""

import os
import shutil
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM

from lightning_rollout import TransformersEngine, VLLMEngine
from lightning_rollout.errors import DiskFullError, InputError
from tests import tiny
from tests.runs import fit, make_module


def ends_by(how):
    """Two ranks go on from the last checkpoint. A scheduler signals every process of a job, the engines too."""

    class Notes(L.Callback):
        def on_train_start(self, trainer, module):
            if trainer.is_global_zero:
                with open("started_at", "a") as file:
                    print(trainer.global_step, file=file)

    def reward(completion_ids, trainer_state):
        if os.environ.get("LOCAL_RANK", "0") == "0" and (how, trainer_state.global_step) in (("TERM", 1), ("KILL", 3)):
            for process in (*psutil.Process().children(recursive=how == "TERM"), psutil.Process()):
                with suppress(psutil.NoSuchProcess):
                    if how == "TERM" or "supervisor" not in " ".join(process.cmdline()):
                        process.send_signal(signal.Signals[f"SIG{how}"])
        return tiny.low_tokens(completion_ids)

    def weights(ckpt_path):
        saver = ModelCheckpoint("saved", every_n_train_steps=3, save_last="link")
        options = {"devices": 2, "max_steps": 5, "enable_checkpointing": True}
        run = fit(engine, None, None, {"reward_funcs": reward}, [Notes(), saver], ckpt_path, **options)
        return run.module.state_dict()

    with closing(TransformersEngine()) as engine:
        engine.start(tiny.make_model(), 64)
        found = {"resumed": weights("last"), "unbroken": weights(None)}
    if os.environ.get("LOCAL_RANK", "0") == "0":
        for name, state in found.items():
            torch.save(state, f"{name}.pt")


def cramped():
    assert shutil.disk_usage("/dev/shm").total == 64 << 20
    large = tiny.make_model(intermediate_size=65536, initializer_range=0.02)  # 100 MB
    run = fit(VLLMEngine(kv_cache_memory_bytes=1 << 26), make_module(large), max_steps=1, accelerator=tiny.DEVICE)
    assert run.metrics[0]["sampling/sampling_logp_difference/mean"] < 0.05
    with pytest.raises(InputError, match="--shm-size"):
        VLLMEngine(tensor_parallel_size=2).backend_options(tiny.CPU)

    class FillsTheDisk(L.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 1:
                module.save_pretrained("disk/model")
                Path("disk/other").write_bytes(bytes(shutil.disk_usage("disk").free - 500_000))

    module, saver = make_module(), ModelCheckpoint("disk", "run", every_n_train_steps=1, enable_version_counter=False)
    with pytest.raises(DiskFullError, match=r"disk/run.ckpt could not be written.*Free some space"):
        fit("transformers", module, callbacks=[FillsTheDisk(), saver], enable_checkpointing=True)
    Path("disk/more").write_bytes(bytes(shutil.disk_usage("disk").free - 100_000))
    with pytest.raises(DiskFullError, match="disk/model could not be written"):
        module.save_pretrained("disk/model")
    saved = torch.load("disk/run.ckpt", weights_only=True)
    assert saved["global_step"] == 1 and not list(Path("disk").rglob(".*"))
    exported = AutoModelForCausalLM.from_pretrained("disk/model").state_dict()
    assert all(torch.equal(tensor, saved["state_dict"][f"model.{name}"]) for name, tensor in exported.items())
    Path("passed").write_text("shared memory, disk")


globals()[sys.argv[1]](*sys.argv[2:])
