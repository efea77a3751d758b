"""A walk over Python code that tracks what names hold, and leaves out the branches that the drop-in never takes."""

from __future__ import annotations

import ast
import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from paceline._internal.cli.doctor import interface
from paceline._internal.cli.doctor.interface import Missing, Ref
from paceline._internal.cli.doctor.values import Constant, Value, attribute, decide, dotted, evaluate, last_name

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_ENDS_A_BLOCK = (ast.Return, ast.Raise, ast.Continue, ast.Break)
_CATCH_ALL = frozenset({"Exception", "BaseException"})


class ScopeWalker(ast.NodeVisitor):
    """Subclasses look at the nodes, with `scope` and `caught` as they are at each.

    Attributes:
        caught: The names of the exceptions that the code around this node handles without raising.
        bases: The bases of the class around this node.
    """

    def __init__(self) -> None:
        self.scope: collections.ChainMap[str, Value] = collections.ChainMap()
        self.caught: frozenset[str] = frozenset()
        self.bases: list[Value] = []
        self._attributes: dict[str, Value] = {}  # `self.x`, which all methods of a class share.
        self._functions: collections.deque[tuple[_Function, dict[str, Any]]] = collections.deque()
        self._is_unreachable = False
        self._imported: set[str] = set()

    def walk(self, statements: Sequence[ast.stmt]) -> None:
        self.visit_block(statements)
        # A function runs after the module that defines it, so it sees imports that stand below it too.
        while self._functions:
            function, context = self._functions.popleft()
            with self._replaced(**context):
                self._visit_function_body(function)

    def catches(self, *names: str) -> bool:
        return not self.caught.isdisjoint({*names, *_CATCH_ALL})

    def on_branch(self, test: ast.expr, outcome: Constant, taken: Sequence[ast.stmt]) -> None:
        """The drop-in settles a condition."""

    def visit_block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement)
            if self._is_unreachable or isinstance(statement, _ENDS_A_BLOCK):
                self._is_unreachable = True
                return

    def bind(self, target: ast.expr, value: Value) -> None:
        name = dotted(target)
        if name is None:
            for each in getattr(target, "elts", ()):
                self.bind(each, None)
        elif name.startswith("self."):
            if isinstance(value, Ref):
                self._attributes[name] = value
        elif "." not in name or (isinstance(value, Ref) and value.is_instance):
            self.scope[name] = value

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self._note_import(top)
            found = interface.module(alias.name if alias.asname else top) if interface.is_ours(top) else None
            self.scope[alias.asname or top] = found if isinstance(found, Ref) else None

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        source = "" if node.level else node.module or ""
        self._note_import(source.partition(".")[0])
        owner = interface.module(source) if interface.is_ours(source) else None
        for alias in node.names:
            is_star = alias.name == "*" and isinstance(owner, Ref)
            for name in interface.public_names(owner) if is_star else [alias.name]:  # type: ignore[arg-type]
                found = attribute(owner, name)
                self.scope[alias.asname or name] = found if isinstance(found, (Ref, Constant)) else None

    def _note_import(self, package: str) -> None:
        self._imported.add(package)
        if package in ("transformers", "trl") and not any("lightning" in each for each in self._imported):
            self.scope["trainer.accelerator"] = interface.accelerator()

    def visit_Assign(self, node: ast.Assign) -> None:
        self.generic_visit(node)
        value = evaluate(node.value, self.scope)
        for target in node.targets:
            self.bind(target, value if isinstance(value, (Ref, Constant)) else None)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.visit(node.target)
        if node.value is not None:
            self.visit(node.value)
        value = evaluate(node.value, self.scope) if node.value else None
        self.bind(node.target, self._annotated(node.annotation) or (value if isinstance(value, Constant) else None))

    def visit_AugAssign(self, node: ast.AugAssign | ast.NamedExpr) -> None:
        self.generic_visit(node)
        self.bind(node.target, None)

    visit_NamedExpr = visit_AugAssign

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> None:
        with self._replaced(scope=self.scope.new_child()):
            for loop in node.generators:
                self.bind(loop.target, None)
            self.generic_visit(node)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        self.bind(node.target, None)
        self._visit_alternatives(node.body, node.orelse, [])

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self._visit_alternatives(node.body, node.orelse, [])

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        if outcome := decide(node.test, self.scope):
            taken = node.body if outcome.value else node.orelse
            self.on_branch(node.test, outcome, taken)
            self.visit_block(taken)
            return
        with self._assuming(node.test):
            self._visit_alternatives(node.body, node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        outcome = decide(node.test, self.scope)
        with self._assuming(node.test):
            for each in [node.body, node.orelse] if outcome is None else [node.body if outcome.value else node.orelse]:
                self.visit(each)

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        with self._assuming(node):
            for operand in node.values:
                self.visit(operand)
                if (outcome := decide(operand, self.scope)) and outcome.value is isinstance(node.op, ast.Or):
                    return

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        self._visit_alternatives(*(case.body for case in node.cases), [])

    def visit_Try(self, node: ast.Try) -> None:
        caught = set(self.caught)
        for handler in node.handlers:
            if not isinstance(handler.body[-1], ast.Raise):
                kinds = getattr(handler.type, "elts", [handler.type]) if handler.type else []
                caught |= {last_name(each) for each in kinds} or _CATCH_ALL
        works = _imports_work(node.body)
        with self._replaced(caught=frozenset(caught)):
            self._visit_outcome(node.body, is_certain=works is True)
        if works is not False:
            self.visit_block(node.orelse)
        for handler in node.handlers if works is not True else ():
            self._is_unreachable = False
            # Unless it is known to run, what a handler binds only stands in for what usually works.
            with self._replaced(**({} if works is False else {"scope": self.scope.new_child(), "caught": _CATCH_ALL})):
                self._visit_outcome(handler.body, is_certain=works is False)
        self._is_unreachable = False
        self.visit_block(node.finalbody)

    def _visit_outcome(self, block: Sequence[ast.stmt], is_certain: bool) -> None:
        """A flag such as `HAS_FSDP2 = True` that records how an import went settles later conditions."""
        self.visit_block(block)
        for statement in block if is_certain else ():
            match statement:
                case ast.Assign([target], ast.Constant(bool(flag))):
                    self.bind(target, Constant(flag, is_fixed=True))

    def visit_With(self, node: ast.With | ast.AsyncWith) -> None:
        caught = set(self.caught)
        for item in node.items:
            self.visit(item.context_expr)
            match item.context_expr:
                case ast.Call(function, kinds) if last_name(function) in ("suppress", "raises", "assertRaises"):
                    caught |= {last_name(each) for each in kinds}
            if item.optional_vars is not None:
                self.bind(item.optional_vars, None)
        with self._replaced(caught=frozenset(caught)):
            self.visit_block(node.body)
        self._is_unreachable = False

    visit_AsyncWith = visit_With

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        for each in (*node.bases, *node.decorator_list):
            self.visit(each)
        bases = [evaluate(each, self.scope) for each in node.bases]
        is_trainer = any(last_name(each).endswith("Trainer") for each in node.bases)
        attributes: dict[str, Value] = {}
        if is_trainer and "trainer.accelerator" in self.scope:
            attributes["self.accelerator"] = interface.accelerator()
        outer = self.scope
        with self._replaced(scope=self.scope.new_child(), bases=bases, _attributes=attributes):
            waiting = len(self._functions)
            self.visit_block(node.body)
            for _, context in list(self._functions)[waiting:]:
                context["scope"] = outer  # Methods do not see the names of their class's body.
        self.scope[node.name] = None

    def visit_FunctionDef(self, node: _Function) -> None:
        for each in (*getattr(node, "decorator_list", ()), *node.args.defaults):
            self.visit(each)
        context = {"scope": self.scope, "bases": self.bases, "_attributes": self._attributes, "caught": frozenset()}
        self._functions.append((node, context))
        if not isinstance(node, ast.Lambda):
            self.scope[node.name] = None

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def _visit_function_body(self, node: _Function) -> None:
        self.scope = self.scope.new_child(self._attributes).new_child()
        self._is_unreachable = False
        for argument in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs):
            is_by_name = argument.arg == "accelerator" and "accelerate" in self._imported
            by_name = interface.accelerator() if is_by_name else None
            self.scope[argument.arg] = self._annotated(argument.annotation) if argument.annotation else by_name
        self.visit_block([ast.Expr(node.body)] if isinstance(node, ast.Lambda) else node.body)

    def _annotated(self, annotation: ast.expr) -> Ref | None:
        match annotation:
            case ast.Subscript(generic, inner) if last_name(generic) == "Optional":
                return self._annotated(inner)
            case ast.BinOp(inner, ast.BitOr(), ast.Constant(None)):
                return self._annotated(inner)
            case ast.Constant("Accelerator" | "accelerate.Accelerator") | ast.Name("Accelerator"):
                if "Accelerator" not in self.scope and "accelerate" in self._imported:  # Imported for typing only.
                    return interface.accelerator()
                annotation = ast.Name("Accelerator")
        kind = evaluate(annotation, self.scope)
        return interface.result_of(kind) if isinstance(kind, Ref) and isinstance(kind.value, type) else None

    def _visit_alternatives(self, *blocks: Sequence[ast.stmt]) -> None:
        """Any one of the blocks runs. Afterwards a name is known if those that gave it a value agree."""
        results = []
        for block in blocks:
            own: dict[str, Value] = {}
            with self._replaced(scope=self.scope.new_child(own)):
                self.visit_block(block)
                if not self._is_unreachable:
                    results.append(self.scope)
            self._is_unreachable = False
        for name in {name for result in results for name in result.maps[0]}:
            values = [result[name] for result in results if name in result and result[name] != Constant(None)]
            self.scope[name] = values[0] if values and all(each == values[0] for each in values) else None
        self._is_unreachable = not results

    def _assuming(self, test: ast.expr) -> contextlib.AbstractContextManager[None]:
        """Code under a test with `hasattr` is taken to know what it does."""
        asks = any(isinstance(each, ast.Name) and each.id == "hasattr" for each in ast.walk(test))
        return self._replaced(caught=self.caught | {"hasattr"}) if asks else contextlib.nullcontext()

    @contextlib.contextmanager
    def _replaced(self, **attributes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in attributes}
        vars(self).update(attributes)
        try:
            yield
        finally:
            vars(self).update(before)


def _imports_work(block: Sequence[ast.stmt]) -> bool | None:
    """For a block that only imports from the drop-in and sets flags: whether it runs to its end."""
    for statement in block:
        match statement:
            case ast.ImportFrom(str(source), aliases, 0) if interface.is_ours(source):
                found = [owner := interface.module(source), *(attribute(owner, each.name) for each in aliases)]
                if aliases[0].name != "*" and any(isinstance(each, Missing) for each in found):
                    return False
            case ast.Assign(_, ast.Constant()):
                pass
            case _:
                return None
    return True
