"""The `lightning-rollout` command, and every config that ships with it."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from lightning_rollout.train import assemble
from tests import tiny
from tests.support.command import COMMAND, logged, run, tiny_run
from tests.support.configs import settings_of
from tests.support.paths import ROOT, search_path

GROUP_OPTIONS = sorted(f"{file.parent.name}={file.stem}" for file in (ROOT / "conf").glob("*/*.yaml"))


def test_the_default_experiment_learns():
    status, output = run("callbacks.model_checkpoint.every_n_train_steps=0")
    assert status == 0, output
    before, *_, after = logged("val/reward")
    assert after - before >= 0.5
    assert "Starting the vLLM engine" in output
    assert f"before training: {before:.3f}" in output
    assert f"steps: {after:.3f}" in output
    assert str(Path("out/model").resolve()) in output and str(Path("out/report.html").resolve()) in output
    assert Path("out/engine-0.log").read_text().splitlines()[-1] not in output and "Warning" not in output
    shutil.rmtree("out")  # 500 MB


def test_gsm8k_with_wandb_offline_logs_a_table_of_completions(model_folder):
    wandb = {"WANDB_ERROR_REPORTING": "false", "WANDB_DATA_DIR": "wandb-data", "WANDB_CACHE_DIR": "wandb-cache"}
    overrides = ["experiment=gsm8k", "logger=wandb", "logger.wandb.offline=true", "callbacks=early_stopping"]
    tiny_run(model_folder, *overrides, env=os.environ | wandb)
    assert len(logged("rewards/math/mean")) == len(logged("val/reward")) == 2
    (file,) = Path("out/wandb").glob("offline-run-*/files/media/table/completions_*.table.json")
    table = json.loads(file.read_text())
    assert {"prompt", "completion", "reward"} <= set(table["columns"])
    assert len(table["data"]) == 16


def test_a_resumed_run_keeps_the_earlier_results_and_no_file_holds_a_key(model_folder):
    overrides = ["callbacks.model_checkpoint.every_n_train_steps=1", "model.model_init_kwargs={token:key-5f0c9a1e}"]
    tiny_run(model_folder, *overrides)
    output = tiny_run(model_folder, *overrides, "ckpt_path=last", "trainer.max_steps=3", "model.learning_rate=1e-3")
    assert (logged("weights/version", "metrics-1.csv"), logged("weights/version")) == ([0, 1], [2])
    assert f"before training: {logged('val/reward', 'metrics-1.csv')[0]:.3f}" in output
    assert "model.learning_rate was 3e-05 in the checkpoint, and is now 0.001." in output
    assert {"model", "model-1", ".hydra", ".hydra-1"} <= set(os.listdir("out"))
    assert "step=3" in os.readlink("out/checkpoints/last.ckpt")
    assert not any(b"key-5f0c9a1e" in file.read_bytes() for file in Path("out").rglob("*") if file.is_file())


def test_a_sweep_on_two_devices_from_the_users_own_config_folder(model_folder):
    Path("mine/experiment").mkdir(parents=True)
    own = {"defaults": ["last_word", "_self_"], "rollout": {"num_generations": 3}}
    own["trainer"] = {"devices": 2, "accelerator": "cpu"}
    Path("mine/experiment/pair.yaml").write_text(f"# @package _global_\n{OmegaConf.to_yaml(own)}")
    command = [COMMAND, "--multirun", "--config-dir", "mine"]
    tiny_run(model_folder, "experiment=pair", "seed=3,4", command=command)
    for job, seed in enumerate((3, 4)):
        folder = Path("out", str(job))
        assert {"metrics.csv", "model", "engine-0.log", "engine-1.log"} <= {file.name for file in folder.iterdir()}
        config = OmegaConf.load(folder / ".hydra/config.yaml")
        assert (config.seed, config.rollout.num_generations) == (seed, 3)
    assert logged("entropy", "0/metrics.csv") != logged("entropy", "1/metrics.csv")


def test_two_devices_share_one_output_folder(model_folder):
    where = ["trainer.devices=2", "trainer.accelerator=cpu", "paths.output_dir=runs/${now:%S-%f}"]
    tiny_run(model_folder, *where, command=[sys.executable, "-m", "lightning_rollout.train"])
    (folder,) = Path("runs").iterdir()
    assert {"metrics.csv", "model", "engine-0.log", "engine-1.log"} <= {file.name for file in folder.iterdir()}


def test_an_engine_that_fails_shows_the_end_of_its_log(model_folder):
    Path("broken").mkdir()
    Path("broken/vllm.py").write_text("print('no driver found')\nimport os\nos._exit(9)")
    status, output = run(
        "experiment=last_word", f"model.name={model_folder}", env=os.environ | {"PYTHONPATH": search_path("broken")}
    )
    assert status == 1 and "Traceback" not in output
    assert "engine-0.log:\nno driver found" in output and "status 9" in output


def test_check_writes_nothing_and_needs_no_weights(model_folder):
    shutil.copytree(model_folder, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    status, output = run("experiment=last_word", "model.name=model", command=[COMMAND, "check"])
    assert status == 0 and output.count("valid") == 1, output
    assert os.listdir() == ["model"]


def test_lora_under_fsdp2_from_torchrun_with_a_late_rank(model_folder):
    Path("late.py").write_text(
        "import os, time\nfrom lightning_rollout.train import main\ntime.sleep(2 * int(os.environ['RANK']))\nmain()"
    )
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "late.py",
    ]
    overrides = ["trainer=fsdp", "model=lora", "callbacks=export", "callbacks.export.every_n_train_steps=1"]
    where = ["trainer.devices=2", "trainer.accelerator=cpu", "paths.output_dir=runs/${run_name:}"]
    tiny_run(model_folder, *overrides, *where, command=[sys.executable, *launcher])
    (folder,) = Path("runs").iterdir()
    for export in ("model", "exports", "exports/step-1"):
        assert {"model.safetensors", "adapter", "tokenizer.json"} <= {file.name for file in (folder / export).iterdir()}


def test_zero_3_from_lightnings_launcher(model_folder):
    strategy = ["trainer=deepspeed", "trainer.strategy._target_=tests.support.strategies.DeepSpeedOnCpu"]
    where = ["trainer.devices=2", "trainer.accelerator=cpu", "rollout.offload=all"]
    tiny_run(model_folder, *strategy, *where, env=os.environ | {"PYTHONPATH": search_path(ROOT)})
    assert max(logged("sampling/sampling_logp_difference/mean")) < 0.05
    assert Path("out/model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.num_generation=4", "Could not override 'rollout.num_generation'"),
        ("+data.batch_size=4", "batch_size"),
        ("data.prompt_key=question", "no column 'question'"),
        ("reward=maths", "Could not find 'reward/maths'"),
        ("model.name=/no/such/model", "could not be loaded"),
        ("ckpt_path=none.ckpt", "no checkpoint"),
    ],
)
def test_a_mistake_is_a_message_and_no_engine_starts(override, message):
    status, output = run("experiment=last_word", override)
    assert status != 0
    assert message in output
    assert "Traceback" not in output
    assert "Starting the" not in output


@pytest.mark.parametrize("option", [option for option in GROUP_OPTIONS if not option.startswith("experiment")])
def test_every_config_builds(option, model_folder, classifier_folder):
    Path("rows.json").write_text(json.dumps(tiny.make_rows(20)))
    required = {
        "algorithm=distill": f"algorithm.teacher={model_folder}",
        "workflow=tools": "rollout.tools=[tests.support.agents:add]",
        "workflow=environment": "rollout.workflow.make=tests.support.episodes:LowWords",
        "workflow=agent": "rollout.workflow.run=tests.support.openai_agent:with_the_openai_client",
        "engine=remote": "engine.urls=[http://127.0.0.1:1]",
        "reward=judge": "rollout.reward_funcs.url=http://127.0.0.1:1",
        "reward=model": f"rollout.reward_funcs.name={classifier_folder}",
    }
    overrides = [option, f"model.name={model_folder}", "data.train=rows.json", *filter(None, [required.get(option)])]
    trainer, _, data, rollout = assemble(settings_of(*overrides), Path())
    assert rollout in trainer.callbacks and data.tables["train"]


def test_the_wheel_holds_the_configs_and_runs_outside_the_checkout(model_folder):
    shutil.copytree(
        ROOT, "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "outputs", "build", "*.egg-info")
    )
    build = "from setuptools.build_meta import build_wheel; build_wheel('../wheel')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    (wheel,) = Path("wheel").glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site")
    assert len(list(Path("site/lightning_rollout/conf").glob("*/*.yaml"))) == len(GROUP_OPTIONS)
    tiny_run(model_folder, env=os.environ | {"PYTHONPATH": search_path(Path("site").resolve())})
    assert Path("out/report.html").exists()
    assert str(Path("site/lightning_rollout/conf").resolve()) in Path("out/.hydra/hydra.yaml").read_text()
