"""Reads the source in vLLM's own wheel, which cannot be imported without a GPU."""

import ast
import zipfile
from contextlib import suppress
from functools import cache

from tests.support.paths import ROOT


@cache
def wheel():
    files = sorted(ROOT.glob(".venv/vllm-*/vllm-*.whl"))
    assert files, "`make test` downloads the wheel."
    return zipfile.ZipFile(files[-1])


@cache
def sources():
    """By module."""
    names = [name for name in wheel().namelist() if name.endswith(".py")]
    return {name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): name for name in names}


@cache
def text(module):
    return wheel().read(sources()[module]).decode()


def statements(body):
    for node in body:
        yield node
        if isinstance(node, ast.If | ast.Try):
            yield from statements(node.body + node.orelse)


def defined_by(node):
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [target.id for target in targets if isinstance(target, ast.Name)]


@cache
def find(module, name):
    """The module that defines it and the definition, through re-exports. Raises LookupError if there is none."""
    if f"{module}.{name}" in sources():
        return f"{module}.{name}", None
    for node in statements(ast.parse(text(module)).body):
        if name in defined_by(node):
            return module, node
        if isinstance(node, ast.ImportFrom):
            package = sources()[module].split("/")[: -node.level] if node.level else []
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return find(".".join([*package, *filter(None, [node.module])]), alias.name)
    raise LookupError(f"{module} has no {name}")


def members(module, name):
    """Of a class and its bases in vLLM: fields, methods, and what those set on `self`."""
    (module, definition), found = find(module, name), {}
    for base in definition.bases:
        with suppress(LookupError):
            found |= members(module, ast.unparse(base).partition("[")[0])
    assigned = [
        one for one in ast.walk(definition) if isinstance(one, ast.Attribute) and isinstance(one.ctx, ast.Store)
    ]
    found |= {one.attr: one for one in assigned if ast.unparse(one.value) == "self"}
    return found | {name: node for node in definition.body for name in defined_by(node)}


def parameters(function):
    return [argument.arg for argument in function.args.args + function.args.kwonlyargs]
