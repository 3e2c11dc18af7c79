"""RL post-training of language models as a PyTorch Lightning plugin."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_rollout.algorithms import PolicyGradient as PolicyGradient
    from lightning_rollout.algorithms import make_algorithm as make_algorithm
    from lightning_rollout.callback import RolloutCallback as RolloutCallback
    from lightning_rollout.callbacks.episodes import SaveEpisodes as SaveEpisodes
    from lightning_rollout.callbacks.export import ExportModel as ExportModel
    from lightning_rollout.data.sampler import Sampler as Sampler
    from lightning_rollout.data.supervised import Supervised as Supervised
    from lightning_rollout.datamodule import RolloutDataModule as RolloutDataModule
    from lightning_rollout.endpoint.agent import Agent as Agent
    from lightning_rollout.endpoint.settings import Endpoint as Endpoint
    from lightning_rollout.engines import TransformersEngine as TransformersEngine
    from lightning_rollout.engines import VLLMEngine as VLLMEngine
    from lightning_rollout.engines.ray.engine import RayEngine as RayEngine
    from lightning_rollout.engines.ray.frozen import RayReference as RayReference
    from lightning_rollout.engines.ray.frozen import RayRewardModel as RayRewardModel
    from lightning_rollout.engines.remote.engine import RemoteEngine as RemoteEngine
    from lightning_rollout.engines.remote.reference import RemoteReference as RemoteReference
    from lightning_rollout.errors import EpisodeOver as EpisodeOver
    from lightning_rollout.module import PolicyModule as PolicyModule
    from lightning_rollout.policy.logprobs import reference_logprobs as reference_logprobs
    from lightning_rollout.policy.logprobs import token_logprobs as token_logprobs
    from lightning_rollout.rewards.judge import Judge as Judge
    from lightning_rollout.rewards.model import RewardModel as RewardModel
    from lightning_rollout.strategies.saving import save_pretrained as save_pretrained
    from lightning_rollout.strategies.sharding import shard_model as shard_model
    from lightning_rollout.training.backward import accumulate_gradients as accumulate_gradients
    from lightning_rollout.workflows.environment import TextArena as TextArena
    from lightning_rollout.workflows.environment import TextEnvironment as TextEnvironment

# Loaded on first use: engine processes and `--help` import this package, and need no Lightning.
_HOMES = {
    "Agent": "endpoint.agent",
    "Endpoint": "endpoint.settings",
    "EpisodeOver": "errors",
    "ExportModel": "callbacks.export",
    "PolicyGradient": "algorithms",
    "Judge": "rewards.judge",
    "RayEngine": "engines.ray.engine",
    "RayReference": "engines.ray.frozen",
    "RayRewardModel": "engines.ray.frozen",
    "RemoteEngine": "engines.remote.engine",
    "RemoteReference": "engines.remote.reference",
    "RewardModel": "rewards.model",
    "Sampler": "data.sampler",
    "SaveEpisodes": "callbacks.episodes",
    "PolicyModule": "module",
    "RolloutCallback": "callback",
    "RolloutDataModule": "datamodule",
    "Supervised": "data.supervised",
    "TextArena": "workflows.environment",
    "TextEnvironment": "workflows.environment",
    "TransformersEngine": "engines",
    "VLLMEngine": "engines",
    "accumulate_gradients": "training.backward",
    "make_algorithm": "algorithms",
    "reference_logprobs": "policy.logprobs",
    "save_pretrained": "strategies.saving",
    "shard_model": "strategies.sharding",
    "token_logprobs": "policy.logprobs",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
