"""What can be known about an expression without running it."""

from __future__ import annotations

import ast
import contextlib
import inspect
import operator
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

from paceline._internal.cli.doctor import interface, versions
from paceline._internal.cli.doctor.interface import Missing, Ref
from paceline._internal.compat.version import reported_version


@dataclass(frozen=True)
class Constant:
    """A plain value.

    Attributes:
        is_fixed: It follows from the drop-in itself. Other constants are the project's, which may change them.
        from_version: It follows from the version that the drop-in reports.
    """

    value: Any
    is_fixed: bool = False
    from_version: bool = False


Value = Ref | Missing | Constant | None
Scope = MutableMapping[str, Value]  # Keys are names, or dotted names such as `self.accelerator`.

_OPERATORS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.GtE: operator.ge,
    ast.Gt: operator.gt,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}
_NEVER_TRUE = frozenset({"TYPE_CHECKING", "is_megatron_lm_available"})


def dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        return (parent := dotted(node.value)) and f"{parent}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def text_of(value: Value) -> str | None:
    return value.value if isinstance(value, Constant) and isinstance(value.value, str) else None


def decide(test: ast.expr, scope: Scope) -> Constant | None:
    """The outcome of a condition, if it is the same in every run on the drop-in."""
    value = evaluate(test, scope)
    if isinstance(value, Constant) and value.is_fixed:
        return Constant(bool(value.value), True, value.from_version)
    return None


def evaluate(node: ast.AST, scope: Scope) -> Value:
    """`None` stands for a value that only running the code would show."""
    match node:
        case ast.Constant(value):
            return Constant(value)
        case ast.Name() | ast.Attribute() if last_name(node) in _NEVER_TRUE:
            return Constant(False, is_fixed=True)
        case ast.Name(name):
            return scope.get(name, Constant(int) if name == "int" else None)
        case ast.Attribute(owner, name):
            path = dotted(node)
            return scope[path] if path is not None and path in scope else attribute(evaluate(owner, scope), name)
        case ast.Tuple(items) | ast.List(items):
            kind = tuple if isinstance(node, ast.Tuple) else list
            return _apply(lambda *values: kind(values), *(evaluate(item, scope) for item in items))
        case ast.Slice(lower, upper, step):
            parts = (evaluate(part, scope) if part else Constant(None) for part in (lower, upper, step))
            return _apply(slice, *parts)
        case ast.Subscript(container, index):
            return _apply(operator.getitem, evaluate(container, scope), evaluate(index, scope))
        case ast.GeneratorExp(ast.Call(function, [ast.Name()]), [ast.comprehension(iter=source, ifs=[])]) | (
            ast.ListComp(ast.Call(function, [ast.Name()]), [ast.comprehension(iter=source, ifs=[])])
        ):
            return _apply(versions.CONVERTERS["map"], evaluate(function, scope), evaluate(source, scope))
        case ast.UnaryOp(ast.Not(), operand):
            return _apply(operator.not_, evaluate(operand, scope))
        case ast.BoolOp(operation, operands):
            return _combine([decide(each, scope) for each in operands], decisive=isinstance(operation, ast.Or))
        case ast.Compare():
            return _compare(node, scope)
        case ast.Call():
            return _call(node, scope)
    return None


def attribute(owner: Value, name: str) -> Value:
    if isinstance(owner, Ref):
        if name == "__version__" and owner.path == "accelerate":
            return Constant(reported_version(), is_fixed=True, from_version=True)
        return interface.member(owner, name)
    if name in versions.ATTRIBUTES or name == "parameters":
        return _apply(operator.attrgetter(name), owner)
    return None


def _apply(function: Callable[..., Any], *arguments: Value) -> Constant | None:
    constants = [each for each in arguments if isinstance(each, Constant)]
    if len(constants) == len(arguments):
        with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError):
            result = function(*(each.value for each in constants))
            return Constant(result, any(c.is_fixed for c in constants), any(c.from_version for c in constants))
    return None


def _combine(outcomes: list[Constant | None], decisive: bool) -> Constant | None:
    """`and` is settled by one false operand, and `or` by one true one."""
    known = [each for each in outcomes if each is not None]
    settling = [each for each in known if each.value is decisive]
    if settling:
        return settling[0]
    if len(known) < len(outcomes):
        return None
    return Constant(not decisive, True, any(each.from_version for each in known))


def _compare(node: ast.Compare, scope: Scope) -> Constant | None:
    operands = [node.left, *node.comparators]
    asks_equality = len(node.ops) == 1 and isinstance(node.ops[0], (ast.Eq, ast.NotEq, ast.Is, ast.IsNot))
    if asks_equality and any(last_name(each) == "MEGATRON_LM" for each in operands):
        return Constant(isinstance(node.ops[0], (ast.NotEq, ast.IsNot)), is_fixed=True)
    values = [evaluate(each, scope) for each in operands]
    outcomes = [
        _apply(_OPERATORS[type(operation)], left, right) if type(operation) in _OPERATORS else None
        for operation, left, right in zip(node.ops, values, values[1:], strict=False)
    ]
    return _combine([each if each and each.is_fixed else None for each in outcomes], decisive=False)


def _call(node: ast.Call, scope: Scope) -> Value:
    name, function = last_name(node.func), evaluate(node.func, scope)
    arguments = [evaluate(each, scope) for each in (*node.args, *(keyword.value for keyword in node.keywords))]
    match name, arguments:
        case _ if name in _NEVER_TRUE:
            return Constant(False, is_fixed=True)
        case "is_accelerate_available", []:
            return Constant(True, is_fixed=True)
        case "hasattr", [Ref() as owner, Constant(str(wanted))]:
            found = attribute(owner, wanted)
            # Scripts hang attributes of their own on an instance, and some exist only in some runs.
            return None if found is None or owner.is_instance else Constant(not isinstance(found, Missing), True)
        case "getattr", [Ref() as owner, Constant(str(wanted)), *default]:
            found = attribute(owner, wanted)
            return None if default and isinstance(found, Missing) else found
        case "signature", [Ref(value=target)] if callable(target):
            return _apply(inspect.signature, Constant(target, is_fixed=True))
        case "import_module", [Constant(str(module))] if interface.is_ours(module):
            return interface.module(module)
    if name in versions.READERS and (answer := _apply(versions.READERS[name], *arguments)):
        is_about_us = name != "compare_versions" or answer.from_version or text_of(arguments[0]) == "accelerate"
        return Constant(answer.value, is_fixed=True, from_version=True) if is_about_us else None
    if isinstance(function, Ref):
        return interface.result_of(function)
    if name in versions.CONVERTERS:
        return _apply(versions.CONVERTERS[name], *arguments)
    if name in (*versions.METHODS, "keys") and isinstance(node.func, ast.Attribute):
        return _apply(lambda owner, *rest: getattr(owner, name)(*rest), evaluate(node.func.value, scope), *arguments)
    return None
