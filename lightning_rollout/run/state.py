"""The callback's part of a checkpoint, and what a resumed run makes of it."""

from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lightning_rollout.errors import InputError
from lightning_rollout.monitoring.reporter import Reporter
from lightning_rollout.patches.lightning import batches_in_checkpoint
from lightning_rollout.patches.peft import lora_scalings
from lightning_rollout.policy.fingerprint import Fingerprint, vocabulary_digest
from lightning_rollout.rollout.coordinator import Coordinator
from lightning_rollout.rollout.schedule import Schedule, Shape
from lightning_rollout.run.optimizer_settings import Settings, apply_changes, optimizer_settings
from lightning_rollout.run.settings import report_change
from lightning_rollout.strategies.checkpoints import batches_trained, move_within_epoch
from lightning_rollout.strategies.kinds import world
from lightning_rollout.training.policy import Policy

FORMAT_VERSION = 7
_ADDED_SINCE_FORMAT_1: dict[str, Any] = {
    "kl_coef": None,
    "unfinished": [],
    "endpoint": None,
    "window": None,
    "curves": {},
    "settings": {},
    "optimizer": None,
    "identity": {},
    "schedule": None,
    "sampler": None,
}


@dataclass
class RunState:
    trainer: Trainer
    policy: Policy
    coordinator: Coordinator
    reporter: Reporter
    settings: dict[str, Any]
    data_digest: str
    seed_is_chosen: bool  # else a resumed run keeps the checkpoint's
    _optimizer: Settings | None = None
    _optimizer_kinds: list[str] | None = None
    _resumed: dict[str, Any] | None = None

    def begin_fit(self) -> None:
        """When the optimizers have been made, and not yet restored."""
        self._optimizer = optimizer_settings(self.trainer)
        kinds = [_kind(optimizer) for optimizer in self.trainer.optimizers]
        self._optimizer_kinds = kinds
        saved = self._resumed and self._resumed["identity"].get("optimizers")
        if saved and saved != kinds:
            raise InputError(f"The checkpoint holds the state of {saved}, which cannot go on as {kinds}.")

    def begin_training(self) -> None:
        """When all has been restored."""
        if self._resumed and self._optimizer:
            apply_changes(self.trainer, self._optimizer, self._resumed["optimizer"])
        self._resumed = None
        if self.trainer.enable_autolog_hparams:
            for logger in self.trainer.loggers:
                logger.log_hyperparams(self.settings | {"seed": self.coordinator.seed})

    def state_dict(self) -> dict[str, Any]:
        coordinator = self.coordinator
        start = self.policy.start.fingerprint
        _, updates = coordinator.schedule.locate(batches_trained(self.trainer))
        own = {
            "format": FORMAT_VERSION,
            "seed": coordinator.seed,
            "initial_validation": self.reporter.initial_validation,
            "curves": deepcopy(self.reporter.report.history.curves),
            "settings": self.settings,
            "optimizer": self._optimizer,
            "identity": self._identity | {"model": list(start) if start else None, "optimizers": self._optimizer_kinds},
            "schedule": asdict(coordinator.schedule),
        }
        of_source = {"endpoint": None, "window": None, "sampler": None} | coordinator.source_state()
        return own | of_source | coordinator.experience.state_dict(has_updates_to_go=updates > 0)

    def load(self, saved: dict[str, Any], checkpoint: dict[str, Any]) -> None:
        """It may change the checkpoint's counts of batches, which Lightning reads later."""
        if saved["format"] > FORMAT_VERSION:
            raise InputError(f"The checkpoint has format {saved['format']}: upgrade lightning-rollout to open it.")
        state = _ADDED_SINCE_FORMAT_1 | saved
        is_fit = self.trainer.state.fn == "fit"
        with world(self.trainer).together():
            self._refuse_other_parts(state["identity"], is_fit)
        self.reporter.initial_validation = state["initial_validation"]
        self.reporter.report.history.curves = deepcopy(state["curves"])
        if not self.seed_is_chosen:
            self.coordinator.seed = state["seed"]
        if not is_fit:
            return
        changed = self._report_changes(state["settings"] | {"seed": state["seed"]})
        self._keep_new_patience(checkpoint["callbacks"])
        if "data.val" in changed:
            self.reporter.initial_validation = {}
        if "algorithm.beta" in changed:
            state["kl_coef"] = None
        self._find_place(state, checkpoint, any(name.startswith("algorithm.") for name in changed))
        self.coordinator.experience.load_state_dict(state)
        self.coordinator.source = self.coordinator.source.restored(state)
        self._resumed = {"optimizer": state["optimizer"], "identity": state["identity"]}

    @cached_property
    def _identity(self) -> dict[str, Any]:
        scalings = lora_scalings(self.policy.model)
        return {
            "tokenizer": vocabulary_digest(self.policy.codec.tokenizer),
            "adapter_scales": sorted({float(scale) for scaling in scalings for scale in scaling.values()}),
            "data": self.data_digest,
        }

    def _is_other(self, identity: dict[str, Any], part: str) -> bool:
        return part in identity and identity[part] != self._identity[part]

    def _refuse_other_parts(self, identity: dict[str, Any], is_fit: bool) -> None:
        if self._is_other(identity, "tokenizer"):
            raise InputError("The checkpoint was trained with another tokenizer, whose ids stand for other text.")
        if self._is_other(identity, "adapter_scales"):
            raise InputError(
                f"The checkpoint's adapter is scaled by {identity['adapter_scales']}, and this one by "
                f"{self._identity['adapter_scales']}, which would make it another policy. Keep its `lora_alpha`."
            )
        if is_fit and identity.get("model"):
            self.policy.start.resume(Fingerprint(*identity["model"]))

    def _report_changes(self, before: dict[str, Any]) -> list[str]:
        now = self.settings | {"seed": self.coordinator.seed}
        changed = [name for name, value in now.items() if before.get(name, value) != value]
        for name in changed:
            report_change(name, before[name], now[name])
        return changed

    def _keep_new_patience(self, states: dict[str, Any]) -> None:
        """Lightning would restore the checkpoint's."""
        for callback in self.trainer.early_stopping_callbacks:
            state = states.get(callback.state_key)
            if state and state["patience"] != callback.patience:
                report_change("Early stopping's patience", state["patience"], callback.patience)
                state["patience"] = callback.patience

    def _find_place(self, state: dict[str, Any], checkpoint: dict[str, Any], algorithm_changed: bool) -> None:
        coordinator = self.coordinator
        shape = coordinator.schedule.shape
        batches = batches_in_checkpoint(checkpoint)
        if saved := state["schedule"]:
            coordinator.schedule = Schedule(**saved | {"shape": Shape(**saved["shape"])})
        seen = coordinator.schedule.prompts_seen(batches)
        if self._is_other(state["identity"], "data"):
            rank_zero_info("The training prompts differ from the checkpoint's, so they begin at their start.")
            state.update(window=None, unfinished=[], sampler=None)
            self._go_on_from(Schedule(shape, batches), checkpoint)
            return
        if coordinator.seed != state["seed"]:
            coordinator.schedule.keep_order(seen, state["seed"])
        if coordinator.schedule.shape != shape or algorithm_changed:
            state["unfinished"] = []
            moved = replace(coordinator.schedule, shape=shape, first_batch=batches, first_prompt=seen)
            self._go_on_from(moved, checkpoint)

    def _go_on_from(self, schedule: Schedule, checkpoint: dict[str, Any]) -> None:
        """Lightning's epoch then ends with the data's, as nearly as whole updates allow."""
        shape = schedule.shape
        limit = self.trainer.limit_train_batches
        self.coordinator.schedule = schedule
        if not (isinstance(limit, float) and limit == 1):  # its epochs are not the data's
            move_within_epoch(checkpoint, 0, ends_epoch=False)
            return
        batch = schedule.first_step_in_epoch * shape.updates_per_rollout
        ends_epoch = schedule.first_prompt > 0 and schedule.first_prompt % shape.prompts_per_epoch == 0
        move_within_epoch(checkpoint, batch - batch % shape.accumulation, ends_epoch)


def _kind(optimizer: Any) -> str:
    """DeepSpeed puts an optimizer of its own around the module's."""
    return type(getattr(optimizer, "optimizer", optimizer)).__name__
