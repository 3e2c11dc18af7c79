"""Sends weights to stock servers through their own NCCL routes."""

import socket
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from lightning_rollout.engines.protocols import WeightTransport
from lightning_rollout.engines.remote.replica import RemoteReplica, load_outcomes
from lightning_rollout.engines.transfer import Transfer
from lightning_rollout.engines.vllm.names import VLLMNames
from lightning_rollout.errors import EngineError
from lightning_rollout.services import RunContext
from lightning_rollout.utils.http_client import CONTROL_SECONDS
from lightning_rollout.weights.broadcast import address_towards
from lightning_rollout.weights.filling import Buckets

if TYPE_CHECKING:
    from lightning_rollout.engines.vllm.nccl_sender import NcclSender

Servers = tuple[RemoteReplica, ...]


class NcclTransport(WeightTransport[RemoteReplica]):
    """A server is in one group at a time, which is kept for as long as the same servers load together."""

    def __init__(self, context: RunContext, names: VLLMNames, seconds: float) -> None:
        self._names = names
        self._device = context.device
        self._loop = context.loop
        self._seconds = seconds  # for one load
        self._senders: dict[Servers, NcclSender] = {}

    def send(self, receivers: Sequence[RemoteReplica], transfer: Transfer) -> Sequence[BaseException | None]:
        buckets = transfer.buckets
        try:
            loads = self._broadcast(tuple(receivers), buckets)
        except RuntimeError as error:
            return [EngineError(f"The weights could not be broadcast: {error}")] * len(receivers)
        return load_outcomes(loads, self._seconds)

    def close(self) -> None:
        while self._senders:
            _, sender = self._senders.popitem()
            sender.close()

    def _broadcast(self, servers: Servers, buckets: Buckets) -> list[Future[None]]:
        """Returns each server's end of the load."""
        names, shapes, dtypes = zip(*self._names.contents(buckets.contents), strict=True)
        dtype_names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
        update = {"update_info": {"names": names, "shapes": shapes, "dtype_names": dtype_names}}
        calls = {"/start_weight_update": {}, "/update_weights": update, "/finish_weight_update": {}}
        sender = self._senders.get(servers) or self._form_group(servers)
        loads = [self._loop.submit(server.load(calls)) for server in servers]
        threading.Thread(target=self._watch, args=(servers, loads), name="nccl-watchdog", daemon=True).start()
        sender.send(self._names.convert(buckets.whole_weights(self._device)))
        return loads

    def _watch(self, servers: Servers, loads: list[Future[None]]) -> None:
        """A broadcast would wait for ever for a server that has refused it, unless its group is ended."""
        done, waiting = wait(loads, self._seconds, FIRST_EXCEPTION)
        if waiting or any(load.cancelled() or load.exception() for load in done):
            sender = self._senders.pop(servers, None)
            for load in waiting:
                load.cancel()
            if sender:
                sender.close()

    def _form_group(self, servers: Servers) -> "NcclSender":
        from lightning_rollout.engines.vllm.nccl_sender import NcclSender  # which imports vLLM

        clients = {server.client for server in servers}
        for group in list(self._senders):
            if any(server.client in clients for server in group):
                self._senders.pop(group).close()
        meeting = _meeting_point(servers)
        joins = []
        first_rank = 1
        for server in servers:
            self._loop.submit(server.client.call("/shutdown_weight_transfer_engine", {}, CONTROL_SECONDS)).result()
            body = {"init_info": meeting | {"rank_offset": first_rank, "packed": False}}
            joins.append(self._loop.submit(server.client.call("/init_weight_transfer_engine", body, self._seconds)))
            first_rank += server.workers
        sender = NcclSender(meeting, self._device)
        self._senders[servers] = sender
        for join in joins:
            join.result()
        return sender


def _meeting_point(servers: Servers) -> dict[str, Any]:
    host = address_towards(str(urlsplit(servers[0].client.url).hostname))
    with socket.create_server((host, 0)) as free:
        port = free.getsockname()[1]
    return {"master_address": host, "master_port": port, "world_size": 1 + sum(server.workers for server in servers)}
