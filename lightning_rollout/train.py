"""The `lightning-rollout` command. Torch is imported only once Hydra has accepted the overrides."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from lightning_rollout.cli.launch import run_name
from lightning_rollout.errors import InputError

OmegaConf.register_new_resolver("run_name", cache(run_name), replace=True)


def build(node: dict[str, Any], **objects: Any) -> Any:
    """`objects` go to the target untouched: Hydra would turn a dataclass among them into a config."""
    try:
        factory = instantiate(node, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise InputError(str(error.__cause__ or error)) from error
    try:
        return factory(**objects)
    except TypeError as error:
        raise InputError(f"{node['_target_']}: {error}") from error


def train(settings: dict[str, Any], output_dir: Path) -> None:
    from lightning.pytorch import seed_everything

    from lightning_rollout.cli.run import MetricsFile, ValidateAtEnd, fastest_precision, summary

    ckpt_path = settings["ckpt_path"]
    if ckpt_path not in (None, "last") and "://" not in ckpt_path and not Path(ckpt_path).exists():
        raise InputError(f"There is no checkpoint {Path(ckpt_path).absolute()}.")
    if settings["trainer"]["precision"] == "auto":
        settings["trainer"]["precision"] = fastest_precision(settings["trainer"]["accelerator"])
    seed_everything(settings["seed"], verbose=False)
    rollout = build(settings["rollout"], engine=build(settings["engine"]))
    data = build(settings["data"])
    callbacks, loggers = (
        [build(node) for node in settings[group].values() if node] for group in ("callbacks", "logger")
    )
    trainer = build(
        settings["trainer"],
        callbacks=[rollout, ValidateAtEnd(), *callbacks],
        logger=[MetricsFile(output_dir), *loggers],
        default_root_dir=output_dir,
    )
    name = settings["model"].pop("name")
    model = build(settings["model"], model=name, algorithm=build(settings["algorithm"]))
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    model.save_pretrained(output_dir / "model")
    if trainer.is_global_zero:
        print(summary(trainer, rollout.initial_validation, output_dir))


@hydra.main(config_path=str(Path(__file__).with_name("conf")), config_name="train", version_base="1.3")
def main(config: DictConfig) -> None:
    try:
        settings: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        train(settings, Path(HydraConfig.get().runtime.output_dir))
    except InputError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
