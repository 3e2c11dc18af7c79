"""Real servers on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import requests
import torch

from lightning_rollout import VLLMEngine
from tests import tiny


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def vllm_serve(model, *arguments, cache_bytes=1 << 26, **variables):
    """Yields its URL."""
    port, device = free_port(), torch.device(tiny.DEVICE, 0)
    small = ["--enforce-eager", f"--kv-cache-memory-bytes={cache_bytes}", "--gpu-memory-utilization=0.1"]
    small += ["--no-enable-chunked-prefill", "--block-size=32"] if device.type == "cpu" else []
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host=127.0.0.1", f"--port={port}"]
    environment = VLLMEngine().environment([device]) | variables
    with tempfile.TemporaryDirectory() as site:
        # The command looks its version up under the name `vllm`, which the CPU build lacks.
        Path(site, "vllm-0.dist-info").mkdir()
        Path(site, "vllm-0.dist-info/METADATA").write_text(f"Name: vllm\nVersion: 0+{tiny.DEVICE}")
        environment["PYTHONPATH"] += os.pathsep + site
        with subprocess.Popen([*command, *small, *arguments], env=environment, process_group=0) as server:
            try:
                while not _answers(url := f"http://127.0.0.1:{port}"):
                    assert server.poll() is None
                    time.sleep(0.5)
                yield url
            finally:
                os.killpg(server.pid, signal.SIGKILL)


@contextmanager
def two_ray_nodes():
    """Yields the cluster's address."""
    from ray.cluster_utils import Cluster

    on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    with mock.patch.dict(os.environ, on_loopback), mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            yield cluster.address
        finally:
            cluster.shutdown()


def _answers(url):
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/health").ok
