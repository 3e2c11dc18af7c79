"""What crosses the socket of an engine's process.

The trainer sends lists of calls. Each reply is a call's id, its result, and None or the words of its failure.
"""

import pickle
from collections.abc import Callable
from typing import Any

from lightning_rollout.engines.protocols import Backend
from lightning_rollout.engines.spec import ModelSpec

# An id, `build_backend` or a method of `Backend`, and its arguments.
Call = tuple[int, Callable[..., Any], tuple[Any, ...], dict[str, Any]]
PROGRESS = 0  # a reply's mark, in place of a failure, that the call goes on


def build_backend(pickled_factory: bytes, spec: ModelSpec) -> Backend:
    """The first call. It unpickles the factory itself, so that an import that fails is this call's failure."""
    return pickle.loads(pickled_factory)(spec)
