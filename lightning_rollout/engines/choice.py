"""The engine that runs a backend, given the backend's name or class."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import cloudpickle

from lightning_rollout.engines.backend import BaseBackend
from lightning_rollout.engines.colocated import ColocatedEngine
from lightning_rollout.engines.transformers.engine import TransformersEngine
from lightning_rollout.engines.vllm.engine import VLLMEngine
from lightning_rollout.errors import InputError


def make_colocated_engine(backend: Any, options: dict[str, Any]) -> ColocatedEngine | None:
    """None if `backend` is neither the name nor the class of one."""
    if backend == "auto":  # working or not: a fallback would hide a broken install
        backend = "vllm" if find_spec("vllm") else "transformers"
    if backend == "vllm":
        return VLLMEngine(**options)
    if backend == "transformers":
        return TransformersEngine(**options)
    backend_class = backend.func if isinstance(backend, partial) else backend
    if not (isinstance(backend_class, type) and issubclass(backend_class, BaseBackend)):
        return None
    _check_backend(backend, backend_class)
    engine = ColocatedEngine(backend, **options)
    engine.name = backend_class.__name__
    return engine


def _check_backend(backend: Any, backend_class: type[BaseBackend]) -> None:
    """Here, since the engine's process would fail only after the model has been loaded."""
    name = backend_class.__name__
    if backend_class.load is BaseBackend.load:
        raise InputError(f"The backend {name} needs a `load` method, to take the trainer's weights.")
    if backend_class.sample is BaseBackend.sample and backend_class.generate is BaseBackend.generate:
        raise InputError(f"The backend {name} needs a `sample` or a `generate` method.")
    try:
        cloudpickle.dumps(backend)
    except Exception as error:
        raise InputError(f"The backend {name} cannot be sent to the engine's process: {error}") from error
