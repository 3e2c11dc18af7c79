"""Tells whether a function gives the same result in another process: it must reach nothing that can change.

In doubt the answer is no. The function then runs in the trainer, where it is always right.
"""

import ast
import builtins
import dis
import inspect
import re
import sys
import textwrap
from _sitebuiltins import Quitter
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import PosixPath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, re.Pattern, Fraction, PosixPath, Quitter)
_LIBRARIES = frozenset(
    """
    ast base64 bisect builtins collections contextlib csv ctypes datetime difflib fractions functools genericpath
    hashlib heapq io itertools json math operator os pathlib posix posixpath re signal statistics string subprocess sys
    tempfile textwrap threading time traceback typing unicodedata zlib latex2sympy2_extended math_verify sympy
    """.split()
)
# Ways to the process's own state, through those libraries.
_STATEFUL_NAMES = frozenset(
    "__dict__ __import__ breakpoint environ getenv globals hash input modules setattr vars".split()
)
_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR")
_EVALUATORS = ("eval", "exec")


@dataclass
class Parts:
    """What a stateless function is made of."""

    functions: set[FunctionType] = field(default_factory=set)  # the user's own
    imports: set[str] = field(default_factory=set)  # inside those


class _Uses(NamedTuple):
    global_names: frozenset[str]
    imports: frozenset[str]


def stateless_parts(function: Any) -> Parts | None:
    parts = Parts()
    return parts if _is_fixed(function, parts) else None


def _is_fixed(value: Any, parts: Parts) -> bool:
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(_is_fixed(one, parts) for one in value)
    if kind is partial:
        return _is_fixed((value.func, value.args, *value.keywords.values()), parts)
    if kind is FunctionType and not (_is_library(value.__globals__.get("__name__")) and value.__closure__ is None):
        return _is_stateless(value, parts)
    if kind is ModuleType:
        return _is_library(value.__name__)
    if kind in (FunctionType, BuiltinFunctionType) or isinstance(value, type):
        return _is_library(value.__module__) and getattr(sys.modules[value.__module__], value.__name__, None) is value
    return kind in _CONSTANTS


def _is_library(module: str | None) -> bool:
    if module == "lightning_rollout.rewards.builtin":  # sent by name, which is far quicker than by value
        return True
    return bool(module) and str(module).lstrip("_").partition(".")[0] in _LIBRARIES


def _is_stateless(function: FunctionType, parts: Parts) -> bool:
    if function in parts.functions:
        return True
    parts.functions.add(function)
    if (uses := _uses(function.__code__)) is None:
        return False
    parts.imports |= uses.imports
    try:
        enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # not assigned yet
        return False
    named = [function.__globals__.get(name, getattr(builtins, name, None)) for name in uses.global_names]
    attached = (*(function.__kwdefaults__ or {}).values(), *vars(function).values())
    return _is_fixed((*named, *enclosed, function.__defaults__, *attached), parts)


@lru_cache(1024)
def _uses(code: CodeType) -> _Uses | None:
    """None if the code itself may change something outside the call."""
    names, imports, nested = set[str](), set[str](), [code]
    for inner in nested:
        nested += [one for one in inner.co_consts if isinstance(one, CodeType)]
        if _STATEFUL_NAMES & set(inner.co_names) or inner.co_flags & inspect.CO_COROUTINE:
            return None
        for instruction in dis.get_instructions(inner):
            operation, argument = instruction.opname, instruction.argval
            if operation in _WRITES or (operation in ("STORE_DEREF", "DELETE_DEREF") and argument in code.co_freevars):
                return None
            if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.add(argument)
            elif operation == "IMPORT_NAME":
                imports.add(argument)
    if not all(map(_is_library, imports)) or (names & set(_EVALUATORS) and _evaluates_among_its_globals(code)):
        return None
    return _Uses(frozenset(names), frozenset(imports))


def _evaluates_among_its_globals(code: CodeType) -> bool:
    """`eval(text)` can reach anything in its module, and `eval(text, {})` cannot."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):
        return True
    confined = [node.func for node in nodes if isinstance(node, ast.Call) and len(node.args) > 1]
    return any(isinstance(node, ast.Name) and node.id in _EVALUATORS and node not in confined for node in nodes)
