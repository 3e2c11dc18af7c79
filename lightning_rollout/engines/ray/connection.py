"""The connection to Ray that a run's engines and frozen models share."""

import os
from typing import Any

import torch

from lightning_rollout.errors import InputError
from lightning_rollout.patches.ray import keeping_sigterm_handler, on_loopback
from lightning_rollout.services import RunContext
from lightning_rollout.utils.environ import temporary_environ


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
                with keeping_sigterm_handler():
                    if address:
                        ray.init(address, log_to_driver=False)
                    else:
                        _start_here(ray, context)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"Ray could not be reached at {address}: {error}") from error
            Cluster._ours = True
            Cluster.is_local = not address
        Cluster._users += 1
        self._open = True

    def require_gpus(self, count: float) -> None:
        """Another cluster may still grow."""
        if not Cluster.is_local:
            return
        found = self.ray.cluster_resources().get("GPU", 0)
        if found < count:
            raise InputError(
                f"Ray needs {count:g} GPUs, and the trainer leaves {found:g} on this machine. "
                "Lower the Trainer's `devices`, or give the `address` of a cluster."
            )

    def close(self) -> None:
        if not self._open:
            return
        self._open = False
        Cluster._users -= 1
        if Cluster._ours and not Cluster._users:
            with keeping_sigterm_handler():
                self.ray.shutdown()
            Cluster._ours = False
            Cluster.is_local = False


def _start_here(ray: Any, context: RunContext) -> None:
    """On loopback, with the GPUs that the trainer does not use."""
    gpus = _free_gpus(context)
    variables = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        # Ray puts the machine's address in place of loopback, unless it is told that there is no cluster.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    with temporary_environ(variables), on_loopback():
        ray.init(
            "local",
            num_cpus=1,
            num_gpus=len(gpus),
            object_store_memory=1 << 28,
            include_dashboard=False,
            log_to_driver=False,
        )


def _free_gpus(context: RunContext) -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    if context.device.type != "cuda":
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else [str(index) for index in range(torch.cuda.device_count())]
    taken = {device.index for device in context.devices}
    return [name for index, name in enumerate(names) if index not in taken]
