"""What patches/ray.py assumes, and that SIGTERM writes a checkpoint whoever starts Ray."""

import os
import signal

import pytest
import ray
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_rollout import RayEngine
from lightning_rollout.patches import ray as patches
from tests.runs import fit

SMALL = {"num_cpus": 1, "object_store_memory": 100 << 20, "include_dashboard": False}


@pytest.fixture(autouse=True)
def only_on_this_machine(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")


def step_saved_after_sigterm(engine):
    terminate = LambdaCallback(on_before_optimizer_step=lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    saver = ModelCheckpoint("saved", every_n_train_steps=100, save_last="link")
    with pytest.raises(SystemExit) as raised:
        fit(engine, callbacks=[terminate, saver], max_steps=3, enable_checkpointing=True)
    assert raised.type is SIGTERMException
    return torch.load("saved/last.ckpt", weights_only=True)["global_step"]


def test_a_run_that_starts_ray_saves_on_sigterm_and_leaves_the_handler_as_it_was():
    handler = signal.getsignal(signal.SIGTERM)
    assert step_saved_after_sigterm(RayEngine(backend="transformers")) == 1
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_run_saves_on_sigterm_if_the_script_started_ray(transformers_engine, sigterm_handler_restored):
    with patches.on_loopback(), ray.init("local", **SMALL):
        assert ray.nodes()[0]["NodeManagerAddress"] == "127.0.0.1"
        assert patches.is_rays_handler(signal.getsignal(signal.SIGTERM))
        assert step_saved_after_sigterm(transformers_engine) == 1


def test_a_handler_works_while_ray_starts_and_after_it_has_ended(sigterm_handler_restored):
    def note(number, frame):
        received.append(number)

    received = []
    signal.signal(signal.SIGTERM, note)
    assert not patches.is_rays_handler(note) and not patches.is_rays_handler(signal.SIG_DFL)
    with patches.keeping_sigterm_handler(), patches.on_loopback(), ray.init("local", **SMALL):
        assert signal.getsignal(signal.SIGTERM) is note
    signal.raise_signal(signal.SIGTERM)
    assert received == [signal.SIGTERM]
