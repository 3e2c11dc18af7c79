"""What we need of PyTorch beyond its public interface."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

# The names under which `torch.compile`, FSDP and activation checkpointing keep the module that they wrap.
WRAPPED_AS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# Where a scheduler keeps the rates that it set last.
LAST_RATES = "_last_lr"


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """None unless `module` is one of those wrappers."""
    for name in WRAPPED_AS:
        inner = module._modules.get(name)
        if inner is not None:
            return inner
    return None


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The module's live table of children. Unlike `add_module`, using it calls no `__getattr__`."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    """Whether the buffer is part of the `state_dict`."""
    return buffer_name not in module._non_persistent_buffers_set


class NoticesConversion(nn.Module):
    """Calls `before_conversion` when its tensors are about to be moved or cast, also through a parent's `to`."""

    def before_conversion(self) -> None:
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.before_conversion()
        return super()._apply(*args, **kwargs)


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Those of a SequentialLR or a ChainedScheduler."""
    return list(getattr(scheduler, "_schedulers", ()))


def stands_for_no_backward(node: Any) -> bool:
    """Whether this node of an autograd graph belongs to an operator that has no backward pass."""
    return "NotImplemented" in node.name()


def dynamo_settings(recompile_limit: int, specialize_float: bool) -> AbstractContextManager[None]:
    """For the compiled calls that are made within it."""
    return torch._dynamo.config.patch(recompile_limit=recompile_limit, specialize_float=specialize_float)


def compile_error() -> type[Exception]:
    """What a compiled function raises when it cannot be compiled."""
    from torch._dynamo.exc import TorchDynamoException  # takes a second to import

    return TorchDynamoException


def set_allocator_settings(settings: str) -> None:
    """As PYTORCH_ALLOC_CONF would have, had it been set before torch was imported."""
    torch._C._accelerator_setAllocatorSettings(settings)


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def gloo_group(store: Any, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """A process group apart from the default one, whose member listens on `address`."""
    group_class: Any = torch.distributed.ProcessGroupGloo
    options = group_class._Options()
    options._devices = [group_class.create_device(hostname=address)]
    options._timeout = timeout
    return group_class(store, rank, size, options)


def fsdp_splits(wrapper: Any) -> bool:
    """Whether a FullyShardedDataParallel has parameters of its own, and splits them between ranks."""
    return bool(wrapper._handle and wrapper._handle.uses_sharded_strategy)


def fsdp_parameters(wrapper: Any) -> Iterator[tuple[nn.Parameter, torch.Size, int]]:
    """A FullyShardedDataParallel's own parameters, each with its whole shape and where this rank's part begins."""
    if not wrapper._handle:
        return
    flat = wrapper._handle.flat_param
    for parameter, shape, place in zip(flat._params, flat._shapes, flat._shard_param_infos, strict=True):
        yield parameter, shape, place.intra_param_start_idx or 0
