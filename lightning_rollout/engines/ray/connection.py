"""The connection to Ray that a run's engines and frozen models share."""

import os
from typing import Any
from unittest import mock

import torch

from lightning_rollout.engines.services import RunContext
from lightning_rollout.errors import InputError


class Cluster:
    """Uses the Ray that is connected, or the one at `address` or RAY_ADDRESS, or else starts one on this machine."""

    _users = 0
    _ours = False
    is_local = False

    def __init__(self, address: str | None, context: RunContext) -> None:
        try:
            import ray
        except ImportError as error:
            raise InputError("Ray is not installed. Install the `ray` extra.") from error
        self.ray: Any = ray
        if not ray.is_initialized():
            address = address or os.environ.get("RAY_ADDRESS")
            try:
                ray.init(address, log_to_driver=False) if address else _start_here(ray, context)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"Ray could not be reached at {address}: {error}") from error
            Cluster._ours, Cluster.is_local = True, not address
        Cluster._users += 1
        self._open = True

    def require_gpus(self, count: float) -> None:
        """Another cluster may still grow."""
        if Cluster.is_local and (found := self.ray.cluster_resources().get("GPU", 0)) < count:
            raise InputError(
                f"Ray needs {count:g} GPUs, and the trainer leaves {found:g} on this machine. "
                "Lower the Trainer's `devices`, or give the `address` of a cluster."
            )

    def close(self) -> None:
        if self._open:
            self._open, Cluster._users = False, Cluster._users - 1
            if Cluster._ours and not Cluster._users:
                self.ray.shutdown()
                Cluster._ours = Cluster.is_local = False


def _start_here(ray: Any, context: RunContext) -> None:
    """On loopback, with the GPUs that the trainer does not use."""
    listed, taken = os.environ.get("CUDA_VISIBLE_DEVICES"), {device.index for device in context.devices}
    names = listed.split(",") if listed else list(map(str, range(torch.cuda.device_count())))
    free = [name for index, name in enumerate(names) if index not in taken] if context.device.type == "cuda" else []
    # Ray puts the machine's address in place of loopback, unless it is told that there is no cluster.
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, variables, CUDA_VISIBLE_DEVICES=",".join(free)),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        resources = {"num_cpus": 1, "num_gpus": len(free), "object_store_memory": 1 << 28}
        ray.init("local", include_dashboard=False, log_to_driver=False, **resources)
