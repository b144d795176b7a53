"""Turns the whole-number Python of `schedule.py` into C, so that its rule is written once."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from types import ModuleType

PRELUDE = [
    "static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }",
    "static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }",
]
# C's division agrees with Python's for numbers of 0 or more.
OPERATORS = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "/", ast.And: "&&", ast.Or: "||",
    ast.Eq: "==", ast.LtE: "<=", ast.GtE: ">=",
}  # fmt: skip


def to_c(module: ModuleType) -> list[str]:
    body = ast.parse(inspect.getsource(module)).body
    return [*PRELUDE, *(line for node in body for line in _statement(node))]


def _statement(node: ast.stmt, is_global: bool = True) -> Iterator[str]:
    match node:
        case ast.Expr(ast.Constant(str())) | ast.ImportFrom():
            pass
        case ast.Assign([ast.Name(name)], value):
            form = "#define {} {}" if is_global else "  const int64_t {} = {};"
            yield form.format(name, _expression(value))
        case ast.Return(ast.expr() as value):
            yield f"  return {_expression(value)};"
        case ast.ClassDef():
            fields = [
                ast.unparse(one.target) for one in node.body if isinstance(one, ast.AnnAssign)
            ]
            yield f"typedef struct {{ int64_t {', '.join(fields)}; }} {node.name};"
        case ast.FunctionDef():
            given = ", ".join(f"{_type(one.annotation)} {one.arg}" for one in node.args.args)
            yield f"static inline {_type(node.returns)} {node.name}({given}) {{"
            for inner in node.body:
                yield from _statement(inner, is_global=False)
            yield "}"
        case _:
            raise SyntaxError(f"cannot translate {ast.unparse(node)!r} into C")


def _type(annotation: ast.expr | None) -> str:
    assert isinstance(annotation, ast.Name)
    return "int64_t" if annotation.id in ("int", "bool") else annotation.id


def _expression(node: ast.expr) -> str:
    match node:
        case ast.Name() | ast.Attribute(ast.Name()) | ast.Constant(int()):
            return ast.unparse(node)
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            return f"({_expression(left)} {OPERATORS[type(operator)]} {_expression(right)})"
        case ast.BoolOp(joint, values):
            return "(" + f" {OPERATORS[type(joint)]} ".join(map(_expression, values)) + ")"
        case ast.IfExp(test, body, otherwise):
            return f"({_expression(test)} ? {_expression(body)} : {_expression(otherwise)})"
        case ast.Call(ast.Name(name), arguments, []):
            return f"{name}({', '.join(map(_expression, arguments))})"
        case ast.Call(ast.Name(name), [], fields):
            named = [f".{field.arg} = {_expression(field.value)}" for field in fields]
            return f"({name}){{{', '.join(named)}}}"
    raise SyntaxError(f"cannot translate {ast.unparse(node)!r} into C")
