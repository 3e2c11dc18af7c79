"""The tests mirror the package, and share code only through modules that hold no tests."""

import ast

from tests.support.paths import ROOT

TESTS = ROOT / "tests"


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module or ''}.{alias.name}" for alias in node.names)


def test_no_module_imports_a_test_module():
    test_modules = {file.stem for file in TESTS.rglob("test_*.py")}
    found = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file in TESTS.rglob("*.py")
        for name in imported_names(file)
        if test_modules.intersection(name.split("."))
    ]
    assert not found, "Move what they share to tests/support."


def test_every_folder_of_tests_has_a_counterpart_in_the_package():
    folders = {file.parent.relative_to(TESTS) for file in TESTS.rglob("test_*.py")}
    assert not {folder for folder in folders if not (ROOT / "lightning_rollout" / folder / "__init__.py").exists()}
