"""Starts, wakes and closes all that a rank generates and scores with."""

from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from lightning.pytorch import Trainer

from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.protocols import Placement
from lightning_rollout.policy.activations import estimated_bytes
from lightning_rollout.rewards.model import RewardModel
from lightning_rollout.rollout.collector import Collector, Order
from lightning_rollout.rollout.options import RolloutOptions
from lightning_rollout.rollout.wake import Wake
from lightning_rollout.services import RunContext, Service
from lightning_rollout.strategies.host import EngineDemand, TrainerHost
from lightning_rollout.strategies.kinds import engine_dtype, local_log_dir, world
from lightning_rollout.strategies.signals import Handlers, take_over_signals, users_handlers
from lightning_rollout.training.fitting import Fitting
from lightning_rollout.training.policy import Policy
from lightning_rollout.training.reference import Frozen
from lightning_rollout.utils.background import BackgroundLoop
from lightning_rollout.utils.memory import sparing_old_objects

_SECONDS_TO_CLOSE = 5


class Generation:
    """The engines' placement and pool, the event loop with its collector, and the reward models.

    Args:
        max_model_len: The most tokens in a prompt with its completion.
        sequences: How many each engine generates at once.
    """

    # From `start` on.
    loop: BackgroundLoop
    pool: Pool
    placement: Placement
    collector: Collector

    def __init__(
        self,
        trainer: Trainer,
        policy: Policy,
        options: RolloutOptions,
        fitting: Fitting,
        max_model_len: int,
        sequences: int,
    ) -> None:
        self._trainer = trainer
        self._options = options
        self._fitting = fitting
        self.policy = policy
        self.max_model_len = max_model_len
        self.sequences = sequences
        self.started = False
        self.lightnings_handlers: Handlers = {}
        self._users_handlers = users_handlers(trainer)
        self._reward_models: list[Frozen] = []
        self._cleanup = ExitStack()

    def start(self) -> None:
        """When the model is on its device and a checkpoint has been restored."""
        trainer, policy, options = self._trainer, self.policy, self._options
        if trainer.state.fn == "fit":
            self.lightnings_handlers = take_over_signals(trainer, self._users_handlers)
        policy.ready(options.offloads_frozen_models)
        self._place_reward_models()
        if trainer.state.fn == "fit":
            self._fitting.refuse_what_cannot_fit()
        self.loop = self._cleanup.enter_context(closing(BackgroundLoop()))
        self.pool = Pool()
        context = self._context()
        host = TrainerHost(trainer, policy.model, options.offload, self._engine_demand())
        self.placement = self._cleanup.enter_context(closing(options.engine.place(host, self.pool, context)))
        with world(trainer).together():
            if self._collects:
                self._start_services(context)
        with self._reward_models_present():  # so that the engine leaves room for them
            self.placement.start(
                max_model_len=self.max_model_len,
                record_routing=options.replay_routing,
                processor=policy.codec.vision.processor if policy.codec.vision else None,
                max_sequences=self.sequences,
            )
        self.collector = Collector(
            loop=self.loop,
            pool=self.pool,
            runner=options.runner,
            scorer=options.scorer,
            reference=policy.reference_service,
            needs_rewards=policy.algorithm.uses_rewards,
        )
        self._cleanup.enter_context(sparing_old_objects(trainer.strategy.root_device))
        self._cleanup.callback(self._close_collector)
        self.started = True

    @contextmanager
    def awake(self, order: Order, probe: bool = False) -> Iterator[Wake]:
        """The engines have the trainer's present weights inside the block, and colocated ones sleep after it.

        With `probe`, each engine also samples a few tokens for the logprob check.
        """
        self.loop.call(partial(self.pool.limit, self._options.max_requests, self._options.val_max_requests))
        wake = Wake(self._trainer, self.loop, self.placement, self.collector, order)
        with self._reward_models_present(), self.placement.awake() as engine_seconds:
            probes = self.loop.submit(self.collector.probe(order)) if probe and self._collects else None
            yield wake
            with world(self._trainer).together():
                wake.probes = probes.result() if probes else []
        wake.seconds.update(engine_seconds)

    def close(self) -> None:
        self._cleanup.close()

    @property
    def _collects(self) -> bool:
        """Whether any prompts fall to this rank."""
        return bool(self.placement.own_share(list(range(self._trainer.world_size))))

    def _engine_demand(self) -> EngineDemand:
        """A model with recurrent layers counts as if all its layers kept keys and values."""
        team = self._options.engine.team_size
        token = estimated_bytes(self.policy.model, engine_dtype(self._trainer).itemsize)
        return EngineDemand(team, self.sequences, self.max_model_len * token.keys / team)

    def _context(self) -> RunContext:
        strategy = self._trainer.strategy
        return RunContext(
            device=strategy.root_device,
            devices=getattr(strategy, "parallel_devices", None) or [strategy.root_device],
            loop=self.loop,
            log_dir=local_log_dir(self._trainer),
            tokenizer=self.policy.codec.tokenizer,
        )

    def _start_services(self, context: RunContext) -> None:
        """A remote reference, judges and the like. Several data sets may share one."""
        parts = [self.policy.reference_service, *(reward.func for reward in self._options.scorer.rewards)]
        services = {id(part): part for part in parts if isinstance(part, Service)}
        for service in services.values():
            self._cleanup.callback(service.close)
            service.start(context)

    def _place_reward_models(self) -> None:
        device = self._trainer.strategy.root_device
        funcs = [reward.func for reward in self._options.scorer.rewards]
        for model in {func.model.to(device) for func in funcs if isinstance(func, RewardModel)}:
            frozen = Frozen(model, device, self._options.offloads_frozen_models)
            self._cleanup.callback(frozen.close)
            self._reward_models.append(frozen)

    @contextmanager
    def _reward_models_present(self) -> Iterator[None]:
        with ExitStack() as present:
            for model in self._reward_models:
                present.enter_context(model.present())
            yield

    def _close_collector(self) -> None:
        wait([self.loop.submit(self.collector.close())], timeout=_SECONDS_TO_CLOSE)
