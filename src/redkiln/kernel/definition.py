"""A decorated kernel function: lowering it, and launching it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from redkiln import language
from redkiln.backends import get_backend
from redkiln.compiler.api import target_of
from redkiln.errors import Error, InputError
from redkiln.kernel import staging
from redkiln.kernel.lowered import Lowered, Options, check_block_size
from redkiln.kernel.signature import ArrayKind, Kind, Parameters
from redkiln.kernel.variant import Variant
from redkiln.runtime import Buffer, Device, Stream
from redkiln.runtime.drivers.base import this_thread
from redkiln.runtime.taint import Ranges
from redkiln.runtime.work import Grid, require
from redkiln.targets import get_target

_NARROW_GRID = 1 << 21  # blocks, of up to 1024 threads, whose global ids fit 32 bits
_MOST_ROWS = 65535


class Kernel:
    """Made by `jit`."""

    def __init__(self, function: Callable[..., None], block_size: int) -> None:
        self._parameters, self._body = Parameters(function), language.function(function)
        self.block_size = check_block_size(block_size)
        self._variants: dict[tuple[Any, ...], Variant] = {}
        self._shortcuts: dict[tuple[Any, ...], tuple[Variant, Stream]] = {}  # by a key that is quick to make
        functools.update_wrapper(self, function)

    def __repr__(self) -> str:
        return f"<Kernel {self._parameters.title}({', '.join(self._parameters.names)})>"

    def __call__(self, *args: Any, **named: Any) -> None:
        name = self._parameters.title
        raise InputError(
            f"{name} is a kernel: run it with {name}.launch(grid, ...). A helper takes @function, not @jit."
        )

    def _role(self, place: int) -> str:
        return f"the argument {self._parameters.names[place]!r} of the kernel {self._parameters.title}"

    def _kinds(self, args: Sequence[Any]) -> tuple[Kind, ...]:
        kinds: list[Kind] = []
        for place, value in enumerate(args):
            if self._parameters.is_constant[place] or not isinstance(value, (Buffer, np.ndarray)):
                kinds.append(self._parameters.kind(place, value))
            elif isinstance(value, Buffer):
                kinds.append(ArrayKind.of(value, value.address))
            else:
                staging.check_array(value, self._role(place))
                kinds.append(ArrayKind.of(value))
        return tuple(kinds)

    def _options(self, block_size: int | None, backend: str | None, checked: bool) -> Options:
        if backend is not None:
            get_backend(backend)
        return Options(
            self.block_size if block_size is None else check_block_size(block_size), backend, checked
        )

    def lower(
        self,
        target: str,
        /,
        *args: Any,
        block_size: int | None = None,
        backend: str | None = None,
        checked: bool = False,
        **named: Any,
    ) -> Lowered:
        """The kernel for `target`, and for arguments of these types. It needs no device."""
        options = self._options(block_size, backend, checked)
        kinds = self._kinds(self._parameters.bind(args, named))
        return Lowered(self._parameters, self._body, kinds, get_target(target), options)

    def launch(
        self,
        grid: Grid,
        /,
        *args: Any,
        device: str | Device | None = None,
        stream: Stream | None = None,
        block_size: int | None = None,
        backend: str | None = None,
        checked: bool = True,
        **named: Any,
    ) -> None:
        """Run `grid` blocks. With NumPy arrays it waits and updates them; with Buffers alone it does not wait."""
        # Every launch pays for each line from here on, so whatever is rare is left to other methods.
        is_constant = self._parameters.is_constant
        if named or len(args) != len(is_constant):
            args = self._parameters.bind(args, named)
        if type(grid) is int:
            x, y, z = grid, 1, 1
        else:
            x, y, z = _three_axes(grid)
        numbers: list[Any] = []
        held: list[Any] = []
        try:
            where = device._context if type(device) is Device else device
            key: list[Any] = [
                where,
                stream and stream.device._context,
                block_size,
                backend,
                checked,
                x >= _NARROW_GRID,
            ]
            for value, constant in zip(args, is_constant):  # noqa: B905
                kind = type(value)
                if constant:
                    key += kind, value
                elif kind is Buffer:
                    name, own = value._as_argument or staging.describe(
                        value, self._role(staging.place_of(args, value))
                    )
                    key.append(name)
                    numbers += own
                    held.append(value._cell.span or value._span)
                elif kind is int:
                    key.append(-1 << 31 <= value < 1 << 31 or (value < 1 << 63,))
                    numbers.append(value)
                else:
                    key.append(kind)
                    numbers.append(value)
            variant, own_stream = self._shortcuts[tuple(key)]
        except (KeyError, TypeError, AttributeError):
            options = self._options(block_size, backend, checked)._replace(wide=x >= _NARROW_GRID)
            own_stream = staging.default_stream(staging.choose_device(args, device, stream))
            if any(self._is_foreign(args, place) for place in range(len(args))):
                self._launch_staged((x, y, z), args, stream or own_stream, options)
                return
            variant = self._prepare(args, stream or own_stream, options)
            self._shortcuts[tuple(key)] = variant, own_stream
        stream = stream or own_stream
        lane = stream._open
        ledger = own_stream.device._context.ledger
        try:
            for a_start, a_end, b_start, b_end in variant.rivals:
                if numbers[a_start] < numbers[b_end] and numbers[b_start] < numbers[a_end]:
                    variant = variant.aliased
                    break
            if (
                variant.direct
                and lane
                and 0 < x < _NARROW_GRID
                and 0 < y <= _MOST_ROWS >= z > 0
                and not (stream._capture or this_thread.in_callback)
                and not (ledger.may_be_tainted and any(span.memory in ledger.taints for span in held))
            ):
                watch = None
                if variant.explain:
                    watch = ledger.watch()
                    watch.explain = variant.explain
                    numbers.append(watch.address)
                if variant.direct(lane.handle, x, y, z, variant.pick(numbers)):
                    lane.keep(entry := (lane, watch, True, variant.effects, (held, numbers)))
                    if watch or ledger.log:
                        ledger.record(entry)
                    return
            if min(x, y, z) != 0:
                variant.enqueue(stream, (x, y, z), held, numbers)
        except Error as error:
            self._fail(stream, variant.effects(held, numbers).writes, error)
            raise

    def _fail(self, stream: Stream, writes: Sequence[Ranges], error: Error) -> None:
        if stream._capture:
            stream._capture.spoil(f"launch {self._parameters.title}, which failed")
        else:
            stream.device._context.ledger.fail(self._parameters.title, writes, error)

    def _prepare(self, args: Sequence[Any], stream: Stream, options: Options) -> Variant:
        kinds, names, device = self._kinds(args), self._parameters.names, stream.device
        buffers = {
            names[place]: args[place] for place, kind in enumerate(kinds) if isinstance(kind, ArrayKind)
        }
        for name, buffer in buffers.items():
            require(device, buffer, Buffer, self._role(names.index(name)))
        # A dtype equals much that is no dtype, so it is no part of a key.
        key = device._context, options, *(kind if isinstance(kind, tuple) else kind.name for kind in kinds)
        if key in self._variants:
            return self._variants[key]
        counts = [
            3 + kind.rank if isinstance(kind, ArrayKind) else int(not constant)
            for kind, constant in zip(kinds, self._parameters.is_constant, strict=True)
        ]

        def lower(**changes: Any) -> Lowered:
            return Lowered(
                self._parameters, self._body, kinds, target_of(device), options._replace(**changes)
            )

        lowered = None
        try:
            lowered = lower()
            self._variants[key] = Variant(lower, lowered, device, [0, *itertools.accumulate(counts)])
        except Error as error:
            written = lowered._written if lowered else self._parameters.perhaps_written()
            self._fail(stream, [Ranges.of(buffers[name]._span) for name in written & buffers.keys()], error)
            raise
        return self._variants[key]

    def _launch_staged(self, grid: Grid, args: Sequence[Any], stream: Stream, options: Options) -> None:
        """For NumPy arrays, and other libraries' arrays."""
        places = [place for place in range(len(args)) if self._is_foreign(args, place)]
        staged = staging.Staged(args, places, stream, self._role)
        written = self._prepare(staged.args, stream, options).lowered._written
        outputs = [place for place, name in enumerate(self._parameters.names) if name in written]
        with staged.results(outputs):
            choices: dict[str, Any] = {
                name: getattr(options, name) for name in ("block_size", "backend", "checked")
            }
            self.launch(grid, *staged.args, stream=stream, **choices)

    def _is_foreign(self, args: Sequence[Any], place: int) -> bool:
        is_array = hasattr(args[place], "__dlpack_device__") and not isinstance(
            args[place], (Buffer, np.generic)
        )
        return is_array and not self._parameters.is_constant[place]


def _three_axes(grid: Any) -> tuple[int, int, int]:
    try:
        x, *rest = map(operator.index, grid if hasattr(grid, "__len__") else (grid,))
        y, z = *rest, *[1] * (2 - len(rest))
    except (TypeError, ValueError):
        raise InputError(
            f"the grid {grid!r} must be one to three whole numbers, which count blocks."
        ) from None
    return x, y, z


@overload
def jit(function: Callable[..., None], /) -> Kernel: ...
@overload
def jit(*, block_size: int = 256) -> Callable[[Callable[..., None]], Kernel]: ...
def jit(function: Callable[..., None] | None = None, /, *, block_size: int = 256) -> Any:
    """Make a function a kernel, whose blocks have `block_size` threads unless a launch says otherwise."""
    return (
        functools.partial(Kernel, block_size=block_size) if function is None else Kernel(function, block_size)
    )
