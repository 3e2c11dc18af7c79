"""Broadcasts weights to engines on Ray: by NCCL, or gloo on a CPU."""

import time
from collections.abc import Sequence

import torch

from lightning_rollout.engines.protocols import Backend, WeightTransport
from lightning_rollout.engines.ray.calls import Answers, call_backend
from lightning_rollout.engines.ray.replica import BroadcastGroup, RayReplica
from lightning_rollout.engines.transfer import Transfer
from lightning_rollout.errors import EngineError
from lightning_rollout.weights.broadcast import Channel


class BroadcastTransport(WeightTransport[RayReplica]):
    """A replica is in one group at a time, which is kept for as long as the same replicas load together."""

    def __init__(self, answers: Answers, address: str, device: torch.device, workers: int, seconds: float) -> None:
        self._answers = answers
        self._address = address  # this machine's, in the cluster
        self._device = device
        self._workers = workers  # of each replica
        self._seconds = seconds  # for one broadcast

    def send(self, receivers: Sequence[RayReplica], transfer: Transfer) -> Sequence[BaseException | None]:
        buckets = transfer.buckets
        loads = []
        failure = None
        try:
            channel = self._channel(tuple(receivers))
            loads = [call_backend(replica.actors[0], Backend.load_weights, transfer.load) for replica in receivers]
            with channel.hanging_up_on_error():
                channel.send(buckets)
        except RuntimeError as error:
            failure = EngineError(f"The weights could not be broadcast: {error}")
        if not loads:
            return [failure] * len(receivers)
        deadline = time.monotonic() + 2 * self._seconds
        outcomes = []
        for load in loads:
            try:
                self._answers.get(load, deadline)
                outcomes.append(failure)
            except EngineError as error:  # which knows more of why
                outcomes.append(error)
        return outcomes

    def close(self) -> None:
        """Each group ends with the first of its replicas."""

    def _channel(self, replicas: tuple[RayReplica, ...]) -> Channel:
        group = replicas[0].group
        if group and group.replicas == replicas and all(replica.group is group for replica in replicas):
            return group.channel
        for replica in replicas:
            if replica.group:
                replica.group.close()
        return self._form_group(replicas).channel

    def _form_group(self, replicas: tuple[RayReplica, ...]) -> BroadcastGroup:
        address = self._address
        seconds = self._seconds
        store = Channel.meeting_point(address, seconds)
        size = 1 + self._workers * len(replicas)
        joins = []
        for place, replica in enumerate(replicas):
            first_rank = 1 + self._workers * place
            joins.append(call_backend(replica.actors[0], Backend.join, address, store.port, first_rank, size, seconds))
        group = BroadcastGroup(Channel(store, 0, size, seconds, self._device), replicas)
        for replica, join in zip(replicas, joins, strict=True):
            self._answers.get(join, time.monotonic() + seconds)
            replica.group = group
        return group
