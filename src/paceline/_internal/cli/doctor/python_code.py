"""The uses of `accelerate` in one Python file or notebook that would fail or differ."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline._internal.cli.doctor import assignments, interface, versions
from paceline._internal.cli.doctor.calls import check_call
from paceline._internal.cli.doctor.findings import Verdict
from paceline._internal.cli.doctor.interface import Missing, Ref
from paceline._internal.cli.doctor.scopes import ScopeWalker
from paceline._internal.cli.doctor.values import Constant, Value, attribute, decide, evaluate, last_name, text_of

_Located = ast.stmt | ast.expr | ast.alias
_PATCHERS = frozenset({"patch", "setattr"})
_SOURCE_READERS = frozenset({"getsource", "getsourcelines"})
_REQUIRERS = ("require", "check", "assert", "ensure")


@dataclass(frozen=True)
class Use:
    """A use that fails or differs. It is no fault after all if the project itself assigns `unless_assigned`."""

    line: int
    verdict: Verdict
    message: str
    unless_assigned: str | None = None


@dataclass
class Uses:
    """`assigned` has the attributes that the code adds to the drop-in's objects."""

    found: list[Use] = field(default_factory=list)
    assigned: set[str] = field(default_factory=set)


def check_python(statements: Sequence[ast.stmt]) -> Uses:
    checker = _Checker()
    checker.walk(statements)
    checker.check_steps()
    return checker.uses


class _Checker(ScopeWalker):
    def __init__(self) -> None:
        super().__init__()
        self.uses = Uses()
        self._called: set[str] = set()
        self._backward_calls: list[ast.Call] = []

    def check_steps(self) -> None:
        if "DeepSpeedPlugin" in self._called and "step" not in self._called:
            text = (
                "This file sets DeepSpeed up and calls no step(). Paceline's backward does not step the engine, "
                "so the model trains only if optimizer.step() follows."
            )
            for node in self._backward_calls:
                self._report(node, Verdict.DIFFERS, text)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            if interface.is_ours(alias.name):
                self._report_missing(alias, interface.module(alias.name), "ImportError", "ModuleNotFoundError")
        super().visit_Import(node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        if not node.level and interface.is_ours(node.module or ""):
            owner = interface.module(node.module or "")
            self._report_missing(node, owner, "ImportError", "ModuleNotFoundError")
            for alias in node.names:
                if alias.name != "*":
                    self._report_missing(alias, attribute(owner, alias.name), "ImportError")
        super().visit_ImportFrom(node)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self.visit(node.value)
        owner = self._owner(node.value)
        if not isinstance(owner, Ref):
            return
        if isinstance(node.ctx, ast.Store):
            self._check_assignment(node, owner, node.attr)
        else:
            self._check_read(node, owner, node.attr)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        name, function = last_name(node.func), self._function(node.func)
        arguments = [evaluate(each, self.scope) for each in node.args]
        self._called.add(name)
        if isinstance(function, Ref):
            self._check_arguments(node, function, arguments)
            if function.path == "Accelerator.backward":
                self._backward_calls.append(node)
        match name, arguments:
            case "import_module", [Constant(str(module))] if interface.is_ours(module):
                self._report_missing(node, interface.module(module), "ImportError", "ModuleNotFoundError")
            case "getattr", [Ref() as owner, Constant(str(wanted))]:
                self._check_read(node, owner, wanted)
            case "setattr" | "object", [Ref() as owner, Constant(str(wanted)), *_]:
                self._check_assignment(node, owner, wanted)
            case _, [Constant(str(target)), *_] if name in _PATCHERS and target.startswith("accelerate."):
                self._check_patch(node, target)
            case _, [Ref(path=path)] if name in _SOURCE_READERS:
                text = f"This reads the source of {path}. Paceline's is another text, which an edit will not match."
                self._report(node, Verdict.DIFFERS, text)
            case _, [first, *_] if any(each in name.lower() for each in _REQUIRERS):
                self._check_requirements(node, first)

    def visit_Assert(self, node: ast.Assert) -> None:
        self.generic_visit(node)
        outcome = decide(node.test, self.scope)
        if outcome and outcome.from_version and not outcome.value:
            self._report_refusal(node, node.test)

    def on_branch(self, test: ast.expr, outcome: Constant, taken: Sequence[ast.stmt]) -> None:
        match taken:
            case [*_, ast.Raise()] if outcome.from_version:
                self._report_refusal(test, test)
            case [*_, ast.Expr(ast.Call(function))] if outcome.from_version and last_name(function) == "exit":
                self._report_refusal(test, test)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        super().visit_ClassDef(node)
        used = {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute) and not _is_super(each.value)}
        for base in (evaluate(each, self.scope) for each in node.bases):
            for method in node.body if isinstance(base, Ref) else ():
                is_private = isinstance(method, ast.FunctionDef) and method.name[:1] == "_" != method.name[1:2]
                name = getattr(method, "name", "")
                if is_private and name not in used and isinstance(attribute(base, name), Missing):
                    text = f"{node.name}.{name} overrides nothing in Paceline, so Paceline never calls it."
                    self._report(method, Verdict.DIFFERS, text)

    def _owner(self, node: ast.expr) -> Value:
        if _is_super(node):
            # With a second base, that one may be the one that answers.
            match self.bases:
                case [Ref() as base]:
                    return interface.result_of(base)
            return None
        return evaluate(node, self.scope)

    def _function(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Attribute) and _is_super(node.value):
            return attribute(self._owner(node.value), node.attr)
        return evaluate(node, self.scope)

    def _check_arguments(self, node: ast.Call, function: Ref, arguments: list[Value]) -> None:
        if self.catches("TypeError", "hasattr"):
            return
        keywords = {each.arg: evaluate(each.value, self.scope) for each in node.keywords if each.arg}
        unpacks = any(isinstance(each, ast.Starred) for each in node.args)
        is_complete = not unpacks and len(keywords) == len(node.keywords)
        for verdict, message in check_call(function, [] if unpacks else arguments, keywords, is_complete):
            self._report(node, verdict, message)

    def _check_patch(self, node: ast.Call, target: str) -> None:
        *path, name = target.split(".")
        owner: Value = interface.module("accelerate")
        for part in path[1:]:
            owner = owner if isinstance(owner, Missing) else attribute(owner, part)
        found = owner if isinstance(owner, Missing) else attribute(owner, name)
        if isinstance(found, Missing):
            self._report_missing(node, found, "AttributeError")
        elif isinstance(owner, Ref):
            self._check_assignment(node, owner, name)

    def _check_assignment(self, node: ast.expr, owner: Ref, name: str) -> None:
        self.uses.assigned.add(name)
        if outcome := assignments.check_assignment(owner, name):
            verdict, message = outcome
            if verdict is Verdict.DIFFERS or not self.catches("AttributeError"):
                self._report(node, verdict, message)

    def _check_requirements(self, node: ast.Call, argument: Value) -> None:
        is_list = isinstance(argument, Constant) and isinstance(argument.value, (list, tuple))
        for each in map(Constant, argument.value) if isinstance(argument, Constant) and is_list else [argument]:
            if requirement := versions.unmet_requirement(text_of(each) or ""):
                self._report(node, Verdict.FAILS, f"This requires {requirement}. {versions.advice()}")

    def _report_refusal(self, node: _Located, test: ast.expr) -> None:
        self._report(node, Verdict.FAILS, f"The check `{ast.unparse(test)}` stops the program. {versions.advice()}")

    def _check_read(self, node: ast.expr, owner: Ref, name: str) -> None:
        # A patch first reads what it replaces, so on a class or a module only an earlier assignment counts.
        if name not in self.uses.assigned:
            self._report_missing(
                node, attribute(owner, name), "AttributeError", own=name if owner.is_instance else None
            )

    def _report_missing(self, node: _Located, value: Value, *errors: str, own: str | None = None) -> None:
        if not isinstance(value, Missing):
            return
        if not self.catches(*errors, "hasattr"):
            self._report(node, Verdict.FAILS, value.message, unless_assigned=own)
        elif value.is_left_out:  # Otherwise the code is for another version of Accelerate, and falls back there too.
            self._report(node, Verdict.DIFFERS, f"{value.message} The code's fallback runs instead.")

    def _report(self, node: _Located, verdict: Verdict, message: str, unless_assigned: str | None = None) -> None:
        self.uses.found.append(Use(node.lineno, verdict, message, unless_assigned))


def _is_super(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and last_name(node.func) == "super"
