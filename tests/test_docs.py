"""The docs' examples run, with a tiny model and fewer steps."""

import json
import re
from pathlib import Path

import pytest

import lightning_rollout.callback
from tests import tiny
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_trains_and_validates(name, model_folder, transformers_engine, monkeypatch):
    monkeypatch.setattr(lightning_rollout.callback, "make_engine", lambda _: transformers_engine)
    for file in ("train.jsonl", "test.jsonl"):
        Path(file).write_text(json.dumps([{"question": word, "answer": "1"} for word in tiny.WORDS[:3]]))
    code = (
        EXAMPLES[name].replace("Qwen/Qwen2.5-0.5B-Instruct", str(model_folder)).replace("max_steps=200", "max_steps=2")
    )
    code = code.replace("max_completion_length=512", "max_completion_length=8")
    code = code.replace('RolloutCallback("math")', 'RolloutCallback("math", max_completion_length=8)')
    names = {}
    exec(code.replace("L.Trainer(", "L.Trainer(devices=1, "), names)
    assert names["model"].trainer.global_step == 2
    assert "val/reward" in names["model"].trainer.callback_metrics


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
