"""What a module's code does with its own attributes, read from the source of its class."""

import ast
import functools
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import torch

# What tells of a tensor, and not of its values.
_DESCRIPTIVE = {"dtype", "device", "shape", "size", "ndim", "is_cuda", "requires_grad"}
_BRANCHES = (ast.If, ast.IfExp)


class Uses(NamedTuple):
    """Each is a set of attributes' names. All are empty for a class whose source is not there."""

    called: set[str]
    """Children that some method calls, or hands to other code."""
    weight_read: set[str]
    """Children whose weight the forward pass computes with by itself, in eval mode."""
    weight_always_read: set[str]
    """Of those, the ones for which it does so outside any branch."""
    read: set[str]
    written: set[str]
    written_in_eval: set[str]
    """What the forward pass writes in eval mode."""


class _Use(NamedTuple):
    """One `self.name` in a method."""

    name: str
    path: list[ast.AST]  # from that expression outwards
    is_conditional: bool
    is_for_training: bool


@functools.lru_cache(maxsize=1024)
def uses_in(cls: type) -> Uses:
    methods: dict[str, list[_Use]] = {}
    for owner in cls.__mro__[: cls.__mro__.index(torch.nn.Module)]:
        for name, member in vars(owner).items():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and name != "__init__":
                methods.setdefault(name, []).extend(_uses_of(function))
    uses = Uses(set(), set(), set(), set(), set(), set())
    for use in (use for each in methods.values() for use in each):
        (uses.written if _writes(use.path) else uses.read).add(use.name)
        if _passes_on(use.path):
            uses.called.add(use.name)
    for use in _reached(methods, "forward", set()):
        if use.is_for_training:
            continue
        if _reads_weight(use.path):
            uses.weight_read.add(use.name)
            if not use.is_conditional:
                uses.weight_always_read.add(use.name)
        if _writes(use.path):
            uses.written_in_eval.add(use.name)
    return uses


def _reached(methods: dict[str, list[_Use]], name: str, callers: set[str]) -> Iterator[_Use]:
    """The uses in a method, and in the methods that it calls."""
    for use in methods.get(name, ()) if name not in callers else ():
        yield use
        for inner in _reached(methods, use.name, callers | {name}):
            yield inner._replace(
                is_conditional=inner.is_conditional or use.is_conditional,
                is_for_training=inner.is_for_training or use.is_for_training,
            )


def _uses_of(function: object) -> list[_Use]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))  # type: ignore[arg-type]
    except (OSError, TypeError, SyntaxError):  # it was typed in, or generated
        return []
    found = []
    stack: list[list[ast.AST]] = [[tree]]
    while stack:
        path = stack.pop()
        stack += ([child, *path] for child in ast.iter_child_nodes(path[0]))
        if name := _attribute_in(path[0]):
            is_conditional = any(isinstance(node, _BRANCHES) for node in path)
            is_for_training = any(map(_is_branch_for_training, path, path[1:]))
            found.append(_Use(name, path, is_conditional, is_for_training))
    return found


def _is_branch_for_training(node: ast.AST, outer: ast.AST) -> bool:
    if not isinstance(outer, _BRANCHES) or node is outer.test:
        return False
    in_body = node is outer.body or (isinstance(outer.body, list) and node in outer.body)
    is_joined = isinstance(outer.test, ast.BoolOp) and isinstance(outer.test.op, ast.And) == in_body
    tests = outer.test.values if isinstance(outer.test, ast.BoolOp) and is_joined else [outer.test]
    return ("self.training" if in_body else "not self.training") in map(ast.unparse, tests)


def _attribute_in(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
        case ast.Call(ast.Attribute(ast.Name("self"), "register_buffer"), [ast.Constant(name), *_]):
            return str(name)
    return None


def _passes_on(path: list[ast.AST]) -> bool:
    """Whether it is used in any way but to look at one of its attributes."""
    match path[1]:
        case ast.Attribute(attr=name):
            return name in ("forward", "__call__")
        case ast.Compare() | ast.Call(func=ast.Name("isinstance" | "hasattr")):
            return False
    return True


def _reads_weight(path: list[ast.AST]) -> bool:
    if not (isinstance(path[1], ast.Attribute) and path[1].attr == "weight"):
        return False
    if isinstance(path[2], ast.Attribute):
        return path[2].attr not in _DESCRIPTIVE
    return _passes_on(path[1:])


def _writes(path: list[ast.AST]) -> bool:
    """As `self.x = ...`, `self.x[i] += ...`, `self.x.data.copy_(...)` and register_buffer do."""
    if isinstance(path[0], ast.Call):
        return True
    for node, outer in itertools.pairwise(path):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return True
        if not isinstance(outer, ast.Attribute | ast.Subscript) or outer.value is not node:
            return isinstance(node, ast.Attribute) and node is not path[0] and node.attr[-1] == "_"
    return False
