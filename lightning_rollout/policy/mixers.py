"""Short convolutions, gated delta net and Mamba2 over token trees.

Transformers has no interface for these layers, but all models call functions of the same names. Within a layer's call
on trees, those get the trees as plain rows. Any other call reaches them unchanged.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from lightning_rollout.patches import transformers as patches
from lightning_rollout.policy.layers import decoder_layers
from lightning_rollout.policy.packed_scan import PackedScan, packed_if_possible, row_arguments
from lightning_rollout.policy.segments import START, Layout, ScanCall, convolution_layout, scan_layout

# Takes tensors of [rows, tokens, ...] and the rows' states, or None for zeros. Returns an output that is shaped like
# the first tensor, and the final states. A token that is zero in all the tensors leaves the state as it was.
Scan = Callable[[list[Tensor], Tensor | None], tuple[Tensor, Tensor]]
_MARK = "mixes_on_trees"


class TreeMixing:
    """For one micro-batch. Layouts are built once and shared by all layers.

    `stops` are the tokens whose states `scan_from` returns.
    """

    def __init__(self, depths: np.ndarray, device: torch.device, stops: Sequence[int] = ()) -> None:
        self._stops = stops
        self._depths = depths
        self._device = device
        self._convolutions: dict[int, tuple[Tensor, Tensor]] = {}
        self._scans: dict[bool, tuple[Tensor, Tensor, list[ScanCall]]] = {}  # by whether the rows are packed
        self._packed_rows: list[dict[str, Tensor]] = []  # for each call

    def convolve(self, convolve: Callable[[Tensor], Tensor], hidden: Tensor, reach: int) -> Tensor:
        """Takes and returns [1, channels, tokens]. An output depends on its own token and `reach` before it."""
        if reach not in self._convolutions:
            self._convolutions[reach] = self._moved(convolution_layout(self._depths, reach))
        sources, places = self._convolutions[reach]
        row = self._gathered(hidden.mT, sources)
        output = convolve(row[None].mT).mT.squeeze(0)
        return output.contiguous().index_select(0, places)[None].mT

    def scan(self, scan: Scan, tensors: list[Tensor]) -> Tensor:
        """Takes and returns [1, tokens, ...]."""
        return self.scan_from({}, scan, tensors)[0]

    def scan_from(self, before: dict[int, Tensor], scan: Scan, tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """For trees that hang from an earlier path. `before` has the states of their roots' parents, by depth."""
        sources, places, calls = self._scan_layout(isinstance(scan, PackedScan))
        sizes = [sum(call.lengths) for call in calls]
        # One gather for all calls keeps the backward pass to a single scatter.
        by_tensor = [self._gathered(tensor, sources).split(sizes) for tensor in tensors]
        states = {START - (depth + 1): state for depth, state in before.items()}  # by the names in `parents`
        outputs = []
        for number, call in enumerate(calls):
            own = [pieces[number] for pieces in by_tensor]
            initial = _initial_states(call, states)
            if isinstance(scan, PackedScan):
                output, final = scan.packed([one[None] for one in own], initial, **self._packed_rows[number])
            else:
                output, final = scan([one.unflatten(0, (len(call.lengths), -1)) for one in own], initial)
            outputs.append(output.flatten(0, 1))
            states.update(zip(call.lasts, final, strict=True))
        return torch.cat(outputs).index_select(0, places)[None], [states[stop] for stop in self._stops]

    def _scan_layout(self, packed: bool) -> tuple[Tensor, Tensor, list[ScanCall]]:
        if packed not in self._scans:
            layout, calls = scan_layout(self._depths, self._stops, packed)
            self._scans[packed] = (*self._moved(layout), calls)
            if packed:
                self._packed_rows = [row_arguments(call.lengths, self._device) for call in calls]
        return self._scans[packed]

    def _gathered(self, tensor: Tensor, sources: Tensor) -> Tensor:
        if tensor.shape[:2] != (1, len(self._depths)):
            raise NotImplementedError("it has a convolution or a scan over something other than its tokens")
        one_more_token = (0, 0) * (tensor.ndim - 2) + (0, 1)
        return pad(tensor.squeeze(0).contiguous(), one_more_token).index_select(0, sources)

    def _moved(self, layout: Layout) -> tuple[Tensor, Tensor]:
        sources, places = (torch.from_numpy(one).to(self._device, non_blocking=True) for one in layout)
        return sources, places


def _initial_states(call: ScanCall, states: dict[int, Tensor]) -> Tensor | None:
    if all(parent == START for parent in call.parents):
        return None
    zeros = torch.zeros_like(next(iter(states.values())))
    return torch.stack([zeros if parent == START else states[parent] for parent in call.parents])


def _convolution(mixing: Any, original: Any, hidden: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    _refuse(options, "seq_idx", "initial_states")
    dilation = args[2] if len(args) > 2 else options.get("dilation", 1)
    reach = (weight.shape[-1] - 1) * dilation
    return mixing.convolve(lambda row: original(row, weight, *args, **options), hidden, reach)


def _gated_delta_rule(
    mixing: Any, original: Any, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    _refuse(options, "initial_state", "output_final_state", "cu_seqlens")

    def scan(rows: list[Tensor], states: Tensor | None, **packing: Tensor) -> tuple[Tensor, Tensor]:
        values, queries, keys, decays, rates = rows
        carrying = {"initial_state": states, "output_final_state": True}
        return original(queries, keys, values, g=decays, beta=rates, **options | carrying | packing)

    tensors = [value, query, key, g, beta]
    return mixing.scan(packed_if_possible(original, scan, tensors), tensors), None


def _mamba2_scan(
    mixing: Any,
    original: Any,
    hidden: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **options: Any,
) -> Tensor:
    _refuse(options, "initial_states", "return_final_states", "z", "seq_idx", "cu_seqlens")
    # The step sizes are finished here, so that those of padding stay zero.
    dt = dt.float()
    if dt_bias is not None:
        dt = dt + dt_bias
    if dt_softplus:
        dt = softplus(dt)
    dt = dt.clamp(min=dt_limit[0], max=dt_limit[1])

    def scan(rows: list[Tensor], states: Tensor | None) -> tuple[Tensor, Tensor]:
        values, steps, writes, reads = rows
        carrying = {"initial_states": states, "return_final_states": True}
        return original(values, steps, A, writes, reads, **options | carrying)

    return mixing.scan(scan, [hidden, dt, B, C])


def _no_fused_mamba2(*_: Any, **__: Any) -> None:
    """As without the kernel: the layer then calls its convolution and its scan one after the other."""


def _refuse(options: dict[str, Any], *names: str) -> None:
    for name in names:
        if options.get(name) is not None and options[name] is not False:
            raise NotImplementedError(f"its convolution or scan takes `{name}`")


_ON_TREES: dict[str, Callable[..., Any]] = {
    patches.CONVOLUTION: _convolution,
    patches.GATED_DELTA_RULE: _gated_delta_rule,
    patches.MAMBA2_SCAN: _mamba2_scan,
    patches.FUSED_MAMBA2: _no_fused_mamba2,
}


class _Running(threading.local):
    """The trees of the layer that this thread is in. An engine may be generating in another."""

    mixing: Any = None


_running = _Running()


def _dispatch(on_trees: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _running.mixing is None:
        return original(*args, **kwargs)
    return on_trees(_running.mixing, original, *args, **kwargs)


def mixing_layers(model: Any) -> list[nn.Module]:
    """The text model's layers that have a convolution, as all the recurrent ones do."""
    decoder = model.get_decoder()
    if not patches.has_function(decoder, patches.CONVOLUTION):
        return []
    layers = decoder_layers(decoder).values()
    return [layer for layer in layers if any(isinstance(part, nn.Conv1d) for part in layer.modules())]


def connect(model: Any) -> None:
    """Those layers then follow a `token_forest` argument. It travels with the call, so recomputed layers get it."""
    for layer in mixing_layers(model):
        for name, on_trees in _ON_TREES.items():
            patches.intercept_function(layer, name, partial(_dispatch, on_trees))
        vars(layer)[_MARK] = True
        if not patches.has_replaced_forward(layer):
            patches.replace_forward(layer, forward)


def disconnect(model: Any) -> None:
    for layer in decoder_layers(model).values():
        if vars(layer).pop(_MARK, False):
            patches.restore_forward(layer, forward)


def is_connected(model: Any) -> bool:
    """A model that was unpickled, or built from another's config, may name tree attention and not be."""
    return all(_MARK in vars(layer) and patches.has_replaced_forward(layer) for layer in mixing_layers(model))


def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if _follows_trees(layer, kwargs):
        return patches.forward_through(call_layer, layer, *args, **kwargs)
    return type(layer).forward(layer, *args, **kwargs)


def call_layer(plain: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls `plain`, on the trees if it is given some and the layer is connected."""
    if _follows_trees(layer, kwargs):
        return _call_on_trees(plain, layer, *args, **kwargs)
    return plain(layer, *args, **kwargs)


def _follows_trees(layer: nn.Module, keywords: dict[str, Any]) -> bool:
    return "token_forest" in keywords and _MARK in vars(layer)


@torch.compiler.disable
def _call_on_trees(plain: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    outer = _running.mixing
    _running.mixing = kwargs["token_forest"].mixing
    try:
        return plain(layer, *args, **kwargs)
    finally:
        _running.mixing = outer
