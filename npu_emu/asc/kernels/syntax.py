"""Rewriting a kernel's syntax tree, so that Python runs it with the meaning that pyasc gives it.

Lines keep their numbers, so tracebacks and `pdb` show the author's own source.
"""

import ast
import inspect
import re
import textwrap
import types
from collections.abc import Callable, Iterator
from typing import Any

from npu_emu.asc.faults import not_emulated
from npu_emu.asc.hardware import cores
from npu_emu.asc.values import dtypes, scalars
from npu_emu.asc.values.scalars import Scalar, as_scalar

_HELPERS = "_asc"
_STATIC = (range, list, tuple, int, float, str, type(None))
_REFUSED = {
    ast.Break: "break",
    ast.Continue: "continue",
    ast.Lambda: "lambda",
    ast.Try: "try",
    ast.Raise: "raise",
    ast.Global: "global",
    ast.Yield: "yield",
    ast.FunctionDef: "a nested function",
}


class TileLoop:
    """The result of `Matmul.iterate`. `with` loops over all tiles, and `bool` computes one more."""

    def __init__(self, advance: Callable[[], bool]) -> None:
        self._advance, self.is_used = advance, False

    def __enter__(self) -> None:
        raise not_emulated("iterate() apart from its `with`")

    def __exit__(self, *error: object) -> None: ...

    def __bool__(self) -> bool:
        self.is_used = True
        return self._advance()

    def __iter__(self) -> Iterator[Scalar]:
        count = 0
        while self:
            yield Scalar(count, dtypes.int32)
            count += 1


class _Helpers:
    """The functions that rewritten code calls, through the hidden variable `_asc`."""

    range = staticmethod(scalars.range)

    @staticmethod
    def iterations(manager: Any) -> Iterator[object]:
        if isinstance(manager, TileLoop):
            yield from manager
        else:
            with manager as value:
                yield value

    @staticmethod
    def negated(x: object) -> object:
        return x == 0 if isinstance(x, Scalar) else not x

    @staticmethod
    def after_branch(value: object, decider: object) -> object:
        """Make `value` a C-typed `Scalar`, unless the `if` or loop on `decider` is compile-time."""
        if isinstance(decider, _STATIC):
            return value
        if type(value) is int and not -(2**31) <= value < 2**31:  # Too big for int32, as a mask is.
            return Scalar(value, dtypes.int64 if value < 0 else dtypes.uint64)
        return as_scalar(value)

    @staticmethod
    def turns(items: object) -> object:
        return _numbered_turns(items) if isinstance(items, _STATIC) else items


def _numbered_turns(items: Any) -> Iterator[object]:
    turns = cores.current().unrolled_turns
    for turn, item in enumerate(items):
        turns.append(turn)
        try:
            yield item
        finally:
            turns.pop()


def _assigned(statements: list[ast.stmt]) -> list[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    targets = (n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store))
    stored = (name for name in map(ast.unparse, targets) if re.fullmatch(r"[\w.]+", name))
    return [name for name in dict.fromkeys(stored) if not name.startswith(_HELPERS)]


def _parsed(code: str, at: ast.AST) -> Any:
    (statement,) = ast.parse(code).body
    for node in ast.walk(statement):
        start = (at.lineno, at.col_offset)  # type: ignore[attr-defined]
        vars(node).update(zip(node._attributes, start * 2, strict=False))
    return statement


def _helper(name: str, argument: ast.expr) -> ast.expr:
    call = _parsed(f"{_HELPERS}.{name}()", argument).value
    call.args = [argument]
    return call


def _conversions(statements: list[ast.stmt], decider: str, at: ast.AST) -> list[ast.stmt]:
    """Code that makes the variables set in a branch or loop `Scalar`s (C-typed numbers), unless
    `decider`, its condition or range, is known at compile time.
    """
    template = "try: {0} = {1}.after_branch({0}, {2})\nexcept (NameError, AttributeError): pass"
    return [_parsed(template.format(x, _HELPERS, decider), at) for x in _assigned(statements)]


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: types.CodeType) -> None:
        self._names = code.co_names

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        """Mangle `__private` names here, because the method is recompiled outside its class."""
        self.generic_visit(node)
        if node.attr.startswith("__") and node.attr not in self._names:
            node.attr = next((x for x in self._names if x.endswith(node.attr)), node.attr)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        name = f"{_HELPERS}_{node.lineno}_{node.col_offset}"
        call = _parsed(f"{_HELPERS}.after_branch(({name} := None), {name})", node).value
        decision = call.args[0]
        decision.value, node.test, call.args[0] = node.test, decision, node
        return call

    def _saved(self, value: ast.expr, at: ast.stmt) -> tuple[ast.stmt, str]:
        name = f"{_HELPERS}_{at.lineno}"
        assignment = _parsed(f"{name} = None", at)
        assignment.value = value
        return assignment, name

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _helper("negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        self.generic_visit(node)
        decision, name = self._saved(node.test, node)
        node.test = _parsed(name, node).value
        return [decision, node, *_conversions(node.body + node.orelse, name, node)]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) == "range":
            node.iter.func = _parsed(f"{_HELPERS}.range", node.iter).value
        return self._loop(node)

    def _loop(self, node: ast.For) -> list[ast.stmt]:
        decision, name = self._saved(node.iter, node)
        node.iter = _helper("turns", _parsed(name, node).value)
        conversions = _conversions(node.body, name, node)
        node.body = node.body + conversions
        return [decision, *conversions, node]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        self.generic_visit(node)
        conversions = _conversions(node.body, _HELPERS, node)
        node.body = node.body + conversions
        return [*conversions, node]

    def visit_With(self, node: ast.With) -> ast.stmt | list[ast.stmt]:
        self.generic_visit(node)
        (item, *others) = node.items
        if others or "iterate" not in ast.unparse(item.context_expr):
            return node
        loop = _parsed(f"for {_HELPERS}_count in None: pass", node)
        loop.target = item.optional_vars or loop.target
        loop.iter, loop.body = _helper("iterations", item.context_expr), node.body
        return self._loop(loop)


def _warn_of_refusals(definition: ast.FunctionDef, file: str) -> None:
    for statement in definition.body:
        for node in ast.walk(statement):
            is_early = isinstance(node, ast.Return) and node is not statement
            if what := "return in a branch or loop" if is_early else _REFUSED.get(type(node)):
                line = (file, node.lineno)  # type: ignore[attr-defined]
                cores.warn_unportable(f"Real pyasc refuses {what} in a kernel.", line)


def rewritten(function: types.FunctionType) -> Callable[..., Any]:
    """Recompile a kernel with pyasc's meaning of `range`, `with ... iterate()` and variables."""
    code = function.__code__
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        problem = (
            "Real pyasc needs a kernel's source. Without it, constants in loops stay Python's."
        )
        cores.warn_unportable(problem, (code.co_filename, code.co_firstlineno))
        return _with_code(function, code, function.__globals__ | {"range": scalars.range}, {})

    # Wrapped in a function with the same free variables, the source keeps its indent and closure.
    source = "".join(lines)
    source = source if source[0].isspace() else textwrap.indent(source, " ")
    tree = ast.parse(f"def outer({', '.join((_HELPERS, *code.co_freevars))}):\n{source}")
    definition = ast.increment_lineno(tree, first - 2).body[0].body[0]  # type: ignore[attr-defined]
    tree.body[0].lineno = 1
    _warn_of_refusals(definition, code.co_filename)
    definition.body = _Rewriter(code).generic_visit(ast.Module(definition.body, [])).body  # type: ignore[attr-defined]
    if code.co_name not in code.co_freevars:  # Keep the kernel's own name a global.
        tree.body[0].body.insert(0, _parsed(f"global {code.co_name}", tree.body[0]))  # type: ignore[attr-defined]
    outer = _inner(compile(tree, code.co_filename, "exec", dont_inherit=True), "outer")
    helpers = {_HELPERS: types.CellType(_Helpers)}
    return _with_code(function, _inner(outer, code.co_name), function.__globals__, helpers)


def _inner(code: types.CodeType, name: str) -> types.CodeType:
    return next(x for x in code.co_consts if isinstance(x, types.CodeType) and x.co_name == name)


def _with_code(
    function: types.FunctionType,
    code: types.CodeType,
    names: dict[str, object],
    cells: dict[str, types.CellType],
) -> types.FunctionType:
    original = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    cells = cells | dict(original)
    closure = tuple(cells[name] for name in code.co_freevars)
    new = types.FunctionType(code, names, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new
