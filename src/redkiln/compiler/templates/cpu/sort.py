"""Stable sorts of rows of unsigned keys on the CPU. They give the positions of the first `count`."""

from redkiln.codegen import language as k
from redkiln.codegen.language.indices import compute
from redkiln.compiler.templates.elementwise import vector_width
from redkiln.compiler.templates.operands import Operand, Result
from redkiln.compiler.templates.sites import Site, element, fold
from redkiln.compiler.templates.sort import Entries, entries_in_workspace
from redkiln.compiler.templates.template import Context, Items, Itemwise
from redkiln.core import dtypes, symbolic
from redkiln.core.dtypes import I32, DType
from redkiln.core.symbolic import Dim, ceildiv

_FEW = 24  # keys, which are quicker to insert one by one than to count by their digits
_DIGITS = 256


class CpuSort(Itemwise):
    """Gathers keys until its buffer is full, and sorts them. From then on only better keys get in."""

    name = "sort"

    def __init__(self, context: Context, keys: Operand, result: Result, dtype: DType) -> None:
        super().__init__(context)
        self.keys, self.result, self.dtype = keys, result, dtype
        (self.rows, self.length), self.count = keys.shape, result.shape[1]
        self.width = vector_width(context, self.length, dtype.itemsize)
        self.room = symbolic.minimum(self.length, 2 * self.count + 32)
        self.items = Items(context, self.rows, 1, 8 * max(self.example(self.length), 1))

    @k.function
    def _work(self, row: Dim, _: Dim) -> None:
        size = self.room + self.width  # The last vector may go past the room.
        entries = entries_in_workspace(self.context, self.dtype, 2 * self.rows * size, coherent=False)
        chunks, count = compute(ceildiv(self.length, self.width)), compute(self.count)
        source, target = compute(2 * row * size), compute((2 * row + 1) * size)
        zero, last = k.constant(0, count.dtype), k.constant(dtypes.limits(self.dtype)[1], self.dtype)
        chunk, held, bound = zero, zero, last
        while chunk < chunks:
            while (chunk < chunks) & (held < compute(self.room)):
                places = k.index(chunk, ceildiv(self.length, self.width)) * self.width + element(self.width)
                site = Site((row, places), self.width).within(places, self.length)
                keys = k.splat(k.where(site.mask, self.keys.load(site), last), self.width)
                if fold(keys, k.math.minimum) < bound:
                    for number, key in enumerate(keys):
                        entries.put(source + held, key, chunk * self.width + number)
                        held += (key < bound).to(held.dtype)
                chunk += 1
            if min(held, count) <= _FEW:
                _insertion_sort(entries, source, held, count)
            else:
                source, target = _radix_sort(entries, source, target, held)
            if held >= count:  # That may be 0, if the data decide it.
                held, bound = count, entries.key(source + compute(symbolic.maximum(self.count, 1)) - 1)
        # The greatest key is below no bound, so those that have it are taken now, as they come.
        place = zero
        while held < count:
            entries.places[source + held] = place
            held += (self.keys.load(Site((row, k.index(place, self.length)))) == last).to(held.dtype)
            place += 1
        for at in k.steps(self.count):
            self.result.store(Site((row, at)), entries.place(source + compute(at)))


@k.function
def _insertion_sort(entries: Entries, start: k.Value, held: k.Value, count: k.Value) -> None:
    """Only the first `count` end up in order."""
    for number in range(1, held):
        key, place, at = (
            entries.key(start + number),
            entries.place(start + number),
            start + min(number, count),
        )
        while at > start and key < entries.key(at - 1):
            entries.put(at, entries.key(at - 1), entries.place(at - 1))
            at -= 1
        entries.put(at, key, place)


@k.function
def _radix_sort(entries: Entries, source: k.Value, target: k.Value, held: k.Value) -> tuple[k.Value, k.Value]:
    """By bytes, from the lowest. Each pass copies from one side to the other; gives the sides after the last."""
    starts, first = k.shared(I32, _DIGITS), entries.key(source)
    differing = k.constant(0, first.dtype)
    for at in range(source, source + held):
        differing |= entries.key(at) ^ first
    for shift in range(0, 8 * first.dtype.itemsize, 8):
        if (differing >> shift) % _DIGITS != 0:
            for digit in range(_DIGITS):
                starts[digit] = 0
            for at in range(source, source + held):
                starts[(entries.key(at) >> shift) % _DIGITS] += 1
            total = k.constant(0, I32)
            for digit in range(_DIGITS):
                starts[digit], total = total, total + starts[digit]
            for at in range(source, source + held):
                key = entries.key(at)
                slot = starts[(key >> shift) % _DIGITS]
                starts[(key >> shift) % _DIGITS] = slot + 1
                entries.put(target + slot, key, entries.place(at))
            source, target = target, source
    return source, target
