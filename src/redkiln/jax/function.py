"""`jit`: sorts a call's arguments, and keeps an executable for each set of shapes and types."""

from __future__ import annotations

import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import jax

from redkiln.compiler.options import Options
from redkiln.errors import InputError
from redkiln.jax import transforms
from redkiln.jax.arrays import Array, Kind, donate, kind_of
from redkiln.jax.executable import Executable
from redkiln.jax.memory import Device, open_device
from redkiln.plan import Launch

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None

_tracing = ContextVar("tracing", default=False)


class _Selection:
    """Some of a function's arguments. As in JAX, numbers alone imply names, and names alone numbers."""

    def __init__(self, function: Callable[..., Any], numbers: Numbers, names: Names) -> None:
        self.numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        self.names = {names} if isinstance(names, str) else set(names or ())
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        for number, parameter in enumerate(parameters):
            given = number in self.numbers or parameter.name in self.names
            if given and parameter.kind is parameter.POSITIONAL_OR_KEYWORD and None in (numbers, names):
                self.numbers.add(number)
                self.names.add(parameter.name)

    def __bool__(self) -> bool:
        return bool(self.numbers or self.names)

    def split(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[dict[Any, Any], Any]:
        """The selected ones by number or name, and the arguments with None in their place."""
        count = len(args)
        chosen: dict[Any, Any] = {n % count: args[n] for n in sorted(self.numbers) if -count <= n < count}
        chosen |= {name: kwargs[name] for name in sorted(self.names) if name in kwargs}
        return chosen, _replaced((args, kwargs), dict.fromkeys(chosen))


def _replaced(arguments: Any, new: dict[Any, Any]) -> Any:
    args, kwargs = arguments
    return tuple([new.get(n, x) for n, x in enumerate(args)]), {k: new.get(k, x) for k, x in kwargs.items()}


def _for_jax(values: Any) -> Any:
    return jax.tree.map(lambda x: x.__jax_array__() if isinstance(x, Array) else x, values)


def _settings() -> tuple[Any, ...]:
    """Those of JAX's that change what a function computes."""
    config: Any = jax.config
    return config.jax_enable_x64, config.jax_threefry_partitionable, config.jax_default_prng_impl


class _Trace:
    """A function traced for one set of arguments. `flat` takes `captured`, then the arguments' leaves."""

    def __init__(self, owner: Function, static: dict[Any, Any], tree: Any, kinds: Sequence[Kind]) -> None:
        def on_leaves(*leaves: Any) -> Any:
            args, kwargs = _replaced(tree.unflatten(leaves), static)
            return owner._jitted(*args, **kwargs)

        token = _tracing.set(True)
        try:
            closed, shapes = jax.make_jaxpr(on_leaves, return_shape=True)(*(like.spec for like in kinds))
        finally:
            _tracing.reset(token)
        # Tracers of a transformation around the call, which the function has closed over.
        self.captured = [x for x in closed.consts if isinstance(x, jax.core.Tracer)]
        self.tree: Any = jax.tree.structure(shapes)

        def flat(*values: Any) -> list[Any]:
            given = iter(values)
            consts = [next(given) if isinstance(x, jax.core.Tracer) else x for x in closed.consts]
            return jax.core.eval_jaxpr(closed.jaxpr, consts, *given)

        self.flat = flat
        self.executable: Executable | None = None
        self.staged = transforms.Staged(flat, functools.partial(jit, device=owner._device, **owner._options))


class Function:
    """What `jit` returns."""

    def __init__(
        self,
        function: Callable[..., Any],
        device: str | Device,
        static: tuple[Numbers, Names],
        donated: tuple[Numbers, Names],
        **options: Any,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._device, self._options = device, options
        self._static, self._donated = _Selection(function, *static), _Selection(function, *donated)
        if self._static.numbers & self._donated.numbers or self._static.names & self._donated.names:
            raise InputError("an argument cannot be both static and donated.")

        @functools.wraps(function, updated=())
        def traceable(*args: Any, **kwargs: Any) -> Any:
            return _for_jax(function(*args, **kwargs))

        self._jitted: Any = jax.jit(
            traceable, static_argnums=sorted(self._static.numbers), static_argnames=self._static.names
        )
        self._traces: dict[Any, _Trace] = {}
        self._compiling = threading.RLock()
        self._last: Executable | None = None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property
    def kernels(self) -> tuple[Launch, ...]:
        """The launches of the executable that was called last."""
        return self._last.program.kernels if self._last else ()

    def clear_cache(self) -> None:
        """Drop the executables and their device memory."""
        self._traces, self._last = {}, None
        self._jitted.clear_cache()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        static, dynamic = self._static.split(args, kwargs) if self._static else ({}, (args, kwargs))
        if _tracing.get():  # It becomes part of the function that is being traced.
            args, kwargs = _replaced(_for_jax(dynamic), static)
            return self._jitted(*args, **kwargs)
        leaves, tree = jax.tree_util.tree_flatten(dynamic)
        kinds = tuple([x._kind if type(x) is Array else kind_of(x) for x in leaves])
        trace = self._trace(static, tree, kinds)
        if trace.captured or any(issubclass(cls, jax.core.Tracer) for cls in set(map(type, leaves))):
            return trace.tree.unflatten(transforms.call(trace.staged, *trace.captured, *_for_jax(leaves)))
        self._last = executable = trace.executable or self._compile(trace, kinds)
        results = executable(leaves, kinds)
        if self._donated:
            self._give_up(self._donated.split(args, kwargs)[0], executable)
        return trace.tree.unflatten(results)

    def _trace(self, static: dict[Any, Any], tree: Any, kinds: tuple[Kind, ...]) -> _Trace:
        key = tree, kinds, _settings(), *((place, type(x), x) for place, x in static.items())
        try:
            trace = self._traces.get(key)
        except TypeError as error:
            raise InputError(
                f"a static argument must be hashable: {error}. Use a tuple, for example."
            ) from None
        if trace is None:
            trace = _Trace(self, static, tree, kinds)
            if not trace.captured:
                trace = self._traces.setdefault(key, trace)
        return trace

    def _compile(self, trace: _Trace, kinds: Sequence[Kind]) -> Executable:
        with self._compiling:
            if trace.executable is None:
                trace.executable = Executable(trace.flat, kinds, open_device(self._device), self._options)
            return trace.executable

    @staticmethod
    def _give_up(donated: dict[Any, Any], executable: Executable) -> None:
        """As in JAX, an array is taken only if a result could use its memory."""
        for value in jax.tree_util.tree_leaves(list(donated.values())):
            like = value._kind if type(value) is Array else kind_of(value)
            if like in executable.reusable:
                donate(value, executable.device)


def jit(
    function: Callable[..., Any] | None = None,
    device: str | Device = "auto",
    *,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
    precision: str = "model",
    backend: str | None = None,
) -> Any:
    """Like `jax.jit`, but `function` runs on a redkiln device. Without one, it gives a decorator.

    `device`, `precision` and `backend` are those of `redkiln.compile`.
    """
    Options(precision, backend or "llvm")
    static, donated = (static_argnums, static_argnames), (donate_argnums, donate_argnames)

    def decorate(function: Callable[..., Any]) -> Function:
        if not callable(function):
            raise InputError(f"jit takes a function, not {function!r:.80}. Give a device as device=...")
        return Function(function, device, static, donated, precision=precision, backend=backend)

    return decorate if function is None else decorate(function)
