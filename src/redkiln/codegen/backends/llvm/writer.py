"""Writes the instructions of one LLVM function as text. llvmlite's own builder is many times slower."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32, "double": 64}
_SHORT_STRUCT = 8  # No intrinsic gives a longer one, and those need their type spelled out.


def type_name(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


class Value(NamedTuple):
    """It prints as an operand: the type, then the name."""

    element: str
    width: int
    name: str

    @property
    def type(self) -> str:
        return type_name(self.element, self.width)

    @property
    def size(self) -> int:
        """In bytes."""
        return BITS[self.element] * self.width // 8

    def __str__(self) -> str:
        return f"{type_name(self.element, self.width)} {self.name}"


def constant(element: str, number: float, width: int = 1) -> Value:
    if element.startswith("i"):
        half = 1 << BITS.get(element, 128) - 1
        text = str((int(number) + half) % (2 * half) - half)
    else:
        text = "0x" + struct.pack(">d", number).hex()
    return Value(element, width, text if width == 1 else f"splat ({element} {text})")


def i32(number: int) -> Value:
    return constant("i32", number)


TRUE, FALSE = Value("i1", 1, "true"), Value("i1", 1, "false")
Action = Callable[[], Value | None]


class Writer:
    """Wherever a second operand may be a number, it takes the first one's type."""

    def __init__(self) -> None:
        self.lines = ["entry:"]
        self.block = "entry"
        self.structs: set[str] = set()  # the definitions that must precede the function
        self._count = 0
        self._scalars: dict[str, list[Value]] = {}  # from which each of these vectors was packed

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def value(self, element: str, width: int, instruction: str) -> Value:
        self._count += 1
        self.lines.append(f"  %t{self._count} = {instruction}")
        return Value(element, width, f"%t{self._count}")

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def binary(self, operation: str, a: Value, b: Value | float) -> Value:
        return self.value(a.element, a.width, f"{operation} {a}, {_like(a, b).name}")

    def compare(self, operation: str, a: Value, b: Value | float) -> Value:
        return self.value("i1", a.width, f"{operation} {a}, {_like(a, b).name}")

    def select(self, condition: Value, a: Value, b: Value | float) -> Value:
        return self.value(a.element, a.width, f"select {condition}, {a}, {_like(a, b)}")

    def cast(self, operation: str, a: Value, element: str) -> Value:
        if a.element == element:
            return a
        return self.value(element, a.width, f"{operation} {a} to {type_name(element, a.width)}")

    def bitcast(self, a: Value, element: str) -> Value:
        if a.element == element:
            return a
        width = BITS[a.element] * a.width // BITS[element]
        return self.value(element, width, f"bitcast {a} to {type_name(element, width)}")

    def call(self, element: str, width: int, intrinsic: str, *args: Value | str) -> Value:
        """LLVM's parser declares intrinsics, and works out their type suffixes."""
        call = f"call {type_name(element, width)} @llvm.{intrinsic}({', '.join(map(str, args))})"
        return self.value(element, width, call)

    def apply(self, intrinsic: str, *args: Value) -> Value:
        """An intrinsic whose result has the type of its first argument."""
        return self.call(args[0].element, args[0].width, intrinsic, *args)

    def call_void(self, intrinsic: str, *args: Value | str) -> None:
        self.do(f"call void @llvm.{intrinsic}({', '.join(map(str, args))})")

    def call_tuple(self, element: str, count: int, callee: str, args: Sequence[Value]) -> Value:
        """A call that gives a struct of `count` equal scalars, which become a vector."""
        kind = element if count == 1 else "{" + ", ".join([element] * count) + "}"
        if count > _SHORT_STRUCT:  # Each element's instruction repeats the type.
            self.structs.add(f"%{element}x{count} = type {kind}")
            kind = f"%{element}x{count}"
        result = self.value(kind, 1, f"call {kind} {callee}({', '.join(map(str, args))})")
        if count == 1:
            return result
        extract = f"extractvalue {result}"
        return self.pack([self.value(element, 1, f"{extract}, {i}") for i in range(count)])

    def offset(self, pointer: Value, element: str, index: Value | int) -> Value:
        if index == 0:
            return pointer
        step = i32(index) if isinstance(index, int) else index
        return self.value(pointer.element, 1, f"getelementptr {element}, {pointer}, {step}")

    def extract(self, a: Value, places: Sequence[int]) -> Value:
        if len(places) == a.width and all(i == place for i, place in enumerate(places)):
            return a
        if len(places) == 1 and a.name in self._scalars:
            return self._scalars[a.name][places[0]]
        if len(places) == 1:
            return self.value(a.element, 1, f"extractelement {a}, i32 {places[0]}")
        if a.width == 1:
            blank = Value(a.element, len(places), "poison")
            a = self.value(a.element, len(places), f"insertelement {blank}, {a}, i32 0")
        return self._shuffle(a, a._replace(name="poison"), places)

    def elements(self, a: Value) -> list[Value]:
        return [*self._scalars.get(a.name, ())] or [self.extract(a, [i]) for i in range(a.width)]

    def each(self, function: Callable[[Value], Value], a: Value) -> Value:
        return self.pack([function(element) for element in self.elements(a)])

    def _shuffle(self, a: Value, b: Value, places: Sequence[int]) -> Value:
        mask = ", ".join("i32 poison" if place < 0 else f"i32 {place}" for place in places)
        return self.value(a.element, len(places), f"shufflevector {a}, {b}, <{len(places)} x i32> <{mask}>")

    def pack(self, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        if any(part.width == 1 for part in parts):
            scalars = [scalar for part in parts for scalar in self.elements(part)]
            result = Value(parts[0].element, len(scalars), "poison")
            element, width, insert = result.element, result.width, f"insertelement {result.type}"
            for i, scalar in enumerate(scalars):
                result = self.value(
                    element, width, f"{insert} {result.name}, {element} {scalar.name}, i32 {i}"
                )
            self._scalars[result.name] = scalars
            return result
        halves = self.pack(parts[: len(parts) // 2]), self.pack(parts[len(parts) // 2 :])
        width = max(half.width for half in halves)
        a, b = (
            h if h.width == width else self.extract(h, [*range(h.width), *[-1] * (width - h.width)])
            for h in halves
        )
        return self._shuffle(a, b, [*range(halves[0].width), *range(width, width + halves[1].width)])

    def when(self, mask: Value | None, action: Action, otherwise: Action = lambda: None) -> Value | None:
        """Branch to `action` if `mask` holds. If that has a result and `otherwise` has none, it is zero."""
        if mask is None:
            return action()
        *arms, after = map(self.fresh, ("masked", "otherwise", "merge"))
        self.do(f"br {mask}, label %{arms[0]}, label %{arms[1]}")
        results, sources = [], []
        for label, work in zip(arms, (action, otherwise), strict=True):
            self.start_block(label)
            results.append(result := work())
            sources.append(f"[{result.name if result else 'zeroinitializer'}, %{self.block}]")
            self.do(f"br label %{after}")
        self.start_block(after)
        first = results[0]
        return first and self.value(first.element, first.width, f"phi {first.type} {', '.join(sources)}")


def _like(a: Value, b: Value | float) -> Value:
    return b if isinstance(b, Value) else constant(a.element, b, a.width)
