"""A reward model or a reference on a Ray actor, which scores while generation goes on."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from typing_extensions import override

from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.engines.ray.connection import Cluster
from lightning_rollout.errors import EngineError, InputError, require_positive
from lightning_rollout.policy import prepare
from lightning_rollout.policy.loading import ModelSource, check_vocabulary
from lightning_rollout.policy.logprobs import token_logprobs, uses_trees
from lightning_rollout.records import Completion, Sampling
from lightning_rollout.rewards.model import RewardModel
from lightning_rollout.services import ReferenceService, RunContext, Service

_MAX_TOKENS = 8192  # of one pass


class _Holder:
    def __init__(self, make: Callable[[torch.device], Any], device_type: str) -> None:
        self._function = make(torch.device(device_type))

    def ready(self) -> None:
        pass

    def call(self, *args: Any) -> Any:
        return self._function(*args)


class _OnRay(Service):
    def __init__(self, make: Callable[[torch.device], Any], address: str | None, gpus: float, timeout: float) -> None:
        require_positive("timeout", timeout)
        self._make = make
        self._address = address
        self._gpus = gpus
        self._timeout = timeout
        self._cluster: Cluster | None = None
        self._actor: Any = None

    @override
    def start(self, context: RunContext) -> None:
        cluster = self._cluster = Cluster(self._address, context)
        gpus = self._gpus if context.device.type == "cuda" else 0
        cluster.require_gpus(gpus)
        # It has no state, so Ray can start it again and repeat its calls.
        actor = cluster.ray.remote(num_cpus=0, num_gpus=gpus, max_restarts=3, max_task_retries=3)(_Holder)
        self._actor = actor.remote(self._make, "cuda" if gpus else "cpu")
        try:
            cluster.ray.get(self._actor.ready.remote(), timeout=self._timeout)
        except cluster.ray.exceptions.GetTimeoutError:
            raise EngineError(
                f"A frozen model had not started on Ray after its `timeout`, {self._timeout} s. "
                f"It needs {gpus:g} GPUs, and Ray has {cluster.ray.available_resources().get('GPU', 0):g} free."
            ) from None
        except cluster.ray.exceptions.RayError as error:
            raise EngineError(f"A frozen model could not start on Ray: {error}") from None

    @override
    def close(self) -> None:
        if self._cluster:
            if self._actor:
                self._cluster.ray.kill(self._actor)
            self._cluster.close()
        self._cluster = None
        self._actor = None


class RayRewardModel(_OnRay):
    """A `RewardModel` on a Ray actor.

    Args:
        name: A hub name or a folder.
        address: Of a Ray cluster, as for `RayEngine`.
        gpus: How many the actor takes. It may be a fraction.
        timeout: Seconds for the actor to start.
        options: Those of `RewardModel`.

    Example::

        RolloutCallback(RayRewardModel("path/to/classifier", gpus=0.5))
    """

    reads_conversation = True
    max_calls = 2  # the actor takes one at a time, and waiting for it must not count towards `reward_timeout`

    def __init__(
        self,
        name: str | os.PathLike[str],
        address: str | None = None,
        gpus: float = 1,
        timeout: float = 1800.0,
        **options: Any,
    ) -> None:
        model = RewardModel(_anywhere(name), **options)
        self.__name__ = model.__name__
        super().__init__(partial(_placed, model), address, gpus, timeout)

    async def __call__(self, prompts: list[Any], completions: list[Any], tools: list[Any] | None = None) -> list[float]:
        return list(await self._actor.call.remote(prompts, completions, tools))


class RayReference(_OnRay, ReferenceService):
    """An algorithm's `reference` or `teacher` on a Ray actor.

    Args:
        name: A hub name or a folder.
        address: Of a Ray cluster, as for `RayEngine`.
        gpus: How many the actor takes. It may be a fraction.
        timeout: Seconds for the actor to start, and for each answer.

    Example::

        make_algorithm("grpo", beta=0.04, reference=RayReference("Qwen/Qwen2.5-0.5B-Instruct"))
    """

    def __init__(
        self, name: str | os.PathLike[str], address: str | None = None, gpus: float = 1, timeout: float = 1800.0
    ) -> None:
        self._name = _anywhere(name)
        super().__init__(partial(_Scorer, self._name), address, gpus, timeout)
        self._batch: tuple[list[Completion], asyncio.Future[Any]] | None = None

    @override
    def start(self, context: RunContext) -> None:
        self._slots = asyncio.Semaphore(2)  # the actor takes one call at a time, and waiting for it must not count
        super().start(context)

    @override
    def check(self, sampling: Sampling, tokenizer: Any) -> None:
        check_vocabulary(self._name, tokenizer)

    @override
    async def logprobs(self, turn: Completion, sampling: Sampling) -> list[float]:
        """Calls from one turn of the event loop go together, so a group's prompt runs once."""
        if turn.images:
            raise InputError("A reference on Ray cannot be sent images.")
        if self._batch is None:
            self._batch = [], asyncio.ensure_future(self._send(sampling))
        turns, sent = self._batch
        place = len(turns)
        turns.append(turn)
        scored = await asyncio.shield(sent)
        return list(scored[place])

    async def _send(self, sampling: Sampling) -> Any:
        assert self._batch is not None
        turns, _ = self._batch
        self._batch = None
        try:
            async with self._slots, asyncio.timeout(self._timeout):
                return await self._actor.call.remote(turns, sampling)
        except TimeoutError:
            raise EngineError(f"The reference on Ray was silent for its `timeout`, {self._timeout} s.") from None


class _Scorer:
    def __init__(self, name: str, device: torch.device) -> None:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self._model = ModelSource(name).load_frozen(False, dtype).to(device)
        self._device = device
        prepare.check_head(self._model, device)
        prepare.enable_trees(self._model, device)

    @torch.no_grad()
    def __call__(self, turns: list[Completion], sampling: Sampling) -> list[list[float]]:
        samples = [Sample([replace(turn, routed_experts=None)], 0.0, number=place) for place, turn in enumerate(turns)]
        found: dict[int, list[float]] = {}
        for batch in pack(samples, sampling, 0.0, _MAX_TOKENS, not uses_trees(self._model)):
            parts = token_logprobs(self._model, batch.to(self._device)).split(batch.sample_index.bincount().tolist())
            found |= {number: part.tolist() for number, part in zip(batch.sample_ids.tolist(), parts, strict=True)}
        return [found[place] for place in range(len(turns))]


def _placed(model: RewardModel, device: torch.device) -> RewardModel:
    model.model.to(device)
    return model


def _anywhere(name: str | os.PathLike[str]) -> str:
    """An actor has another working folder."""
    return os.path.abspath(name) if os.path.isdir(name) else os.fspath(name)
