"""The step, from prompts to the batches that the module trains on."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_rollout.data.supervised import Supervised
from lightning_rollout.monitoring.reporter import Reporter
from lightning_rollout.records import ExperienceBatch, Group, Prompt
from lightning_rollout.rollout.balancing import balance
from lightning_rollout.rollout.collector import Order
from lightning_rollout.rollout.generation import Generation
from lightning_rollout.rollout.options import RolloutOptions
from lightning_rollout.rollout.schedule import Schedule
from lightning_rollout.rollout.sources import GroupSource, Rollout
from lightning_rollout.rollout.trainer_state import trainer_state
from lightning_rollout.rollout.transforms import transform_groups
from lightning_rollout.strategies.kinds import world
from lightning_rollout.training.experience import ExperienceMaker


class Coordinator:
    """Makes a run's batches when its loaders ask for them. Every rank has one, and makes the same calls."""

    def __init__(
        self,
        *,
        trainer: Trainer,
        options: RolloutOptions,
        generation: Generation,
        source: GroupSource,
        supervised: Supervised | None,
        experience: ExperienceMaker,
        reporter: Reporter,
        schedule: Schedule,
        seed: int,
    ) -> None:
        self.trainer = trainer
        self._options = options
        self._reporter = reporter
        self._supervised = supervised
        self.generation = generation
        self.experience = experience
        # A resume may replace these three.
        self.source = source
        self.schedule = schedule
        self.seed = seed
        self._taken_at_step = -1
        self._source_before_taking: dict[str, Any] = {}

    def train_batches(self, first: int, count: int) -> list[ExperienceBatch]:
        """The batches of `count` of the schedule's steps from `first` on, or the minibatches of one.

        The comments name the calls between ranks, which all ranks reach in this order.
        """
        trainer = self.trainer
        ranks = world(trainer)
        steps = range(first, first + count)
        self._begin_rollout()

        # Agree on each phase's failures. Sharded weights are all-reduced on their way to the engines.
        with self.generation.awake(self._order(), probe=self._needs_probes) as wake:
            # Gather which prompts have finished, until the rollout is complete. A sampler's choices come first.
            rollout = self.source.take(wake, self.schedule, steps)

        # Agree on the failures of the user's functions.
        with ranks.together():
            self._prepare_groups(rollout)
        # Gather the groups' metrics.
        self._reporter.collected(trainer, wake.groups, dict(wake.seconds), self.generation.placement.metrics())
        self._options.scorer.warn_if_constant(wake.groups)

        # Gather the groups' sizes, and exchange the groups.
        skips = self.generation.policy.skips_zero_advantage
        parts = rollout.split(self.experience.algorithm.num_minibatches)
        balanced = [balance(ranks, rollout.prompts, part, skips) for part in parts]
        supervised = self._supervised.take(first, count, self.seed) if self._supervised else []

        # Gather the counts of tokens and of micro-batches, then run the passes without gradients.
        batches = self.experience.make(balanced, wake.probes, supervised)
        self._reporter.show_completions(trainer, [group for part in balanced for group in part])
        return batches

    def evaluate(self, prompts: list[Prompt]) -> dict[int, Group]:
        """This rank's groups, by their prompts' places. They all come from one wake."""
        self.start()
        with self.generation.awake(self._order()) as wake:
            groups = wake.collect(dict(enumerate(prompts)))
        self._reporter.evaluated(self.trainer, wake.groups)
        return groups

    def start(self) -> None:
        """At the first batch, which after a resume may be one that was sampled before."""
        if not self.generation.started:
            self._reporter.report.open(self.trainer, self.generation.policy.name)
            self.generation.start()

    def close(self) -> None:
        self.source.close()
        self.generation.close()

    def source_state(self) -> dict[str, Any]:
        """Groups count as trained once the optimizer has stepped on them. A resumed run takes the others again."""
        if self.trainer.global_step > self._taken_at_step:
            return self.source.state_dict()
        return self._source_before_taking

    def _begin_rollout(self) -> None:
        self.start()
        self._reporter.begin_rollout()
        self._source_before_taking = self.source.state_dict()
        self._taken_at_step = self.trainer.global_step
        module = self.trainer.lightning_module
        if module.automatic_optimization:
            module.zero_grad()  # frees the last step's gradients for the engine

    def _order(self) -> Order:
        options = self._options
        training = self.trainer.training
        return Order(
            sampling=options.sampling if training else options.val_sampling,
            num_generations=options.num_generations if training else options.val_num_generations,
            seed=self.seed,
            training=training,
            trainer_state=trainer_state(self.trainer),
        )

    @property
    def _needs_probes(self) -> bool:
        """Whether the logprob check might otherwise find no token that the present weights sampled."""
        return self.source.may_be_stale or self._options.group_transform is not None

    def _prepare_groups(self, rollout: Rollout) -> None:
        """The user's transform, and then the advantages."""
        if transform := self._options.group_transform:
            rollout.groups = transform_groups(transform, rollout.groups)
        algorithm = self.experience.algorithm
        if algorithm.kl_enters_baseline:
            return  # its rewards are complete only once the reference has run
        limit = self._options.sampling.max_tokens
        for group in rollout.groups.values():
            algorithm.assign_advantages(group, [algorithm.shaped_reward(one, limit) for one in group.episodes])
