"""Runs the `lightning-rollout` command as a process, and reads its metrics."""

import csv
import json
import subprocess
import sys
from pathlib import Path

from tests import tiny

COMMAND = Path(sys.executable).with_name("lightning-rollout")


def run(*overrides, command=(COMMAND,), **options):
    result = subprocess.run([*command, "paths.output_dir=out", *overrides], capture_output=True, text=True, **options)
    return result.returncode, result.stdout + result.stderr


def tiny_run(model_folder, *overrides, engine="transformers", **options):
    rows = [row | {"question": row["prompt"]} for row in tiny.make_rows(20)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    small = [
        "data.train=rows.jsonl",
        "data.prompts_per_step=2",
        "rollout.max_completion_length=6",
        "trainer.max_steps=2",
    ]
    if not any(override.startswith("experiment=") for override in overrides):
        small.append("experiment=last_word")
    status, output = run(f"model.name={model_folder}", f"engine={engine}", *small, *overrides, **options)
    assert status == 0, output
    return output


def logged(name, file="metrics.csv"):
    return [float(row[name]) for row in csv.DictReader(Path("out", file).read_text().splitlines()) if row.get(name)]
