"""Sends weights to stock servers through their own NCCL routes."""

import socket
import threading
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any
from urllib.parse import urlsplit

from lightning_rollout.engines.remote.server import Server
from lightning_rollout.engines.services import RunContext
from lightning_rollout.utils.http_client import CONTROL_SECONDS
from lightning_rollout.weights.broadcast import address_towards
from lightning_rollout.weights.filling import Buckets

Servers = tuple[Server, ...]


class NcclGroups:
    """A server is in one group at a time, which is kept for as long as the same servers load together."""

    def __init__(self, context: RunContext, seconds: float) -> None:
        self._seconds = seconds  # for one load
        self._device, self._run = context.device, context.loop.submit
        self._senders: dict[Servers, Any] = {}

    def send(self, servers: Servers, buckets: Buckets) -> list[Future[None]]:
        """Returns each server's end of the load."""
        names, shapes, dtypes = zip(*buckets.contents, strict=True)
        dtype_names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
        update = {"update_info": {"names": names, "shapes": shapes, "dtype_names": dtype_names}}
        steps: Any = (("/start_weight_update", {}), ("/update_weights", update), ("/finish_weight_update", {}))
        sender = self._senders.get(servers) or self._form(servers)
        loads = [self._run(server.load(*steps)) for server in servers]
        threading.Thread(target=self._watch, args=(servers, loads), name="nccl-watchdog", daemon=True).start()
        sender.send(buckets)
        return loads

    def close(self) -> None:
        while self._senders:
            self._senders.popitem()[1].close()

    def _watch(self, servers: Servers, loads: list[Future[None]]) -> None:
        """A broadcast would wait for ever for a server that has refused it, unless its group is ended."""
        done, waiting = wait(loads, self._seconds, FIRST_EXCEPTION)
        if waiting or any(one.cancelled() or one.exception() for one in done):
            sender = self._senders.pop(servers, None)
            for one in waiting:
                one.cancel()
            if sender:
                sender.close()

    def _form(self, servers: Servers) -> Any:
        from lightning_rollout.engines.vllm.nccl_sender import NcclSender

        for group in list(self._senders):
            if {one.client for one in group} & {one.client for one in servers}:
                self._senders.pop(group).close()
        host = address_towards(str(urlsplit(servers[0].client.url).hostname))
        with socket.create_server((host, 0)) as free:
            meeting = {"master_address": host, "master_port": free.getsockname()[1]}
        meeting["world_size"], joined, offset = 1 + sum(one.config["world_size"] for one in servers), [], 1
        for server in servers:
            self._run(server.client.call("/shutdown_weight_transfer_engine", {}, CONTROL_SECONDS)).result()
            body = {"init_info": meeting | {"rank_offset": offset, "packed": False}}
            joined.append(self._run(server.client.call("/init_weight_transfer_engine", body, self._seconds)))
            offset += server.config["world_size"]
        sender = self._senders[servers] = NcclSender(meeting, self._device)
        for one in joined:
            one.result()
        return sender
