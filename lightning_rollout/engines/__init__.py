"""Engines generate token ids in a process of their own."""

from typing import Any

from lightning_rollout.engines.backend import BaseBackend, draw_token
from lightning_rollout.engines.choice import make_colocated_engine
from lightning_rollout.engines.colocated import ColocatedEngine
from lightning_rollout.engines.engine import Engine
from lightning_rollout.engines.protocols import BackendFactory
from lightning_rollout.engines.ray.engine import RayEngine
from lightning_rollout.engines.spec import ModelSpec, Result
from lightning_rollout.engines.transformers.engine import TransformersEngine
from lightning_rollout.engines.vllm.engine import VLLMEngine
from lightning_rollout.errors import InputError

__all__ = [
    "BaseBackend",
    "ColocatedEngine",
    "Engine",
    "ModelSpec",
    "Result",
    "TransformersEngine",
    "VLLMEngine",
    "draw_token",
    "make_engine",
]


def make_engine(name: str | BackendFactory | Engine, **options: Any) -> Engine:
    """Makes the engine that a name or a backend class stands for.

    Args:
        name: "auto", "vllm", "transformers", "ray", or a subclass of `BaseBackend` or a `partial` of one. An engine
            is returned as it is.
        options: The engine's arguments.

    Example::

        engine = make_engine("auto", dtype="bfloat16")
    """
    if isinstance(name, Engine):
        if options:
            raise InputError(f"Give {sorted(options)} to the {name.name} engine itself, when you make it.")
        return name
    if name == "ray":
        return RayEngine(**options)
    engine = make_colocated_engine(name, options)
    if engine is None:
        raise InputError(
            "`engine` must be 'auto', 'vllm', 'transformers', 'ray', a subclass of BaseBackend "
            f"or an engine such as RemoteEngine(urls), not {name!r}."
        )
    return engine
