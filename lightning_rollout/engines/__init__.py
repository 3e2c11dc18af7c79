"""Engines generate token ids in a process of their own."""

from importlib.util import find_spec
from typing import Any

from lightning_rollout.engines.base import Engine
from lightning_rollout.engines.transformers.engine import TransformersEngine
from lightning_rollout.engines.vllm.engine import VLLMEngine
from lightning_rollout.errors import InputError

__all__ = ["Engine", "TransformersEngine", "VLLMEngine", "make_engine"]


def make_engine(name: str, **options: Any) -> Engine:
    """The automatic choice is vLLM wherever it is installed, working or not: a fallback would hide a broken install."""
    if name == "auto":
        name = "vllm" if find_spec("vllm") else "transformers"
    if name == "vllm":
        return VLLMEngine(**options)
    if name == "transformers":
        return TransformersEngine(**options)
    raise InputError(
        f"`engine` must be 'auto', 'vllm', 'transformers', 'ray' or an engine such as RemoteEngine(urls), not {name!r}."
    )
