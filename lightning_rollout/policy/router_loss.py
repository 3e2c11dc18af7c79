"""The auxiliary loss that balances a mixture's experts, by the formula of Transformers' `load_balancing_loss_func`.

It is taken over each sequence alone, so it does not depend on which sequences share a micro-batch or a prefix.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_rollout.errors import InputError
from lightning_rollout.records import MicroBatch

METRIC = "aux_loss"
_MARK = "router_loss"


class Routed(NamedTuple):
    scores: Tensor  # [tokens, experts]
    chosen: Tensor  # [tokens, k]


Calls = dict[nn.Module, list[Routed]]  # by router. A layer that runs in chunks calls its own once for each.


class RouterLoss(NamedTuple):
    scores_are_logits: bool  # or else probabilities


def routers(model: Any) -> list[nn.Module]:
    """The modules whose output Transformers records as `router_logits`."""
    decoder = model.get_decoder()
    kind = getattr(decoder.can_record_outputs.get("router_logits"), "target_class", None)
    return [module for module in decoder.modules() if kind and kind is not nn.Linear and isinstance(module, kind)]


def setting_of(model: Any) -> RouterLoss | None:
    return vars(model).get(_MARK)


def set_on(model: Any, setting: RouterLoss | None) -> None:
    vars(model)[_MARK] = setting


@contextmanager
def recording(model: Any) -> Iterator[Calls]:
    """The hooks compute nothing, since a recomputed layer runs without them."""
    calls: Calls = defaultdict(list)
    needs_gradient = torch.is_grad_enabled()

    def note(router: nn.Module, _: Any, output: Any) -> None:
        if needs_gradient and not torch.is_grad_enabled():
            raise InputError("`router_aux_loss_coef` needs gradient checkpointing with `use_reentrant=False`.")
        chosen = [one for one in output if not one.is_floating_point()] if isinstance(output, tuple) else []
        if len(chosen) != 1:
            raise InputError(f"`router_aux_loss_coef` cannot tell which experts {type(router).__name__} chooses.")
        calls[router].append(Routed(output[0], chosen[0]))

    with ExitStack() as hooks:
        for router in routers(model):
            hooks.enter_context(router.register_forward_hook(note))
        yield calls


def usage(setting: RouterLoss, calls: Calls) -> list[Tensor]:
    """For each chunk, [tokens, 2 * experts]: whether each expert was chosen, and its probability, over layers."""
    means = []
    for layers in zip(*calls.values(), strict=True):
        # Recomputed, so that only the routers' own outputs wait for the backward pass.
        by_layer = (checkpoint(_usage_in_layer, setting, routed, use_reentrant=False) for routed in layers)
        means.append(reduce(torch.add, by_layer) / len(layers))
    return means


def imbalance(usage: Tensor, microbatch: MicroBatch, sources: Tensor, rows: int | None) -> Tensor:
    """For each sampled token, the loss of its sequence: k if the experts are used evenly, and more if not.

    Args:
        usage: Of all the tokens that the model was given.
        sources: The places of `microbatch.source_index` among them.
        rows: How many padded rows those were, or None for trees.
    """
    usage = usage.double()  # for the sums, which run over all the trees
    if rows is None:
        # A token counts for the places from itself to the end of its subtree.
        steps = torch.cat([usage, torch.zeros_like(usage[:1])]).index_add(0, microbatch.subtree_ends, -usage)
        along_paths = steps.cumsum(0)
    else:
        along_paths = usage.unflatten(0, (rows, -1)).cumsum(1).flatten(0, 1)
    last = _last_of_sequence(microbatch)
    lengths = microbatch.position_ids[microbatch.source_index[last]] + 1
    means = along_paths.index_select(0, sources[last]).float() / lengths[:, None]
    choices, probabilities = means.chunk(2, dim=1)
    return (choices * probabilities).sum(dim=1) * choices.shape[1]


def require_added(microbatches: Iterable[MicroBatch]) -> None:
    """Call it before the optimizer steps."""
    if any(METRIC not in microbatch.metrics for microbatch in microbatches):
        raise InputError(
            "`router_aux_loss_coef` added no loss. `training_step` must return `accumulate_gradients(self, batch, "
            "loss_fn)`, and `loss_fn` must call `token_logprobs` with gradients on, for the very micro-batch that it "
            "is given. The optimizer has not stepped on this batch."
        )


def _usage_in_layer(setting: RouterLoss, routed: Routed) -> Tensor:
    scores = routed.scores.flatten(0, -2).float()
    probabilities = scores.softmax(dim=1) if setting.scores_are_logits else scores
    choices = torch.zeros_like(scores).scatter_(1, routed.chosen.flatten(0, -2).long(), 1.0)
    return torch.cat([choices, probabilities], dim=1)


def _last_of_sequence(microbatch: MicroBatch) -> Tensor:
    """For each sampled token, the last one of its sample that goes on from it, also through later calls."""
    sources = microbatch.source_index
    following = sources.roll(-1)
    goes_on = (sources < following) & (following < microbatch.subtree_ends[sources])
    goes_on &= microbatch.sample_index == microbatch.sample_index.roll(-1)
    places = torch.arange(len(sources), device=sources.device)
    return places.masked_fill(goes_on, len(sources) - 1).flip(0).cummin(0).values.flip(0)
