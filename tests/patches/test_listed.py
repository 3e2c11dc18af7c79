"""Every patch has a line in the docs and a contract test."""

import ast
import re

import pytest

from tests.support.paths import ROOT

MODULES = sorted((ROOT / "lightning_rollout/patches").glob("[a-z]*.py"))


def public_names(module):
    names = set()
    for node in ast.parse(module.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            names.add(node.targets[0].id)
    return {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.stem)
def test_the_docs_list_just_what_there_is(module):
    sections = (ROOT / "docs/patches.md").read_text().split("\n## ")
    (section,) = [one for one in sections if one.startswith(f"`{module.name}`")]
    first_column = " ".join(re.findall(r"^\| (.+?) \|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_column)) == public_names(module)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.stem)
def test_a_contract_test_uses_each_name(module):
    words = re.findall(r"\w+", (ROOT / f"tests/patches/test_{module.name}").read_text())
    assert public_names(module) - set(words) == set()
