"""The command's settings, for tests that need no other process."""

from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

import lightning_rollout.train  # noqa: F401 (for its resolver)
from lightning_rollout.cli.launch import with_demo
from tests.support.paths import ROOT

CONF = ROOT / "conf"


def settings_of(*overrides):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = compose("train", with_demo(list(overrides)), return_hydra_config=True)
    config.hydra.runtime.output_dir = "."
    HydraConfig.instance().set_config(config)
    try:
        own = OmegaConf.masked_copy(config, [key for key in config if key != "hydra"])
        return OmegaConf.to_container(own, resolve=True)
    finally:
        HydraConfig.instance().cfg = None
