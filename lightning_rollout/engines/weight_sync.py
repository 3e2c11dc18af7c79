"""Brings a colocated engine's weights up to date, through staging buffers that both processes map."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import nn

from lightning_rollout.engines.process.client import EngineProcess
from lightning_rollout.engines.protocols import Backend, WeightTransport
from lightning_rollout.engines.transfer import Transfer, transfers
from lightning_rollout.weights.export import Adapter, Export
from lightning_rollout.weights.shards import Shard
from lightning_rollout.weights.staging import WeightSender


class StagingTransport(WeightTransport[EngineProcess]):
    """From one rank to the worker on its device, by CUDA IPC or shared memory.

    Only the rank that owns the engine's process has a receiver. It hears why a load failed, whichever worker hung up.
    """

    def __init__(self, address: str, device: torch.device, buffer_bytes: int) -> None:
        self._sender = WeightSender(address, device, buffer_bytes)

    def send(self, receivers: Sequence[EngineProcess], transfer: Transfer) -> Sequence[BaseException | None]:
        loads = [process.submit(Backend.load_weights, transfer.load) for process in receivers]
        with suppress(EOFError, ConnectionError):
            self._sender.send(_noting_progress(transfer.shards, receivers), transfer.export.layout.group)
        return [load.exception() for load in loads]

    def close(self) -> None:
        self._sender.close()


def _noting_progress(shards: Iterable[Shard], processes: Sequence[EngineProcess]) -> Iterator[Shard]:
    """An engine that keeps emptying buffers is not hung, however long the load takes."""
    for shard in shards:
        for process in processes:
            process.silence.reset()
        yield shard


class WeightSync:
    """Sends a frozen base only once to an engine that serves its adapter, and otherwise all weights every time."""

    def __init__(self, address: str, device: torch.device, dtype: torch.dtype, buffer_bytes: int) -> None:
        self.adapter: Adapter | None = None  # that the backend can serve
        self._device = device
        self._dtype = dtype
        self._buffer_bytes = buffer_bytes
        self._transport = StagingTransport(address, device, buffer_bytes)
        self._base_of: weakref.ref[nn.Module] | None = None  # the model whose frozen base the engine holds

    @property
    def has_base(self) -> bool:
        return self._base_of is not None

    def forget_base(self) -> None:
        self._base_of = None

    def send(self, model: nn.Module, process: EngineProcess | None) -> None:
        """`process` is None on the ranks that do not own it."""
        export = Export(model, self._device)
        served = self.adapter is not None and export.adapter == self.adapter
        send_base = self._base_of is None or self._base_of() is not model
        failures: list[BaseException] = []
        for transfer in transfers(export, self._dtype, self._buffer_bytes, served, send_base):
            outcomes = self._transport.send([process] if process else [], transfer)
            failures += [failure for failure in outcomes if failure]
        if failures:  # only now, because the other ranks need this one's shards for every transfer
            raise failures[0]
        self._base_of = weakref.ref(model) if served else None

    def close(self) -> None:
        self._transport.close()
