"""Turns scored groups into micro-batches that carry all that the loss needs."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_rollout.algorithms.aggregation import Totals
from lightning_rollout.algorithms.credit import Trace, assign_credit, moments, whitened
from lightning_rollout.algorithms.kl import adapted
from lightning_rollout.data.packing import Sample, chains
from lightning_rollout.records import Chunking, Completion, ExperienceBatch, Group, MicroBatch, Sampling, SupervisedRow
from lightning_rollout.strategies.kinds import world
from lightning_rollout.training.fitting import Fitting
from lightning_rollout.training.packer import Packer
from lightning_rollout.training.passes import run_passes
from lightning_rollout.training.pieces import Piece, copy_from_traces, copy_to_traces
from lightning_rollout.training.policy import Policy


class _TracedGroup(NamedTuple):
    group: Group
    traces: list[Trace]  # one for each of its episodes


class ExperienceMaker:
    """Packs a rollout, runs the passes that must see the weights that sampled it, and gives each token its credit."""

    def __init__(self, trainer: Trainer, policy: Policy, sampling: Sampling, fitting: Fitting) -> None:
        self._trainer = trainer
        self._policy = policy
        self._sampling = sampling
        self._packer = Packer(trainer, policy, sampling, fitting)
        self.algorithm = policy.algorithm
        self.kl_coef = policy.algorithm.beta
        self._whole_episodes = not policy.loss_is_known or self.algorithm.needs_whole_episodes
        self.in_use: list[ExperienceBatch] = []  # the minibatches of a rollout that serves several updates

    def make(
        self,
        parts: list[list[Group]],
        probes: Sequence[Completion] = (),
        supervised: Sequence[Sequence[SupervisedRow]] = (),
    ) -> list[ExperienceBatch]:
        """One batch for each part. All ranks must call it.

        Args:
            parts: This rank's groups. Each part is an update's minibatch, or all together are the batches that one
                update accumulates.
            probes: They join the first batch, and carry no loss.
            supervised: The rows of each step, as `Supervised.take` gives them on every rank.
        """
        traced = [[self._traced(group) for group in part] for part in parts]
        traces = [[trace for group in part for trace in group.traces] for part in traced]
        totals = self._totals_by_part(traces)
        given = self._supervised_samples(supervised, len(parts))

        pieces: list[Piece] = []
        batches = []
        for place, groups in enumerate(parts):
            samples = []
            if place == 0:
                samples += [Sample([probe], advantage=0.0, weight=0.0) for probe in probes]
            samples += self._samples(traces[place], totals[place], pieces)
            samples += given[place]
            batches.append(ExperienceBatch(groups, self._packer.pack(samples, self.kl_coef)))

        microbatches = [microbatch for batch in batches for microbatch in batch]
        run_passes(self._trainer, self._policy, self._sampling, microbatches)
        if not self.algorithm.advantages_are_final or self.algorithm.kl_target:
            copy_to_traces(microbatches, pieces)
        if not self.algorithm.advantages_are_final:
            self._estimate_advantages([group for part in traced for group in part])
            copy_from_traces(microbatches, pieces)
            self._packer.share_credit(microbatches)
        if self.algorithm.kl_target:
            packed = [piece.trace for piece in pieces if piece.tokens.start == 0]
            self._adapt_kl_coef(packed, self.algorithm.kl_target)
        return batches

    def _traced(self, group: Group) -> _TracedGroup:
        traces = []
        for episode in group.episodes:
            reward = self.algorithm.shaped_reward(episode, self._sampling.max_tokens)
            traces.append(Trace(episode, reward, self.algorithm.trains_on(episode)))
        return _TracedGroup(group, traces)

    def _totals_by_part(self, parts: list[list[Trace]]) -> list[Totals]:
        """Those of the update that each part belongs to."""
        if self.algorithm.num_minibatches > 1:
            return [self._totals(part) for part in parts]
        return [self._totals([trace for part in parts for trace in part])] * len(parts)

    def _totals(self, traces: list[Trace]) -> Totals:
        own_tokens = sum(trace.episode.num_tokens for trace in traces if trace.trained)
        by_rank = world(self._trainer).gather((own_tokens, len(traces)))
        return Totals(
            tokens=sum(tokens for tokens, _ in by_rank),
            sequences=sum(sequences for _, sequences in by_rank),
            max_length=self._sampling.max_tokens,
        )

    def _worth_packing(self, traces: list[Trace]) -> list[Trace]:
        kept = [trace for trace in traces if trace.trained]
        if self._policy.skips_zero_advantage:
            kept = [trace for trace in kept if trace.episode.advantage]
        # One of each engine's stays: wrong weights make all rewards equal, and the logprob check must see them.
        first_by_engine = {trace.engine: trace for trace in reversed(traces) if trace.episode.turns}
        unseen = first_by_engine.keys() - {trace.engine for trace in kept}
        return kept + [first_by_engine[engine] for engine in sorted(unseen)]

    def _samples(self, traces: list[Trace], totals: Totals, pieces: list[Piece]) -> list[Sample]:
        """Appends each sample's piece to `pieces`, where its number points."""
        samples = []
        for trace in self._worth_packing(traces):
            episode = trace.episode
            weight = self.algorithm.token_weight(episode.num_tokens, totals) if trace.trained else 0.0
            # Calls that share little may part, so that a long episode stays within `max_tokens`.
            parts = [episode.turns] if self._whole_episodes else chains(episode.turns)
            start = 0
            for turns in parts:
                reward = trace.reward if trace.reward and turns is parts[-1] else 0.0
                samples.append(Sample(turns, episode.advantage, weight=weight, reward=reward, number=len(pieces)))
                end = start + sum(len(turn.token_ids) for turn in turns)
                pieces.append(Piece(trace, slice(start, end)))
                start = end
        return samples

    def _supervised_samples(self, steps: Sequence[Sequence[SupervisedRow]], count: int) -> list[list[Sample]]:
        """This rank's, for each of `count` parts. Every rank has all the rows, so none needs to ask for a total."""
        rows = [row for step in steps for row in step]
        samples = []
        for place in range(count):
            part = rows[place::count]
            update = part if self.algorithm.num_minibatches > 1 else rows
            tokens = sum(row.num_tokens for row in update)
            own = part[self._trainer.global_rank :: self._trainer.world_size]
            samples.append([Sample(row.turns, 0.0, weight=row.weight / tokens, supervised=True) for row in own])
        return samples

    def _estimate_advantages(self, groups: list[_TracedGroup]) -> None:
        for traced in groups:
            assign_credit(self.algorithm, traced.group, traced.traces, self.kl_coef)
        if self.algorithm.whiten:
            trained = [trace for traced in groups for trace in traced.traces if trace.trained]
            overall = torch.stack(world(self._trainer).gather(moments(trained))).sum(dim=0)
            for trace in trained:
                trace.tokens["advantages"] = whitened(trace.tokens["advantages"], overall)

    def _adapt_kl_coef(self, traces: list[Trace], target: float) -> None:
        own = [float(trace.log_ratio.sum()) for trace in traces if trace.trained]
        by_episode = [kl for rank in world(self._trainer).gather(own) for kl in rank]
        if by_episode:
            mean = sum(by_episode) / len(by_episode)
            self.kl_coef = adapted(self.kl_coef, mean, target, len(by_episode), self.algorithm.kl_horizon)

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
        minibatches_by_rank = [len(rank) for rank in state["unfinished"]]
        if minibatches_by_rank == [self.algorithm.num_minibatches] * self._trainer.world_size:
            own = state["unfinished"][self._trainer.global_rank]
            self.in_use = [ExperienceBatch([], [_restored(fields) for fields in batch]) for batch in own]


def _stored(microbatch: MicroBatch) -> dict[str, Any]:
    """Plain data. The `supervised_` fields appear only if there are such rows."""
    fields = vars(microbatch) | {"sampling": asdict(microbatch.sampling)}
    del fields["padded_shape"], fields["host_ids"], fields["router_loss"]
    fields["chunking"] = tuple(microbatch.chunking or ())
    if microbatch.supervised_target_ids is None:
        return {name: value for name, value in fields.items() if not name.startswith("supervised_")}
    return fields


def _restored(fields: dict[str, Any]) -> MicroBatch:
    fields = fields | {"sampling": Sampling(**fields["sampling"])}
    chunking = fields.pop("chunking", ())
    return MicroBatch(**fields, chunking=Chunking(*chunking) if chunking else None)
