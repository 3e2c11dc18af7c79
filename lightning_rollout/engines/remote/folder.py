"""Sends weights to stock servers through a folder that all of them see."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lightning_rollout.engines.protocols import WeightTransport
from lightning_rollout.engines.remote.replica import RemoteReplica, load_outcomes
from lightning_rollout.engines.transfer import Transfer
from lightning_rollout.engines.vllm.names import VLLMNames
from lightning_rollout.utils.background import BackgroundLoop
from lightning_rollout.weights.files import write_weights


class FolderTransport(WeightTransport[RemoteReplica]):
    def __init__(self, folder: Path, names: VLLMNames, loop: BackgroundLoop, seconds: float) -> None:
        self._folder = folder
        self._names = names
        self._loop = loop
        self._seconds = seconds  # for one load

    def send(self, receivers: Sequence[RemoteReplica], transfer: Transfer) -> Sequence[BaseException | None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        # A new path each time, since network file systems may show a changed file late.
        folder = Path(tempfile.mkdtemp(prefix="weights-", dir=self._folder))
        try:
            folder.chmod(self._folder.stat().st_mode)
            weights = transfer.buckets.whole_weights(torch.device("cpu"))
            if any(server.unties_head for server in receivers):
                weights = _under_both_names(weights, transfer.export.tied_names)
            write_weights(self._names.convert(weights), folder)
            for file in folder.iterdir():
                file.chmod(0o644)  # the folder decides who can read it
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            loads = [self._loop.submit(server.load({"/collective_rpc": reload})) for server in receivers]
            return load_outcomes(loads, self._seconds)
        finally:
            shutil.rmtree(folder)

    def close(self) -> None:
        """Nothing stays in the folder between syncs."""


def _under_both_names(weights: Iterable[tuple[str, Tensor]], tied: dict[str, str]) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        yield name, weight
        if name in tied:
            yield tied[name], weight.clone()
