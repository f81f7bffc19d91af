"""Finds how a module's code uses its own attributes, by parsing the source of its class.

A class whose source is unavailable appears to use none.
"""

import ast
import functools
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

# Attributes that give a tensor's metadata, and not its values.
_DESCRIPTIVE = {"dtype", "device", "shape", "size", "ndim", "is_cuda", "requires_grad"}
_SAFE_BUILTINS = {"hasattr": hasattr, "getattr": getattr}


class AttrUse(NamedTuple):
    """One `self.name` in a method."""

    name: str
    path: list[ast.AST]  # from that expression outwards
    conditions: tuple[tuple[ast.expr, bool], ...]  # each enclosing `if` test, and its outcome

    def calls(self) -> bool:
        """Whether this may call the attribute. Passing it on counts; reading a field does not."""
        return _passes_on(self.path)

    def reads_weight(self) -> bool:
        if not (isinstance(self.path[1], ast.Attribute) and self.path[1].attr == "weight"):
            return False
        if isinstance(self.path[2], ast.Attribute):
            return self.path[2].attr not in _DESCRIPTIVE
        return _passes_on(self.path[1:])

    def writes(self) -> bool:
        """True for `self.x = y`, `self.x[i] += y`, `self.x.data.copy_(y)` and register_buffer."""
        if isinstance(self.path[0], ast.Call):
            return True
        for node, outer in itertools.pairwise(self.path):
            if isinstance(getattr(node, "ctx", None), ast.Store):
                return True
            if not isinstance(outer, ast.Attribute | ast.Subscript) or outer.value is not node:
                is_method = isinstance(node, ast.Attribute) and node is not self.path[0]
                return is_method and ast.unparse(node).endswith("_")
        return False

    def is_reached(self, module: Any) -> bool | None:
        """Whether this use runs in eval mode, or None if that is unknown. `module` may be None."""
        outcomes = [(_outcome_of(test, module), wanted) for test, wanted in self.conditions]
        if any(found is not None and found != wanted for found, wanted in outcomes):
            return False
        return None if any(found is None for found, _ in outcomes) else True


@functools.lru_cache(maxsize=1024)
def _methods_of(cls: type) -> dict[str, list[AttrUse]]:
    methods: dict[str, list[AttrUse]] = {}
    for owner in cls.__mro__[: cls.__mro__.index(torch.nn.Module)]:
        for name, member in vars(owner).items():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and name != "__init__":
                methods.setdefault(name, []).extend(_uses_in(function))
    return methods


def uses_of(cls: type, name: str) -> list[AttrUse]:
    """Returns the uses of the attribute in any method but the constructor."""
    return [use for uses in _methods_of(cls).values() for use in uses if use.name == name]


def uses_in_forward(cls: type, name: str) -> list[AttrUse]:
    """Returns the uses of the attribute in `forward`, and in the methods that it calls."""
    return [use for use in _reached(_methods_of(cls), "forward", set()) if use.name == name]


def _reached(
    methods: dict[str, list[AttrUse]], method: str, callers: set[str]
) -> Iterator[AttrUse]:
    for use in methods.get(method, ()) if method not in callers else ():
        yield use
        for inner in _reached(methods, use.name, callers | {method}):
            yield inner._replace(conditions=use.conditions + inner.conditions)


def _uses_in(function: Any) -> Iterator[AttrUse]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):  # the function was typed in, or generated
        return
    stack: list[list[ast.AST]] = [[tree]]
    while stack:
        path = stack.pop()
        stack += ([child, *path] for child in ast.iter_child_nodes(path[0]))
        if name := _attribute_in(path[0]):
            conditions = (
                (outer.test, node in (outer.body if isinstance(outer, ast.If) else [outer.body]))
                for node, outer in itertools.pairwise(path)
                if isinstance(outer, ast.If | ast.IfExp) and node is not outer.test
            )
            yield AttrUse(name, path, tuple(conditions))


def _attribute_in(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
        case ast.Call(ast.Attribute(ast.Name("self"), "register_buffer"), [ast.Constant(name), *_]):
            return str(name)
    return None


def _passes_on(path: list[ast.AST]) -> bool:
    match path[1]:
        case ast.Attribute(attr=name):
            return name in ("forward", "__call__")
        case ast.Compare() | ast.Call(func=ast.Name("isinstance" | "hasattr")):
            return False
    return True


def _outcome_of(test: ast.expr, module: Any) -> bool | None:
    """Evaluates a test for eval mode. Returns None if it needs more than `self`'s attributes."""
    match test:
        case ast.Attribute(ast.Name("self"), "training"):
            return False
        case ast.UnaryOp(ast.Not(), operand):
            return None if (found := _outcome_of(operand, module)) is None else not found
        case ast.BoolOp(operator, values):
            deciding = isinstance(operator, ast.Or)
            outcomes = [_outcome_of(value, module) for value in values]
            return deciding if deciding in outcomes else None if None in outcomes else not deciding
    calls = (node.func for node in ast.walk(test) if isinstance(node, ast.Call))
    if module is None or not all(ast.unparse(function) in _SAFE_BUILTINS for function in calls):
        return None
    try:
        code = compile(ast.Expression(test), "<condition>", "eval")
        return bool(eval(code, {"__builtins__": _SAFE_BUILTINS, "self": module}))
    except Exception:  # the test uses a local variable, or an attribute that is not set yet
        return None
