"""The `lightning-rollout` command. Torch is imported only once Hydra has accepted the overrides."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig, MissingMandatoryValue, OmegaConf

from lightning_rollout.cli.launch import run_name, with_demo
from lightning_rollout.errors import InputError, RolloutError, with_notes
from lightning_rollout.utils.disk import naming_full_disk, set_aside
from lightning_rollout.utils.redaction import move_secrets, without_secrets

OmegaConf.register_new_resolver("run_name", run_name, replace=True)
OmegaConf.register_new_resolver("if_set", lambda value, then, otherwise: then if value else otherwise, replace=True)


def build(node: dict[str, Any], **objects: Any) -> Any:
    """Instantiates a config node, with `objects` as further arguments.

    Those go to the target untouched, since Hydra would turn a dataclass among them into a config.
    """
    try:
        factory = instantiate(node, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise InputError(str(error.__cause__ or error)) from error
    try:
        return factory(**objects)
    except TypeError as error:
        raise InputError(f"{node['_target_']}: {error}") from error


def assemble(settings: dict[str, Any], output_dir: Path) -> tuple[Any, Any, Any, Any]:
    """Builds the Trainer, the module, the DataModule and the callback from a resolved config."""
    from lightning.pytorch import seed_everything

    from lightning_rollout.cli.run import MetricsFile, ValidateAtEnd, fastest_precision

    ckpt_path = settings["ckpt_path"]
    if ckpt_path not in (None, "last") and "://" not in ckpt_path and not Path(ckpt_path).exists():
        raise InputError(f"There is no checkpoint {Path(ckpt_path).absolute()}.")
    if settings["trainer"]["precision"] == "auto":
        settings["trainer"]["precision"] = fastest_precision(settings["trainer"]["accelerator"])
    seed_everything(settings["seed"], verbose=False)
    rollout = build(settings["rollout"], engine=build(settings["engine"]))
    data = build(settings["data"])
    callbacks = [build(node) for node in settings["callbacks"].values() if node]
    loggers = [build(node) for node in settings["logger"].values() if node]
    trainer = build(
        settings["trainer"],
        callbacks=[rollout, ValidateAtEnd(), *callbacks],
        logger=[MetricsFile(output_dir), *loggers],
        default_root_dir=output_dir,
    )
    name = settings["model"].pop("name")
    model = build(settings["model"], model=name, algorithm=build(settings["algorithm"]))
    return trainer, model, data, rollout


def train(settings: dict[str, Any], output_dir: Path, on_claim: Callable[[], None] = lambda: None) -> None:
    """Trains as a resolved config says, and saves the model. The first rank calls `on_claim` once it has the folder."""
    from lightning_rollout.cli.folder import checkpoint_to_resume, claimed
    from lightning_rollout.cli.run import summary

    trainer, model, data, rollout = assemble(settings, output_dir)
    checkpoints = getattr(trainer.checkpoint_callback, "dirpath", None)
    with claimed(output_dir) if trainer.is_global_zero else nullcontext():
        # Each rank checks the folder itself. That is safe, since none writes a result before all have met in `fit`.
        ckpt_path = checkpoint_to_resume(settings["ckpt_path"], output_dir, checkpoints)
        if trainer.is_global_zero:
            on_claim()
        trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
        if trainer.is_global_zero:
            set_aside(output_dir / "model")  # from before a resume
        trainer.strategy.barrier()
        model.save_pretrained(output_dir / "model")
    if trainer.is_global_zero:
        print(summary(trainer, rollout.initial_validation, output_dir))


def _save_config(config: DictConfig, job: Any, folder: Path) -> None:
    """Writes the files that Hydra would, without secrets. It is called only once the folder is this run's."""
    set_aside(folder)
    folder.mkdir()
    parts = {
        "config": config,
        "hydra": OmegaConf.create({"hydra": OmegaConf.to_container(job)}),
        "overrides": job.overrides.task,
    }
    for name, part in parts.items():
        (folder / f"{name}.yaml").write_text(OmegaConf.to_yaml(without_secrets(OmegaConf.to_container(part))))


def _resolve(config: DictConfig) -> Any:
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue:
        missing = " and ".join(f"`{key}`" for key in sorted(OmegaConf.missing_keys(config)))
        raise InputError(f"Set {missing}, or choose an `experiment` that does.") from None


def _check(settings: dict[str, Any], output_dir: Path) -> None:
    from lightning_rollout.cli.check import check

    trainer, model, data, rollout = assemble(settings, output_dir)
    check(trainer, model, data, rollout)


def _run_apart(job: Any) -> None:
    """Runs a sweep's job in its own process, since Lightning starts further ranks by repeating the command line."""
    folders = [f"--config-dir={one.path}" for one in job.runtime.config_sources if one.provider == "command-line"]
    own = [one for one in job.overrides.task if not one.startswith("paths.output_dir=")]
    print(f"\nJob {job.job.num}: {' '.join(own)}", flush=True)
    where = f"paths.output_dir={json.dumps(job.runtime.output_dir, ensure_ascii=False)}"
    process = subprocess.Popen([sys.executable, "-m", "lightning_rollout.train", *folders, *own, where])
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda received, _: process.send_signal(received))
    if status := process.wait():
        sys.exit(status)


def _dispatch(name: str, config: DictConfig) -> None:
    job = HydraConfig.get()
    if job.mode == RunMode.MULTIRUN and name == "train":
        return _run_apart(job)
    try:
        settings = _resolve(config)
        from lightning_rollout.cli.run import calm_console

        calm_console()
        output_dir = Path(job.runtime.output_dir)
        with naming_full_disk(output_dir):
            if name == "check":
                _check(settings, output_dir)
            else:
                train(settings, output_dir, partial(_save_config, config, job, output_dir / ".hydra"))
    except RolloutError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(f"Error: {with_notes(error)}")


def main() -> None:
    """Runs `lightning-rollout [check] [overrides]`."""
    name = sys.argv.pop(1) if sys.argv[1:2] == ["check"] else "train"
    # Secrets leave the arguments, which Hydra, loggers and the list of processes all show.
    sys.argv[1:] = [move_secrets(argument, os.environ) for argument in with_demo(sys.argv[1:])]

    @hydra.main(config_path=str(Path(__file__).with_name("conf")), config_name=name, version_base="1.3")
    def run(config: DictConfig) -> None:
        _dispatch(name, config)

    run()


if __name__ == "__main__":
    main()
