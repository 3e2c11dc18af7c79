"""The command's folder and arguments, and SLURM's requeue."""

import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_rollout.cli.folder import checkpoint_to_resume, claimed
from lightning_rollout.cli.launch import run_name, with_demo
from lightning_rollout.errors import InputError
from lightning_rollout.strategies.signals import Requeue
from lightning_rollout.utils.redaction import move_secrets
from tests import tiny
from tests.runs import fit
from tests.support.configs import settings_of
from tests.support.ranks import ENVIRONMENT
from tests.support.servers import free_port

JOB = {"SLURM_JOB_ID": "81", "SLURM_JOB_NAME": "test", "SLURM_NODEID": "0", "SLURM_NODELIST": "127.0.0.1"}
new_name = run_name.__wrapped__


def test_runs_of_one_second_have_two_names():
    assert new_name() != new_name()


def test_a_slurm_job_has_one_name_for_each_command_in_any_step(monkeypatch):
    def name(step, *arguments):
        for variable, value in (JOB | {"SLURM_STEP_ID": str(step)}).items():
            monkeypatch.setenv(variable, value)
        monkeypatch.setattr(sys, "argv", ["train", *arguments])
        return new_name()

    assert name(0, "seed=1") == name(1, "seed=1") != name(1, "seed=2")


def test_a_folder_serves_one_run_at_a_time():
    script = "import pathlib, lightning_rollout.cli.folder as f; f.claimed(pathlib.Path('out')).__enter__()"
    with claimed(Path("out")):
        refused = subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True, text=True)
    assert "Another run is using out" in refused.stderr
    assert subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT).returncode == 0


def test_a_folder_with_results_is_only_for_the_run_that_made_them():
    folder, own = Path("out"), "out/checkpoints/last.ckpt"
    assert checkpoint_to_resume("other.ckpt", folder, None) == "other.ckpt"
    with pytest.raises(InputError, match="finds no checkpoint"):
        checkpoint_to_resume("last", folder, None)
    Path(own).parent.mkdir(parents=True)
    Path(own).touch()
    assert checkpoint_to_resume("last", folder, None) == checkpoint_to_resume(own, folder, None) == own
    for ckpt_path in (None, "other.ckpt"):
        with pytest.raises(InputError, match="another run's results"):
            checkpoint_to_resume(ckpt_path, folder, None)


def test_the_demos_settings_reach_only_the_demo():
    def main_settings(*overrides):
        settings = settings_of(*overrides)
        return settings["model"]["learning_rate"], settings["rollout"]["max_completion_length"]

    assert main_settings() == main_settings("seed=3", "data.train.size=64") == (3e-5, 4)
    assert main_settings("model.name=mine") == main_settings("data.train=mine.jsonl") == (1e-6, 256)
    assert with_demo(["-m", "-cd", "mine", "seed=1,2"]) == ["-m", "-cd", "mine", "experiment=last_word", "seed=1,2"]
    command = [sys.executable, "-m", "lightning_rollout.train", "check", "data.train=mine.jsonl"]
    assert "Set `model.name`" in subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("override", "path"),
    [
        ("+data.train.api_key=s3cret", ["data", "train", "api_key"]),
        ("+data.train.api_key='s3cret, too'", ["data", "train", "api_key"]),
        ("+data.train.store=postgresql://me:s3cret@db/runs", ["data", "train", "store"]),
        ("model.model_init_kwargs={revision:main,token:s3cret}", ["model", "model_init_kwargs"]),
    ],
)
def test_a_key_leaves_its_override_and_still_reaches_its_setting(override, path, monkeypatch):
    def setting(override):
        found = settings_of("experiment=endpoint", override)
        for key in path:
            found = found[key]
        return found

    moved = move_secrets(override, variables := {})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert "s3cret" not in moved and setting(moved) == setting(override)
    assert move_secrets("data.prompt_key=question", variables) == "data.prompt_key=question"


@pytest.fixture
def scontrol(monkeypatch):
    """Stands in for SLURM's, and notes its arguments in the file that is returned."""
    Path("bin").mkdir()
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    Path("bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    return Path("requeued")


@pytest.mark.parametrize(("during", "step"), [("rollout", 1), ("update", 1), ("val", 0), ("val", 2)])
def test_slurms_signal_saves_and_requeues_from_any_point(transformers_engine, scontrol, monkeypatch, during, step):
    def at(moment, now):
        if not scontrol.exists() and (moment, now) == (during, step):
            os.kill(os.getpid(), signal.SIGUSR1)

    def reward(completion_ids, trainer_state, number):
        at("val" if number[0] > 99 else "rollout", trainer_state.global_step)
        return tiny.low_tokens(completion_ids)

    def run(folder):
        signals = LambdaCallback(on_before_optimizer_step=lambda trainer, *_: at("update", trainer.global_step))
        data, rollout = {"val": [{"prompt": "w1", "number": 100}]}, {"reward_funcs": reward, "offload": "all"}
        options = {"max_steps": 4, "val_check_interval": 2, "default_root_dir": folder}
        return fit(transformers_engine, None, data, rollout, [signals], **options)

    for name, value in (JOB | {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Requeue):
        run("job")
    assert scontrol.read_text() == "requeue 81\n"
    resumed = run("job")
    assert resumed.batches[0][0] == step + (during == "update")
    torch.testing.assert_close(resumed.module.state_dict(), run("unbroken").module.state_dict(), atol=0, rtol=0)


def test_two_tasks_are_requeued_while_one_collects_and_the_command_goes_on(scontrol, model_folder):
    Path("signals.py").write_text(
        "import os, signal\n"
        "def reward(completion_ids, trainer_state):\n"
        "    if (trainer_state.global_step, os.environ['SLURM_PROCID'], os.path.exists('requeued')) == (1, '1', 0):\n"
        "        os.killpg(0, signal.SIGUSR1)\n"
        "    return [ids[0] for ids in completion_ids]\n"
    )
    overrides = ["experiment=last_word", f"model.name={model_folder}", "engine=transformers", "data.val=null"]
    overrides += ["rollout.reward_funcs=signals.py:reward", "rollout.offload=all", "trainer.max_steps=3"]
    overrides += ["trainer.accelerator=cpu", "trainer.devices=2"]

    def srun(restarts):
        job = JOB | {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "MASTER_PORT": str(free_port())}
        job |= {"SLURM_STEP_ID": str(restarts), "SLURM_RESTART_COUNT": str(restarts), "PATH": os.environ["PATH"]}
        tasks = []
        for rank in "01":
            environment = ENVIRONMENT | job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "OMP_NUM_THREADS": "1"}
            command = [sys.executable, "-m", "lightning_rollout.train", *overrides]
            tasks.append(subprocess.Popen(command, env=environment, process_group=tasks[0].pid if tasks else 0))
        try:
            return [task.wait(280) for task in tasks]
        finally:
            for task in tasks:
                task.kill()

    assert srun(0) == [128 + signal.SIGTERM, 0] and scontrol.read_text() == "requeue 81\n"
    assert srun(1) == [0, 0]
    (folder,) = Path("outputs").iterdir()
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    assert [float(row["weights/version"]) for row in rows] == [1, 2] and (folder / "model").is_dir()
