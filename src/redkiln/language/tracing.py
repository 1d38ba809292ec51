"""Runs a decorated function's statements. Those that depend on run-time values become kernel IR."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from redkiln.dtypes import BOOL
from redkiln.errors import Error, KernelError
from redkiln.language import control, syntax
from redkiln.language.builder import current
from redkiln.language.control import Range, Variables
from redkiln.language.syntax import RESULT, RUNNING, Statement
from redkiln.language.values import Value, as_value, binary
from redkiln.symbolic import Expr

F = TypeVar("F", bound=Callable[..., Any])
Thunk = Callable[[], Any]


def _at_run_time(x: Any) -> bool:
    return isinstance(x, (Value, Expr))


def _choose(test: Thunk, then: Thunk, otherwise: Thunk) -> Any:
    condition = test()
    if not _at_run_time(condition):
        return then() if condition else otherwise()
    return control.branch(condition, lambda: {"value": then()}, lambda: {"value": otherwise()})["value"]


def _chain(stop_on: bool, first: Thunk, *rest: Thunk) -> Any:
    value = first()
    if not rest or not _at_run_time(value):
        return value if not rest or bool(value) == stop_on else _chain(stop_on, *rest)
    arms = (lambda: stop_on), (lambda: as_value(_chain(stop_on, *rest)).to(BOOL))
    return _choose(lambda: value, *(arms if stop_on else arms[::-1]))


def _negate(operand: Thunk) -> Any:
    value = operand()
    return ~as_value(value).to(BOOL) if _at_run_time(value) else not value


def _extreme(name: str, builtin: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **options: Any) -> Any:
        if len(args) > 1 and any(map(_at_run_time, args)):
            return functools.reduce(functools.partial(binary, name), args)
        return builtin(*args, **options)

    return extreme


_BUILTINS = {
    "_rk_and": functools.partial(_chain, False),
    "_rk_or": functools.partial(_chain, True),
    "_rk_not": _negate,
    "_rk_choose": _choose,
    "range": control.run_time_range,
    "min": _extreme("min", min),
    "max": _extreme("max", max),
}


def function(python_function: F) -> F:
    """Let `if`, `for` and `while` in this function depend on run-time values. Calls to it are inlined.

    `for` over `range` or `steps` and every `while` run on the device. A `for` over anything else, and
    an `if` on a Python value, are carried out while compiling.
    """
    statements = functools.cache(lambda: syntax.parse(python_function))
    signature = functools.cache(lambda: inspect.signature(python_function))

    @functools.wraps(python_function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        arguments = signature().bind(*args, **kwargs)
        arguments.apply_defaults()
        cells = zip(python_function.__code__.co_freevars, python_function.__closure__ or (), strict=True)
        names = _BUILTINS | python_function.__globals__ | {name: cell.cell_contents for name, cell in cells}
        for local in python_function.__code__.co_varnames + python_function.__code__.co_cellvars:
            names.pop(local, None)
        names |= {**arguments.arguments, RUNNING: True}
        _run(statements(), names)
        return names.get(RESULT)

    return cast(F, traced)


def _run(statements: list[Statement], names: Variables) -> None:
    builder = current()
    for statement in statements:
        builder.location = statement.location
        try:
            _HANDLERS[statement.kind](statement, names)
        except Exception as error:
            if getattr(error, "located", False) or (
                isinstance(error, Error) and type(error) is not KernelError
            ):
                raise
            raise _located(error, statement.code) from error


def _pick(statement: Statement, names: Variables) -> Variables:
    return {name: names[name] for name in statement.carried if name in names}


def _finish(statement: Statement, names: Variables, results: Variables) -> None:
    for name in statement.carried:
        names.pop(name, None)
    names.update(results)


def _run_if(statement: Statement, names: Variables) -> None:
    condition = eval(statement.code, names)
    if not _at_run_time(condition):
        _run(statement.body if condition else statement.orelse, names)
        return
    before = {name: names[name] for name in statement.changes if name in names}
    ends: list[Variables] = []

    def arm(body: list[Statement]) -> Variables:
        _finish(statement, names, control.copy_tree(before))
        _run(body, names)
        ends.append(_pick(statement, names))
        # An arm that has not returned yet needs a result too. Any will do: it is replaced later.
        for end, other in itertools.permutations(ends, 2):
            if RESULT in other and RESULT not in end:
                end[RESULT] = control.map_tree(lambda _: 0, RESULT, other[RESULT])
        return ends[-1]

    merged = control.branch(condition, lambda: arm(statement.body), lambda: arm(statement.orelse))
    _finish(statement, names, merged)


def _run_for(statement: Statement, names: Variables) -> None:
    def turn(item: Any, variables: Variables) -> Variables:
        assert statement.bind is not None
        names.update(variables, _rk_item=item)
        exec(statement.bind, names)
        _run(statement.body, names)
        return _pick(statement, names)

    items = eval(statement.code, names)
    if isinstance(items, Range):
        _finish(statement, names, control.counted_loop(items, _pick(statement, names), turn))
    else:
        for item in items:
            turn(item, {})


def _run_while(statement: Statement, names: Variables) -> None:
    def test(variables: Variables) -> Any:
        names.update(variables)
        return eval(statement.code, names)

    def turn(variables: Variables) -> Variables:
        names.update(variables)
        _run(statement.body, names)
        return _pick(statement, names)

    _finish(statement, names, control.while_loop(_pick(statement, names), test, turn))


_HANDLERS: dict[type, Callable[[Statement, Variables], None]] = {
    ast.stmt: lambda statement, names: exec(statement.code, names),
    ast.If: _run_if,
    ast.For: _run_for,
    ast.While: _run_while,
}


def _located(error: Exception, code: types.CodeType) -> KernelError:
    """`error` with the file, line and columns of the innermost expression outside this package."""
    positions = [p for p in code.co_positions() if p[0] and p[2] is not None and p[3]]
    position = positions[-1] if positions else (code.co_firstlineno, None, None, None)
    frame = error.__traceback__
    while frame is not None:
        inner = frame.tb_frame.f_code
        if (
            inner.co_filename == code.co_filename
            or Path(__file__).parents[1] not in Path(inner.co_filename).parents
        ):
            code, position = inner, next(itertools.islice(inner.co_positions(), frame.tb_lasti // 2, None))
        frame = frame.tb_next
    line, last_line, start, end = position
    text = linecache.getline(code.co_filename, line or 0).rstrip()
    start = start or 0
    end = end if end and last_line == line else len(text)
    message = str(error) if isinstance(error, KernelError) else f"{type(error).__name__}: {error}"
    located = KernelError(f"{code.co_filename}:{line}: {message}\n{text}\n{' ' * start}{'^' * (end - start)}")
    located.located = True  # type: ignore[attr-defined]
    return located
