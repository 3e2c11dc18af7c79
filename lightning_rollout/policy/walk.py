"""Runs each decoder layer over a long forest one chunk at a time, depth first.

A layer keeps only its input, and the keys, values and states that later chunks read. The backward pass computes one
chunk again at a time, from the last to the first. All of it happens inside the layer's one call, so a sharded layer is
gathered once for the whole forest, and the loss sees an ordinary pass.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_rollout.patches.transformers import forward_replaced, not_checkpointed
from lightning_rollout.policy.attention import TokenForest
from lightning_rollout.policy.chunk_call import ChunkCall
from lightning_rollout.policy.chunks import ChunkedForest
from lightning_rollout.policy.context_parallel import gather_shares, group_of
from lightning_rollout.policy.layers import decoder_layers
from lightning_rollout.policy.stash import Stash
from lightning_rollout.records import Chunking
from lightning_rollout.weights.export import unwrap


class Walk:
    """One pass of a model."""

    def __init__(self, forest: TokenForest, depths: np.ndarray, chunking: Chunking) -> None:
        self._forest = ChunkedForest(forest, depths, chunking.tokens, group_of(chunking))
        device = forest.position_ids.device
        self._stash = Stash(device) if chunking.offload and device.type == "cuda" else None
        # Some layers leave keys for later layers, in an argument that starts as an empty dict.
        self._dicts: list[dict[Any, Any]] = [{} for _ in self._forest.chunks]

    def joined(self, shares: list[Tensor]) -> Tensor:
        """All tokens, from what this rank's call on each chunk gave for its own, along the first dimension."""
        pairs = zip(shares, self._forest.chunks, strict=True)
        return torch.cat([gather_shares(share, 0, len(chunk), self._forest.group) for share, chunk in pairs])

    @contextmanager
    def through(self, model: nn.Module) -> Iterator[None]:
        decoder = unwrap(model).get_decoder()
        with ExitStack() as changes:
            for layer in decoder_layers(decoder).values():
                changes.enter_context(not_checkpointed(layer))
                changes.enter_context(forward_replaced(layer, partial(self._in_chunks, layer, layer.forward)))
            for norm in decoder.children():
                if type(norm).__name__.endswith(("RMSNorm", "LayerNorm")):
                    changes.enter_context(forward_replaced(norm, partial(self._normalised, norm.forward)))
            if self._stash:
                changes.callback(self._stash.close)
            yield

    @torch.compiler.disable
    def _in_chunks(self, layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not args:
            args = (kwargs.pop("hidden_states"),)
        hidden, *others = args
        chunks = self._forest.chunks
        path: dict[int, list[Tensor]] = {}
        outputs = []
        with self._stash.for_a_layer() if self._stash else nullcontext():
            for number, piece in enumerate(hidden.split([len(chunk) for chunk in chunks], dim=1)):
                chunk = chunks[number]
                path = {source: path[source] for source in chunk.sources}
                if self._forest.group is not None:
                    piece = piece[:, chunk.own].clone()  # a view would keep the other ranks' tokens too
                positional = [self._for_chunk(number, place, value) for place, value in enumerate(others)]
                named = {name: self._for_chunk(number, name, value) for name, value in kwargs.items()}
                call = partial(self._call, layer, forward, number, positional, named)
                output, path[number] = _recomputed(call, piece, path)
                share = output if torch.is_tensor(output) else output[0]
                outputs.append(gather_shares(share, 1, len(chunk), self._forest.group))
        joined = torch.cat(outputs, dim=1)
        return joined if torch.is_tensor(output) else (joined, *output[1:])

    @torch.compiler.disable
    def _normalised(self, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A norm outside the layers would otherwise hold several fp32 copies of all tokens' states."""
        if args or kwargs or hidden.shape[:2] != (1, self._forest.length):
            return forward(hidden, *args, **kwargs)
        pieces = hidden.split([len(chunk) for chunk in self._forest.chunks], dim=1)
        return torch.cat([_recomputed(lambda piece, _: forward(piece), piece, {}) for piece in pieces], dim=1)

    def _call(
        self,
        layer: nn.Module,
        forward: Callable[..., Any],
        number: int,
        positional: list[Any],
        named: dict[str, Any],
        hidden: Tensor,
        inherited: dict[int, list[Tensor]],
    ) -> tuple[Any, list[Tensor]]:
        call = ChunkCall(self._forest, number, inherited)
        with not_checkpointed(layer):
            output = forward(hidden, *positional, **named | {"token_forest": call})
        return output, call.left

    def _for_chunk(self, number: int, name: int | str, value: Any) -> Any:
        if isinstance(value, Mapping) and not value:
            return self._dicts[number].setdefault(name, {})
        if type(value) in (tuple, list):
            return type(value)(self._for_chunk(number, name, one) for one in value)
        dim = _token_dimension(value, self._forest.length) if torch.is_tensor(value) else None
        if dim is None:
            return value
        chunk = self._forest.chunks[number]
        return value.narrow(dim, chunk.start + chunk.own.start, chunk.own.stop - chunk.own.start)


def _token_dimension(tensor: Tensor, tokens: int) -> int | None:
    """The one after the rows, of which there is one, or else the first."""
    for dim in range(1, tensor.ndim):
        if tensor.shape[dim - 1 : dim + 1] == (1, tokens):
            return dim
    return 0 if tensor.shape[:1] == (tokens,) else None


def _recomputed(call: Callable[..., Any], hidden: Tensor, path: dict[int, list[Tensor]]) -> Any:
    """Only tensors that `checkpoint` gets one by one can be stashed, so the path is taken apart and joined again."""
    if not torch.is_grad_enabled():
        return call(hidden, path)
    counts = {source: len(left) for source, left in path.items()}

    def with_the_path(hidden: Tensor, *inherited: Tensor) -> Any:
        tensors = iter(inherited)
        return call(hidden, {source: [next(tensors) for _ in range(count)] for source, count in counts.items()})

    inherited = [tensor for left in path.values() for tensor in left]
    return checkpoint(with_the_path, hidden, *inherited, use_reentrant=False, preserve_rng_state=False)
