"""Servers that fall silent or refuse."""

import socket
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import torch

from lightning_rollout import RemoteReference, make_algorithm
from lightning_rollout.engines.remote.nccl import NcclTransport
from lightning_rollout.engines.remote.replica import RemoteReplica
from lightning_rollout.engines.transfer import transfers
from lightning_rollout.engines.vllm.names import VLLMNames
from lightning_rollout.errors import EngineError
from lightning_rollout.services import RunContext
from lightning_rollout.utils.background import BackgroundLoop
from lightning_rollout.utils.http_client import HttpClient
from lightning_rollout.weights.architecture import architecture
from lightning_rollout.weights.export import Export
from tests import tiny
from tests.runs import fit, make_module


def test_a_silent_reference_is_an_error(transformers_engine):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        reference = RemoteReference(f"http://127.0.0.1:{silent.getsockname()[1]}", "any", timeout=0.2)
        with pytest.raises(EngineError, match="was silent for its `timeout`"):
            fit(transformers_engine, make_module(algorithm=make_algorithm("grpo", beta=0.1, reference=reference)))


class RefusesUpdates(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(400 if self.path == "/update_weights" else 200)
        self.end_headers()


class StuckSender:
    """As NCCL does for a member that never comes, it waits until its group is ended."""

    def __init__(self, meeting, device):
        self._ended = threading.Event()
        self.close = self._ended.set

    def send(self, weights):
        assert self._ended.wait(60)


def test_a_refused_update_ends_its_broadcast(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "lightning_rollout.engines.vllm.nccl_sender", SimpleNamespace(NcclSender=StuckSender)
    )
    with HTTPServer(("127.0.0.1", 0), RefusesUpdates) as http, closing(BackgroundLoop()) as loop:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        server = RemoteReplica(HttpClient(f"http://127.0.0.1:{http.server_port}", None), "any", 1, unties_head=False)
        names = VLLMNames(*architecture(tiny.make_model(), torch.float32))
        transport = NcclTransport(RunContext(tiny.CPU, [tiny.CPU], loop, None, None), names, seconds=600)
        (transfer,) = transfers(Export(tiny.make_model(), tiny.CPU), torch.float32, 1024, served=False, send_base=True)
        (failure,) = transport.send([server], transfer)
        assert "update_weights answered 400" in str(failure)
        loop.run(server.client.close())
        http.shutdown()
