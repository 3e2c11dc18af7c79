"""Signals, a full disk, small shared memory and gradients that are not finite."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_rollout import PolicyModule
from lightning_rollout.errors import GradientError
from tests import tiny
from tests.runs import fit, make_module
from tests.support.paths import ROOT, search_path

ENVIRONMENT = os.environ | {"PYTHONPATH": search_path(ROOT)}
SCRIPT = [sys.executable, "-m", "tests.support.scripted_faults"]


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(("during", "step"), [("rollout", 1), ("rollout", 3), ("update", 1), ("update", 2), ("val", 2)])
def test_sigterm_checkpoints_and_stops_and_the_resume_is_exact(transformers_engine, during, step):
    """An epoch has three steps."""

    class Signals(L.Callback):
        def on_before_optimizer_step(self, trainer, *_):
            if armed and (during, step) == ("update", trainer.global_step):
                terminate()

    def reward(completion_ids, trainer_state, number):
        if armed and (during, step) == ("val" if number[0] > 99 else "rollout", trainer_state.global_step):
            terminate()
        return tiny.low_tokens(completion_ids)

    def run(**options):
        saver = ModelCheckpoint("saved", every_n_train_steps=100, save_last="link")
        options |= {
            "max_steps": 5,
            "val_check_interval": 2,
            "check_val_every_n_epoch": None,
            "enable_checkpointing": True,
        }
        data = {"val": [{"prompt": "w1", "number": 100}]}
        return fit(transformers_engine, None, data, {"reward_funcs": reward}, [Signals(), saver], **options)

    armed, handler = [True], signal.getsignal(signal.SIGTERM)
    with pytest.raises(SIGTERMException):
        run()
    assert signal.getsignal(signal.SIGTERM) == handler
    assert torch.load("saved/last.ckpt", weights_only=True)["global_step"] == step + (during == "update")
    armed.clear()
    torch.testing.assert_close(run(ckpt_path="last").module.state_dict(), run().module.state_dict(), atol=0, rtol=0)


def test_two_ranks_resume_exactly_after_a_schedulers_sigterm_and_after_sigkill():
    statuses = [
        subprocess.run([*SCRIPT, "ends_by", how], env=ENVIRONMENT).returncode for how in ("TERM", "KILL", "itself")
    ]
    assert statuses == [128 + signal.SIGTERM, -signal.SIGKILL, 0]
    assert Path("started_at").read_text().split() == ["0", "1", "3", "0"]
    torch.testing.assert_close(torch.load("resumed.pt"), torch.load("unbroken.pt"), atol=0, rtol=0)


def test_small_shared_memory_and_a_full_disk():
    """In a mount namespace of its own, with Docker's 64 MB."""
    mounts = "mkdir disk && mount -t tmpfs -o size=64m shm /dev/shm && mount -t tmpfs -o size=2m disk disk"
    subprocess.run(
        ["unshare", "-rm", "sh", "-c", f'{mounts} && exec "$@"', "sh", *SCRIPT, "cramped"], env=ENVIRONMENT, check=True
    )
    assert Path("passed").read_text() == "shared memory, disk"


class Overflows(PolicyModule):
    bad_steps = (1,)

    def loss(self, microbatch):
        return super().loss(microbatch) * (torch.inf if self.global_step in self.bad_steps else 1)


def test_a_gradient_that_is_not_finite_is_skipped_and_counted(transformers_engine):
    with pytest.warns(UserWarning, match="after 1 steps is not finite.*Lower `learning_rate`"):
        run = fit(transformers_engine, make_module(cls=Overflows), gradient_clip_val=1.0)
    assert [metrics["skipped_update"] for metrics in run.metrics] == [0, 1]
    one_step = fit(transformers_engine, make_module(cls=Overflows), gradient_clip_val=1.0, max_steps=1)
    torch.testing.assert_close(run.module.state_dict(), one_step.module.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(*(one.trainer.optimizers[0].state_dict()["state"] for one in (run, one_step)))


def test_three_in_a_row_stop_the_run_with_good_weights_and_checkpoints(transformers_engine):
    module, saver = make_module(cls=Overflows), ModelCheckpoint("saved", every_n_train_steps=1, save_last=True)
    module.bad_steps = (0, 2, 3, 4)
    with pytest.warns(UserWarning), pytest.raises(GradientError, match=r"after 4 steps.*nor were the 2 before"):
        fit(transformers_engine, module, callbacks=[saver], max_steps=9, enable_checkpointing=True)
    for weights in (module.state_dict(), torch.load("saved/last.ckpt", weights_only=True)["state_dict"]):
        assert all(tensor.isfinite().all() for tensor in weights.values())
