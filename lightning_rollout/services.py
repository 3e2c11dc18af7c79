"""Parts of a run that live elsewhere, and so must be started and closed with it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_rollout.records import Completion, Sampling
from lightning_rollout.utils.background import BackgroundLoop


@dataclass(frozen=True)
class RunContext:
    """Where the trainer is."""

    device: torch.device
    devices: list[torch.device]  # of all its ranks on this machine
    loop: BackgroundLoop
    log_dir: Path | None
    tokenizer: Any

    def log_path(self, name: str) -> Path | None:
        return None if self.log_dir is None else self.log_dir / name


class Service(ABC):
    """On each rank that collects episodes."""

    @abstractmethod
    def start(self, context: RunContext) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Also after a start that failed."""


class ReferenceService(Service):
    """A reference or a teacher that scores tokens while they are collected."""

    def check(self, sampling: Sampling, tokenizer: Any) -> None:
        """Raises if it cannot score this run's tokens."""

    @abstractmethod
    async def logprobs(self, turn: Completion, sampling: Sampling) -> list[float]: ...
