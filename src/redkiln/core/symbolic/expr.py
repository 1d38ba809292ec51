"""The expression: a polynomial over atoms, in one canonical form. A constant is a plain `int`.

There are two kinds of variable. A *size* is fixed for a whole run. An *index* changes within a
kernel, and its extent may be an expression of sizes. `==` compares structure and never guards.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar, TypeAlias


class Atom:
    """A factor that the polynomial does not look into. `key` orders atoms the same in every process."""

    __slots__ = ("_hash", "high", "is_index", "key", "low")

    def __init__(self, key: str, low: int, high: int, is_index: bool) -> None:
        self.key, self.low, self.high, self.is_index = key, low, high, is_index
        self._hash = hash(key)

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        """A text's hash differs between processes."""
        for name, value in (state[1] | {"_hash": hash(state[1]["key"])}).items():
            setattr(self, name, value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key


class Var(Atom):
    __slots__ = ("last", "name")

    def __init__(self, name: str, low: int, last: Dim, is_index: bool) -> None:
        high = last if isinstance(last, int) else last.bounds()[1]
        super().__init__(f"{name}[{low}:{_key(last)}]", low, high, is_index)
        self.name, self.last = name, last

    def __repr__(self) -> str:
        return self.name


class Applied(Atom):
    """One of the functions in `functions.FUNCTIONS`, applied to `args`."""

    __slots__ = ("args", "function")

    def __init__(self, function: str, args: tuple[Dim, ...], low: int, high: int) -> None:
        is_index = any(isinstance(arg, Expr) and arg.is_index for arg in args)
        super().__init__(f"~{function}({','.join(map(_key, args))})", low, high, is_index)
        self.function, self.args = function, args

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(map(repr, self.args))})"


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]
_atom_key = attrgetter("key")


class Expr:
    """A sum of monomials with integer coefficients. The monomial `()` holds the constant."""

    __slots__ = ("_bounds", "_key", "terms")
    # Division needs proofs about expressions, so `division`, which builds on this module, supplies these.
    __floordiv__: ClassVar[Callable[[Expr, Dim], Dim]]
    __rfloordiv__: ClassVar[Callable[[Expr, Dim], Dim]]
    __mod__: ClassVar[Callable[[Expr, Dim], Dim]]
    __rmod__: ClassVar[Callable[[Expr, Dim], Dim]]

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._key: str | None = None
        self._bounds: tuple[int, int] | None = None

    @property
    def key(self) -> str:
        if self._key is None:
            parts = ["*".join([str(c), *map(_atom_key, m)]) for m, c in self.terms.items()]
            self._key = "+".join(sorted(parts))
        return self._key

    @property
    def is_index(self) -> bool:
        return any(atom.is_index for monomial in self.terms for atom in monomial)

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is just one."""
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms.items()
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def sorted_terms(self) -> list[tuple[Monomial, int]]:
        return sorted(self.terms.items(), key=lambda term: [atom.key for atom in term[0]])

    def bounds(self) -> tuple[int, int]:
        if self._bounds is None:
            low = high = 0
            for monomial, coefficient in self.terms.items():
                a = b = coefficient
                for atom in monomial:
                    corners = a * atom.low, a * atom.high, b * atom.low, b * atom.high
                    a, b = min(corners), max(corners)
                low, high = low + a, high + b
            self._bounds = low, high
        return self._bounds

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} depends on the run: ask a ShapeEnv")

    def __add__(self, other: Dim) -> Dim:
        return self._plus(other, 1)

    def _plus(self, other: Dim, sign: int) -> Dim:
        if not isinstance(other, (int, Expr)):
            return NotImplemented
        if not (added := terms_of(other)):
            return self  # with the key and the bounds that it may have worked out
        terms = self.terms.copy()
        for monomial, coefficient in added.items():
            terms[monomial] = terms.get(monomial, 0) + sign * coefficient
        return from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return self if other == 1 else from_terms({m: c * other for m, c in self.terms.items()})
        if not isinstance(other, Expr):
            return NotImplemented
        terms: Terms = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, key=_atom_key))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self._plus(other, -1)

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        terms = sorted(self.sorted_terms(), key=lambda term: not term[0])
        parts = ["*".join(map(repr, m if c == 1 and m else (c, *m))) for m, c in terms]
        return " + ".join(parts).replace("+ -", "- ")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def _key(value: Dim) -> str:
    return value.key if isinstance(value, Expr) else str(value)


def terms_of(value: Dim) -> Terms:
    return value.terms if isinstance(value, Expr) else {(): value} if value else {}


def from_terms(terms: Terms) -> Dim:
    if 0 in terms.values():
        terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not terms or (len(terms) == 1 and () in terms):
        return terms.get((), 0)
    return Expr(terms)


def from_atoms(*atoms: Atom) -> Dim:
    """The product of `atoms`, which are in order."""
    if len(atoms) == 1 and atoms[0].low == atoms[0].high:
        return atoms[0].low
    return Expr({atoms: 1}) if atoms else 1


NO_LIMIT = (1 << 31) - 1  # the upper bound of a size for which none was given


def size_var(name: str, low: int = 1, high: int = NO_LIMIT) -> Dim:
    return from_atoms(Var(name, low, high, is_index=False))


def index_var(name: str, extent: Dim) -> Dim:
    """A variable that runs from 0 to `extent - 1`."""
    return from_atoms(Var(name, 0, max(extent - 1, 0) if isinstance(extent, int) else extent - 1, True))


def by_index(value: Dim) -> dict[Monomial, Dim]:
    """`value` as a sum of products of index atoms, each with a coefficient made of sizes alone."""
    groups: dict[Monomial, Terms] = {}
    for monomial, coefficient in terms_of(value).items():
        if len(monomial) == 1 and monomial[0].is_index:
            groups.setdefault(monomial, {})[()] = coefficient
        else:
            index = tuple(atom for atom in monomial if atom.is_index)
            sizes = tuple(atom for atom in monomial if not atom.is_index)
            groups.setdefault(index, {})[sizes] = coefficient
    return {index: from_terms(terms) for index, terms in groups.items()}


def variables(*values: Dim) -> set[Var]:
    found: set[Var] = set()
    for atom in [atom for value in values for monomial in terms_of(value) for atom in monomial]:
        if isinstance(atom, Applied):
            found |= variables(*atom.args)
        elif isinstance(atom, Var):
            found.add(atom)
    return found
