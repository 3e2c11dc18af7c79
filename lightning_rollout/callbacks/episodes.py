"""The callback that writes sampled episodes to Parquet files."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_rollout.monitoring.reporter import evaluation_stage
from lightning_rollout.records import ExperienceBatch, as_json
from lightning_rollout.utils.disk import set_aside, writing_whole


class SaveEpisodes(Callback):
    """A callback that writes every sampled episode, with its rewards, to Parquet files.

    There is a file for each batch and rank, as `<stage>/<step>-<batch>-<rank>.parquet`. A resumed run replaces the
    files of the steps that it repeats. A new run, or an evaluation that would replace files, first renames the
    earlier folders to `<stage>-<n>`.

    Args:
        dirpath: The folder that holds the stages' folders.

    Example::

        trainer = L.Trainer(callbacks=[RolloutCallback("math"), SaveEpisodes("episodes")])
        trainer.test(model, datamodule=data)
        episodes = pyarrow.parquet.read_table("episodes/test")
    """

    def __init__(self, dirpath: str | os.PathLike[str]) -> None:
        self.dirpath = Path(dirpath)
        self._is_first_batch = False

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_first_batch = True

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._write(trainer, "train", batch, batch_idx)

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._write(trainer, evaluation_stage(trainer), batch, batch_idx)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def _set_earlier_runs_aside(self, trainer: Trainer, stage: str) -> None:
        if trainer.state.fn != "fit":
            if any((self.dirpath / stage).glob(f"{trainer.global_step:08}-*")):
                set_aside(self.dirpath / stage)
        elif trainer.global_step == 0:
            set_aside(self.dirpath / "train")
            set_aside(self.dirpath / "val")

    def _write(self, trainer: Trainer, stage: str, batch: ExperienceBatch, place: int) -> None:
        import pyarrow as arrow
        from pyarrow import parquet

        if self._is_first_batch:
            self._is_first_batch = False
            if trainer.is_global_zero:
                self._set_earlier_runs_aside(trainer, stage)
            trainer.strategy.barrier()
        if batch.repeated or not batch.groups:
            return
        rows = [
            {
                "step": trainer.global_step,
                "set": group.prompt.source,
                "row": group.prompt.index,
                "sample": sample,
                "prompt": group.prompt.text,
                "completion": episode.text,
                "messages": as_json(episode.messages or []),
                "completion_ids": episode.token_ids,
                "finish_reason": episode.finish_reason,
                "reward": episode.reward,
                **{f"rewards/{name}": score for name, score in episode.scores.items()},
            }
            for group in batch.groups
            for sample, episode in enumerate(group.episodes)
        ]
        table = arrow.Table.from_pylist(rows)
        # A reward that applied to no row here must have the same type as in the other files.
        types = {name: arrow.float64() for name in table.column_names if "reward" in name}
        types["completion_ids"] = arrow.list_(arrow.int64())
        schema = arrow.schema(one.with_type(types.get(one.name, one.type)) for one in table.schema)
        file = self.dirpath / stage / f"{trainer.global_step:08}-{place:06}-{trainer.global_rank}.parquet"
        with writing_whole(file) as partial:
            parquet.write_table(table.cast(schema), partial)
