"""The host CPU. A block is one thread, and `Binary` gives the calling convention."""

from __future__ import annotations

import math
from collections.abc import Iterator

from redkiln.codegen.backends.llvm import conversions
from redkiln.codegen.backends.llvm.dialect import Access, Dialect
from redkiln.codegen.backends.llvm.writer import Value, constant, i32, type_name
from redkiln.codegen.ir import Kernel, Op
from redkiln.core import dtypes
from redkiln.core.dtypes import SIGNED, DType
from redkiln.core.targets import Target
from redkiln.errors import CompileError
from redkiln.plan.model import VNNI_SUFFIX
from redkiln.system import native

_PAGE_BYTES = 4096  # the least of any system
_PLACE = "ptr noalias align 64 %shared, ptr noalias readonly %grid, i32 %block0, i32 %block1, i32 %block2"


class Host(Dialect):
    format = native.FORMAT
    buffer_type = "ptr"
    shared_base = Value("ptr", 1, "%shared")
    half = "i16"  # Even moving a `half` can call a library.

    def __init__(self, kernel: Kernel, target: Target) -> None:
        if kernel.block_size != 1:
            raise CompileError(
                f"{kernel.name} has blocks of {kernel.block_size} threads, but on {target.name} a block is one "
                "thread. Use a block size of 1, or a sim: device."
            )
        super().__init__(kernel, target)
        self._zero_bytes = 0

    @staticmethod
    def machine(target: Target) -> tuple[str, str, str]:
        return native.TRIPLE.format(target.family), target.processor, ""

    def module(self, parameters: list[tuple[str, str]], body: str) -> str:
        versions = [(self.symbol, "")]
        if self.target.processor == "x86-64-v4" and any(map(self._multiplies_pairs, self.kernel.body.walk())):
            # Most such chips add the products in the same instruction. The driver picks the version.
            versions.append((self.symbol + VNNI_SUFFIX, ' "target-features"="+avx512vnni"'))
        lines = [line for version in versions for line in self._functions(*version, parameters, body)]
        if self._zero_bytes:
            size = self._zero_bytes
            lines.append(
                f"@zeros$ = private constant [{size} x i8] zeroinitializer, align {1 << size.bit_length()}"
            )
        return "\n".join(lines)

    def _multiplies_pairs(self, op: Op) -> bool:
        return op.name == "mul" and self.kernel.types[op.results[0]] == (dtypes.I32, 32)

    def _functions(self, name: str, features: str, parameters: list[tuple[str, str]], body: str) -> list[str]:
        """Only a function's parameters can be noalias, so the entry point unpacks them for a second function."""
        bits = 8 * self.target.vector_bytes
        widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        attributes = f'nounwind "no-builtins" {widths}{features}'
        return [
            f"define void @{name}(ptr %arguments, {_PLACE}) {attributes} {{",
            *(
                f"  %slot{i} = getelementptr i64, ptr %arguments, i32 {i}\n"
                f"  %argument{i} = load {kind}, ptr %slot{i}"
                for i, (kind, _) in enumerate(parameters)
            ),
            f"  tail call fastcc void @{name}.body({_PLACE}"
            + "".join(f", {kind} %argument{i}" for i, (kind, _) in enumerate(parameters))
            + ")\n  ret void\n}",
            f"define internal fastcc void @{name}.body({_PLACE}"
            + "".join(f", {kind} {argument}" for kind, argument in parameters)
            + f") {attributes} {{\n{body}\n}}",
        ]

    def position(self, name: str, axis: int) -> Value:
        if name == "grid_size":
            return self.writer.value(
                "i32", 1, f"load i32, {self.writer.offset(Value('ptr', 1, '%grid'), 'i32', axis)}"
            )
        return Value("i32", 1, f"%block{axis}") if name == "block_id" else i32(0)

    def fast(self, name: str, a: Value) -> Value:
        w = self.writer
        return w.binary("fdiv", constant("float", 1, a.width), a if name == "rcp" else w.apply("sqrt", a))

    def order(self, op: Op) -> None:
        if op.name == "fence":
            self.writer.do("fence seq_cst")

    def prefetch(self, access: Access) -> None:
        """Into the second-level cache, so that it displaces nothing that is being worked on."""
        self.writer.call_void("prefetch", self.pointer(access), i32(0), i32(2), i32(1))

    def shuffle_word(self, word: Value, lane: Value) -> Value:
        return word

    def shuffle_xor_word(self, word: Value, mask: int) -> Value:
        return word

    def ballot(self, condition: Value) -> Value:
        return condition

    def from_half(self, a: Value) -> Value:
        if self.target.half_conversions:
            return super().from_half(a)
        return conversions.float_from_half_bits(self.writer, a)

    def to_half(self, a: Value) -> Value:
        return (
            super().to_half(a) if self.target.half_conversions else conversions.half_by_bits(self.writer, a)
        )

    def to_integer(self, a: Value, dtype: DType) -> Value:
        """LLVM saturates one element at a time on x86."""
        w, element = self.writer, self.element(dtype)
        low, high = dtypes.limits(dtype)
        too_high = w.compare("fcmp oge", a, math.ldexp(1, int(high).bit_length()))
        result = w.cast("fptosi" if dtype in SIGNED else "fptoui", a, element)
        result = w.select(w.compare("fcmp ogt", a, low), result, low)
        result = w.select(too_high, constant(element, high, a.width), result)
        return w.select(w.compare("fcmp ord", a, a), result, 0)

    def fma(self) -> str:
        return "fmuladd"  # `fma` would call a library where there is no such instruction.

    def _anywhere(self, access: Access) -> Access:
        """A buffer may be a caller's array, which is aligned only for its elements. That costs nothing here."""
        return access._replace(align=access.itemsize) if access.memory in self.use else access

    def load(self, access: Access) -> Value:
        w, mask, access = self.writer, access.mask, self._anywhere(access)
        if mask is None or access.coherent:
            return super().load(access)
        if mask.width > 1 and access.size > self.target.vector_bytes:
            return w.pack([self.load(piece) for piece, _ in self._halves(access, mask)])
        pointer, kind = self.pointer(access), type_name(access.element, access.width)
        if mask.width > 1:
            return self._load_some(access, pointer, mask)
        self._zero_bytes = max(self._zero_bytes, access.size)
        pointer = w.select(mask, pointer, Value("ptr", 1, "@zeros$"))
        return w.value(access.element, access.width, f"load {kind}, {pointer}, align {access.align}")

    def _halves(self, access: Access, mask: Value) -> Iterator[tuple[Access, range]]:
        """Where LLVM 22 splits a load itself, and a part's mask is all false, it crashes or loads regardless."""
        for piece in self.pieces(access._replace(mask=None), access.size // 2):
            places = range(piece.offset - access.offset, piece.offset - access.offset + piece.width)
            yield piece._replace(mask=self.writer.extract(mask, places)), places

    def _load_some(self, access: Access, pointer: Value, mask: Value) -> Value:
        w, zero = self.writer, Value(access.element, access.width, "zeroinitializer")

        def masked() -> Value:
            loaded = w.call(*zero[:2], "masked.load", f"ptr align {access.align} {pointer.name}", mask, zero)
            # LLVM 22 merges the load into a later choice by the same mask, even past a store.
            return loaded if self.is_unchanging(access.memory) else w.value(*zero[:2], f"freeze {loaded}")

        def whole() -> Value:
            """Volatile, so that LLVM concludes nothing from the elements that lie outside the array."""
            return w.select(mask, w.value(*zero[:2], f"load volatile {zero.type}, {pointer}, align 1"), zero)

        if access.itemsize >= self.target.masked_load_bytes > 0:
            return masked()
        # LLVM would branch for each element. But a page that holds one of them can be read anywhere.
        place = w.binary("and", w.cast("ptrtoint", pointer, "i64"), _PAGE_BYTES - 1)
        is_in_one_page = w.compare("icmp sle", place, _PAGE_BYTES - access.size)
        loaded = w.when(self._holds(mask, "or"), lambda: w.when(is_in_one_page, whole, masked))
        assert loaded is not None
        return loaded

    def _holds(self, mask: Value, combiner: str) -> Value:
        return self.writer.call("i1", 1, f"vector.reduce.{combiner}", mask)

    def store(self, access: Access, value: Value) -> None:
        w, mask, access = self.writer, access.mask, self._anywhere(access)
        if mask is None or mask.width == 1:
            return super().store(access, value)

        def masked() -> None:
            w.call_void("masked.store", value, f"ptr align {access.align} {self.pointer(access).name}", mask)

        def halves() -> None:
            for piece, places in self._halves(access, mask):
                self.store(piece, w.extract(value, places))

        is_wide = access.size > self.target.vector_bytes
        if self.target.masked_stores:
            return halves() if is_wide else masked()
        some = halves if is_wide or mask.width > 8 else masked
        w.when(
            self._holds(mask, "and"),
            lambda: self.store(access._replace(mask=None), value),
            lambda: w.when(self._holds(mask, "or"), some),
        )
