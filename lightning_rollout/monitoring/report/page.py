"""Writes a run's history as one HTML file, with no script and nothing to fetch."""

from functools import cache
from pathlib import Path

from jinja2 import StrictUndefined, Template

from lightning_rollout.monitoring.report import charts
from lightning_rollout.monitoring.report.history import PHASES, History
from lightning_rollout.utils.disk import writing_whole

_STAGES = {"train": "Training", "val": "Validation", "test": "Test", "predict": "Prediction"}


def write_page(file: Path, history: History, title: str, status: str) -> None:
    curves = history.curves

    def by_stage(name: str) -> dict[str, charts.Curve | None]:
        return {
            "training": curves.get(name),
            "validation": curves.get(f"val/{name}"),
            "test": curves.get(f"test/{name}"),
        }

    gap = {"engine against trainer": curves.get("sampling/sampling_logp_difference/mean")}
    laid_out = [
        charts.lay_out("Reward", by_stage("reward")),
        charts.lay_out("Tokens in an episode", by_stage("completions/mean_length")),
        charts.lay_out("Mean logprob gap", dict(gap)),
        charts.lay_out("Seconds by phase", {phase: curves.get(f"time/{phase}") for phase in PHASES}, stacked=True),
    ]
    page = _template().render(
        title=title,
        status=status,
        rewards={stage: curve[1] for stage, curve in by_stage("reward").items() if curve},
        charts=list(filter(None, laid_out)),
        frame=charts,
        stages={name: history.rollouts[stage] for stage, name in _STAGES.items() if stage in history.rollouts},
    )
    with writing_whole(file) as partial:
        partial.write_text(page, "utf-8", errors="replace")


@cache
def _template() -> Template:
    text = Path(__file__).with_name("page.html").read_text("utf-8")
    return Template(text, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined)
