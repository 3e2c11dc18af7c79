"""Turns scored groups into micro-batches that carry all that the loss needs."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_rollout.algorithms.aggregation import Totals
from lightning_rollout.algorithms.credit import Trace, assign_credit, moments, whitened
from lightning_rollout.algorithms.kl import adapted
from lightning_rollout.data.packing import Sample, chains, filler, pack
from lightning_rollout.policy.logprobs import token_logprobs, token_values, uses_trees
from lightning_rollout.records import Completion, ExperienceBatch, Group, MicroBatch, Sampling
from lightning_rollout.strategies.kinds import world
from lightning_rollout.training.memory_plan import choose_token_budget
from lightning_rollout.training.policy import Policy

_Piece = tuple[Trace, slice]  # some of an episode's sampled tokens
_ENOUGH_FOR_A_CPU = 1000  # tokens in a pass: more would only spill out of its caches


class ExperienceMaker:
    def __init__(self, trainer: Trainer, policy: Policy, sampling: Sampling, max_tokens: int | None) -> None:
        self._trainer, self._policy, self._sampling = trainer, policy, sampling
        self.max_tokens = max_tokens  # in a micro-batch. If None, it is chosen after the first rollout.
        self.algorithm, self.kl_coef = policy.algorithm, policy.algorithm.beta
        self.skips_zero_advantage = bool(getattr(trainer.lightning_module, "skip_zero_advantage", False))
        own_loss = not getattr(trainer.lightning_module, "loss_is_known", False)
        self._whole_episodes = own_loss or self.algorithm.needs_whole_episodes
        self.in_use: list[ExperienceBatch] = []  # the minibatches of a rollout that serves several updates

    def make(self, parts: list[list[Group]], probes: Sequence[Completion] = ()) -> list[ExperienceBatch]:
        """Each part is an update's minibatch, or all together are the batches that one update accumulates.

        `probes` join the first, and carry no loss.
        """
        max_tokens = self.max_tokens = self.max_tokens or choose_token_budget(self._trainer, self._policy)
        traces = [[self._traces(group) for group in part] for part in parts]
        flat = [[trace for group in part for trace in group] for part in traces]
        if self.algorithm.num_minibatches > 1:
            totals = [self._totals(part) for part in flat]
        else:
            totals = [self._totals([trace for part in flat for trace in part])] * len(parts)
        numbered: list[_Piece] = []
        batches = [
            ExperienceBatch(groups, self._pack(part, total, numbered, max_tokens, () if place else probes))
            for place, (groups, part, total) in enumerate(zip(parts, flat, totals, strict=True))
        ]
        microbatches = [microbatch for batch in batches for microbatch in batch]
        self._run_models(microbatches)
        if not self.algorithm.advantages_are_final or self.algorithm.kl_target:
            _hand_out(microbatches, numbered)
        if not self.algorithm.advantages_are_final:
            self._estimate_advantages([group for part in traces for group in part])
            _take_back(microbatches, numbered)
        if self.algorithm.kl_target:
            self._adapt_kl_coef([trace for trace, piece in numbered if not piece.start], self.algorithm.kl_target)
        return batches

    def _traces(self, group: Group) -> list[Trace]:
        algorithm, limit = self.algorithm, self._sampling.max_tokens
        return [Trace(one, algorithm.shaped_reward(one, limit), algorithm.trains_on(one)) for one in group.episodes]

    def _totals(self, traces: list[Trace]) -> Totals:
        own = (sum(trace.episode.num_tokens for trace in traces if trace.trained), len(traces))
        tokens, sequences = map(sum, zip(*world(self._trainer).gather(own), strict=True))
        return Totals(tokens, sequences, self._sampling.max_tokens)

    def _pack(
        self, traces: list[Trace], totals: Totals, numbered: list[_Piece], max_tokens: int, probes: Sequence[Completion]
    ) -> list[MicroBatch]:
        kept = [one for one in traces if one.trained and (one.episode.advantage or not self.skips_zero_advantage)]
        # One of each engine's stays: wrong weights make all rewards equal, and the logprob check must see them.
        witnesses = {trace.engine: trace for trace in reversed(traces) if trace.episode.turns}
        kept += [witnesses[engine] for engine in sorted(witnesses.keys() - {trace.engine for trace in kept})]
        samples = [Sample([probe], 0.0, 0.0) for probe in probes]
        for trace in kept:
            episode = trace.episode
            weight = self.algorithm.token_weight(episode.num_tokens, totals) if trace.trained else 0.0
            # Calls that share little may part, so that a long episode stays within `max_tokens`.
            parts, start = [episode.turns] if self._whole_episodes else chains(episode.turns), 0
            for turns in parts:
                reward = trace.reward if trace.reward and turns is parts[-1] else 0.0
                samples.append(Sample(turns, episode.advantage, weight, reward, len(numbered)))
                numbered.append((trace, slice(start, start := start + sum(len(turn.token_ids) for turn in turns))))
        # Lightning divides by the accumulation steps, and every strategy by the ranks.
        scale = self._trainer.accumulate_grad_batches * self._trainer.world_size
        padded = not all(map(uses_trees, self._policy.models))
        # Ranks must all run the same layers, those that read images too.
        vision = self._policy.codec.vision
        with_image = Sample([vision.blank()], 0.0, 0.0) if vision and self._trainer.world_size > 1 else None
        enough = _ENOUGH_FOR_A_CPU if self._trainer.strategy.root_device.type == "cpu" else max_tokens
        microbatches = pack(samples, self._sampling, scale, max_tokens, padded, with_image, enough)
        missing = max(1, *world(self._trainer).gather(len(microbatches))) - len(microbatches)
        microbatches += [filler(self._sampling, with_image) for _ in range(missing)]
        for microbatch in microbatches:
            assert microbatch.versions is not None
            microbatch.staleness = self._trainer.global_step - microbatch.versions
            if vision and microbatch.images:
                microbatch.vision, microbatch.images = vision.arguments(microbatch.images), []
        return microbatches

    def _run_models(self, microbatches: list[MicroBatch]) -> None:
        """The passes that must see the weights as they were when the engine sampled, and the reference's."""

        def run(field: str, compute: Callable[[MicroBatch], Tensor]) -> None:
            with torch.no_grad(), self._trainer.precision_plugin.forward_context():
                results = [compute(microbatch.to(self._trainer.strategy.root_device)) for microbatch in microbatches]
            for microbatch, result in zip(microbatches, results, strict=True):  # afterwards, since each waits for a GPU
                setattr(microbatch, field, result.cpu())

        algorithm, policy = self.algorithm, self._policy
        if algorithm.updates_per_rollout > 1 or algorithm.kl_target or (algorithm.beta and algorithm.kl_in == "reward"):
            run("old_logprobs", partial(token_logprobs, policy.model))
        if policy.critic is not None:
            run("values", partial(token_values, policy.critic))
        # The reference's own top-k might leave out the very tokens that were sampled.
        whole = replace(self._sampling, top_k=0, top_p=1.0)
        if policy.reference is not None:
            with policy.reference.present() as logprobs:
                run("ref_logprobs", lambda microbatch: logprobs(replace(microbatch, sampling=whole)))
        for microbatch in microbatches:
            microbatch.kl_coef = self.kl_coef
            if policy.reference_service and microbatch.ref_logprobs is None:
                microbatch.ref_logprobs = torch.zeros_like(microbatch.advantages)
        if (policy.reference is not None or policy.reference_service) and whole != self._sampling:
            run("ref_logprobs", partial(_renormalised_reference, policy.model, whole))

    def _estimate_advantages(self, groups: list[list[Trace]]) -> None:
        for group in groups:
            assign_credit(self.algorithm, group, self.kl_coef)
        if self.algorithm.whiten:
            trained = [trace for group in groups for trace in group if trace.trained]
            overall = torch.stack(world(self._trainer).gather(moments(trained))).sum(dim=0)
            for trace in trained:
                trace.tokens["advantages"] = whitened(trace.tokens["advantages"], overall)

    def _adapt_kl_coef(self, traces: list[Trace], target: float) -> None:
        own = [float(trace.log_ratio.sum()) for trace in traces if trace.trained]
        if episodes := [kl for part in world(self._trainer).gather(own) for kl in part]:
            kl = sum(episodes) / len(episodes)
            self.kl_coef = adapted(self.kl_coef, kl, target, len(episodes), self.algorithm.kl_horizon)

    def state_dict(self, has_updates_to_go: bool) -> dict[str, Any]:
        """All ranks must call it. A rollout with updates to go cannot be sampled again, since its weights are gone."""
        unfinished: list[Any] = []
        if has_updates_to_go:
            own = [[_stored(microbatch) for microbatch in batch] for batch in self.in_use]
            unfinished = world(self._trainer).gather(own)
        return {"kl_coef": self.kl_coef if self.algorithm.kl_target else None, "unfinished": unfinished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.algorithm.kl_target and state["kl_coef"] is not None:
            self.kl_coef = state["kl_coef"]
        # With other numbers of ranks or minibatches, the rest of the rollout is sampled afresh.
        if [len(rank) for rank in state["unfinished"]] == [self.algorithm.num_minibatches] * self._trainer.world_size:
            self.in_use = [
                ExperienceBatch([], [MicroBatch(**one | {"sampling": Sampling(**one["sampling"])}) for one in batch])
                for batch in state["unfinished"][self._trainer.global_rank]
            ]


def _stored(microbatch: MicroBatch) -> dict[str, Any]:
    fields = {name: value for name, value in vars(microbatch).items() if name != "padded_shape"}
    return fields | {"sampling": asdict(microbatch.sampling)}


def _renormalised_reference(model: Any, whole: Sampling, microbatch: MicroBatch) -> Tensor:
    """Top-k and top-p raise the policy's logprobs. The reference's rise as much, or equal models would have a KL."""
    assert microbatch.ref_logprobs is not None
    truncated = token_logprobs(model, microbatch) if microbatch.old_logprobs is None else microbatch.old_logprobs
    return truncated + (microbatch.ref_logprobs - token_logprobs(model, replace(microbatch, sampling=whole)))


def _hand_out(microbatches: list[MicroBatch], pieces: list[_Piece]) -> None:
    """Gives each trace its own tokens' part of what the models computed."""
    for microbatch in microbatches:
        lengths = microbatch.sample_index.bincount().tolist()
        for field in ("old_logprobs", "ref_logprobs", "values"):
            if (values := getattr(microbatch, field)) is not None:
                for number, part in zip(microbatch.sample_ids.tolist(), values.split(lengths), strict=True):
                    if number >= 0:
                        trace, piece = pieces[number]
                        trace.tokens.setdefault(field, part.new_zeros(trace.episode.num_tokens))[piece] = part


def _take_back(microbatches: list[MicroBatch], pieces: list[_Piece]) -> None:
    for microbatch in microbatches:
        lengths = microbatch.sample_index.bincount().tolist()
        for field in ("rewards", "advantages", *(["returns"] if microbatch.values is not None else [])):
            values = torch.zeros_like(microbatch.advantages)
            for number, part in zip(microbatch.sample_ids.tolist(), values.split(lengths), strict=True):
                if number >= 0 and field in pieces[number][0].tokens:
                    trace, piece = pieces[number]
                    part.copy_(trace.tokens[field][piece])
            setattr(microbatch, field, values)
