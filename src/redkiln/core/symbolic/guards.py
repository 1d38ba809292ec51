"""Decisions about sizes. Each is taken on the example, and leaves a guard unless it is proved."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from redkiln.core.symbolic.division import floordiv, mod
from redkiln.core.symbolic.expr import NO_LIMIT, Dim, Var, size_var, variables
from redkiln.core.symbolic.functions import evaluate, wrap
from redkiln.core.symbolic.ranges import alignment, bounds, is_nonnegative
from redkiln.errors import UnsupportedError

Relation = Literal["==", "!=", ">="]
_LARGE_EXTENT = 1 << 16


class ValueUnknown(UnsupportedError):
    """Only the run can find a value that is needed when compiling."""


@dataclass(frozen=True)
class Guard:
    """`value <relation> 0` must hold for a plan to serve a run."""

    value: Dim
    relation: Relation

    def holds(self, sizes: Mapping[str, int]) -> bool:
        value = evaluate(self.value, sizes)
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")

    def __str__(self) -> str:
        return f"{self.value} {self.relation} 0"


def _equality(difference: Dim) -> Guard:
    """In lowest terms, so that it is found again."""
    lowest = floordiv(difference, alignment(difference))
    return Guard(min(lowest, -lowest, key=str), "==")


class ShapeEnv:
    """The open sizes of one compilation, their example values, and the guards so far."""

    def __init__(self) -> None:
        self.examples: dict[str, int] = {}
        self._typical: dict[str, int] = {}
        self._guards: dict[Guard, None] = {}
        self._data_dependent: set[str] = set()
        self.deferred_guards: dict[Guard, None] = {}  # A run fails if one of these does not hold.

    @property
    def guards(self) -> tuple[Guard, ...]:
        return tuple(self._guards)

    def forget_guards(self) -> None:
        """In a copy, whose original will `adopt` those that follow."""
        self._guards = {}

    def adopt(self, guards: Iterable[Guard]) -> None:
        self._guards |= dict.fromkeys(guards)

    def new_size(self, example: int, low: int = 1, high: int = NO_LIMIT) -> Dim:
        """A size that the inputs determine."""
        name = f"s{len(self.examples)}"
        self.examples[name] = example
        unbounded = size_var(name, -(1 << 62), 1 << 62)
        self._guards[Guard(unbounded - low, ">=")] = self._guards[Guard(high - unbounded, ">=")] = None
        return size_var(name, low, high)

    def new_data_dependent_size(self, typical: int, high: int = NO_LIMIT) -> Dim:
        """A size that only the run itself finds. No guard can cover it, so only proofs decide."""
        name = f"n{len(self.examples)}"
        self.examples[name] = typical
        self._data_dependent.add(name)
        return size_var(name, 0, high)

    def is_data_dependent(self, *values: Dim) -> bool:
        return bool(self._data_dependent) and any(
            var.name in self._data_dependent for var in variables(*values)
        )

    def assume_equal(self, a: Dim, b: Dim) -> bool:
        """For sizes that a valid model makes equal: like `equal`, but the run checks data-dependent ones."""
        if not self.is_data_dependent(a - b):
            return self.equal(a, b)
        self.deferred_guards[_equality(a - b)] = None
        return True

    def is_assumed_equal(self, a: Dim, b: Dim) -> bool:
        """Whether a run that gets here has been made to check this, or a multiple of it."""
        return a == b or _equality(a - b) in self.deferred_guards

    def assume_at_most(self, a: Dim, b: Dim) -> bool:
        if not self.is_data_dependent(b - a) or is_nonnegative(b - a):
            return self.at_most(a, b)
        self.deferred_guards[Guard(b - a, ">=")] = None
        return True

    def wrapped(self, value: Dim, bits: int) -> Dim:
        """`value` as a signed integer of that many bits holds it. Where it fits, the expression stays plain."""
        low, high = bounds(value)
        if -(1 << (bits - 1)) <= low and high < 1 << (bits - 1):
            return value
        limit = (1 << min(bits - 1, 62)) - 1  # Guards are also evaluated in int64.
        if not self.is_data_dependent(value):
            fits = abs(self._value(value)) <= limit
        else:  # A product of a few extents leaves 64 bits only in a run that no memory holds.
            large = {var.name: _LARGE_EXTENT for var in variables(value)}
            fits = bits == 64 and abs(evaluate(value, large)) <= limit
        if fits and self.assume_at_most(-limit, value) and self.assume_at_most(value, limit):
            return value
        return wrap(value, bits)

    def example(self, value: Dim) -> int:
        """For choices that affect only speed: this leaves no guard."""
        return evaluate(value, self.examples | self._typical if self._typical else self.examples)

    def expect_at_least(self, sizes: Iterable[Var], least: int) -> None:
        """From now on `example` gives these no less. Guards are still decided on the true examples."""
        self._typical = {size.name: max(self.examples[size.name], least) for size in sizes}

    def _value(self, value: Dim) -> int:
        return evaluate(value, self.examples)

    def specialise(self, value: Dim) -> int:
        """The example's value, which the plan then requires."""
        if self.is_data_dependent(value):
            raise ValueUnknown("a size that must be known when compiling depends on the model's data")
        number = self._value(value)
        self.equal(value, number)
        return number

    def equal(self, a: Dim, b: Dim) -> bool:
        difference = a - b
        if isinstance(difference, int):
            return difference == 0
        if (
            is_nonnegative(difference - 1)
            or is_nonnegative(-difference - 1)
            or self.is_data_dependent(difference)
        ):
            return False
        holds = self._value(difference) == 0
        self._guards[Guard(difference, "==" if holds else "!=")] = None
        return holds

    def at_most(self, a: Dim, b: Dim) -> bool:
        room = b - a
        if is_nonnegative(room):
            return True
        if is_nonnegative(-room - 1) or self.is_data_dependent(room):
            return False
        holds = self._value(room) >= 0
        self._guards[Guard(room if holds else -room - 1, ">=")] = None
        return holds

    def divisible(self, value: Dim, divisor: int) -> bool:
        """A refusal leaves no guard, so the caller's other path must work for every size."""
        remainder = mod(value, divisor)
        return self._value(remainder) == 0 and self.equal(remainder, 0)
