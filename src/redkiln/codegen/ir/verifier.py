"""Checks a kernel against the table of ops: that it is well formed, and that its target has what it uses."""

import functools
from collections.abc import Sequence

from redkiln.codegen.ir.ops import OPS
from redkiln.codegen.ir.structure import Block, Kernel, Op, Type
from redkiln.core.dtypes import BOOL, HALVES, I32, I64, INTEGERS, U64, accumulator
from redkiln.core.targets import Target, matrix_instruction
from redkiln.errors import CompileError

_NAMED = {"bool": [Type(BOOL)], "int32": [Type(I32)], "uint64": [Type(U64)], "index": [Type(I32), Type(I64)]}


def require_support(kernel: Kernel, target: Target) -> None:
    """Every backend, and the simulator, asks this first."""
    for op in kernel.body.walk():
        name, exists = op.name, OPS[op.name].exists_on(target)
        if name == "mma":
            name = f"mma {op.attrs['instruction']}"
            exists = matrix_instruction(op.attrs["instruction"]) in target.matrix
        elif name == "dot":
            dtype = kernel.types[op.args[0]].dtype
            name, exists = f"dot of {dtype}", dtype.name in target.dot_types
        if not exists:
            raise CompileError(f"{kernel.name} uses {name}, which {target.name} does not have.")


def verify(kernel: Kernel) -> None:
    """Raises CompileError at the first op with wrong types, attributes or blocks, or an operand out of reach."""
    defined: set[int] = set()

    def fail(problem: str, op: Op | None = None) -> CompileError:
        place = f"{op.name} {op.location}".strip() if op else "a block"
        return CompileError(
            f"the IR of {kernel.name} is not valid: {place} {problem}. This is a bug in redkiln."
        )

    def define(values: Sequence[int], visible: set[int], op: Op | None = None) -> None:
        for value in values:
            if value in defined or not 0 <= value < len(kernel.types):
                raise fail(f"defines %{value}, which is defined already or has no type", op)
            defined.add(value)
            visible.add(value)

    def use(values: Sequence[int], visible: set[int], op: Op | None = None) -> None:
        if not visible.issuperset(values):
            raise fail(f"uses %{min(set(values) - visible)}, whose definition does not dominate it", op)

    def visit(block: Block, visible: set[int]) -> None:
        define(block.params, visible)
        for op in block.ops:
            use(op.args, visible, op)
            for inner in op.blocks:
                visit(inner, set(visible))
            define(op.results, visible, op)
            if problem := _problem(kernel, op):
                raise fail(problem, op)
        use(block.yields, visible)

    scalars: set[int] = set()
    define([parameter.value for parameter in kernel.parameters if parameter.value is not None], scalars)
    visit(kernel.body, scalars)


def _problem(kernel: Kernel, op: Op) -> str | None:
    if op.name not in OPS:
        return "is no op"
    definition, types = OPS[op.name], kernel.types
    attrs = {name: list(x) if isinstance(x, tuple) else x for name, x in op.attrs.items()}
    wanted = definition.attrs
    if op.name == "load" and "coherent" in attrs:
        wanted = {**wanted, "coherent": bool}
    if attrs.keys() != wanted.keys() or not all(isinstance(attrs[name], wanted[name]) for name in wanted):
        return f"has the attributes {op.attrs}, but takes {list(wanted)}"
    args, results = [types[x] for x in op.args], [types[x] for x in op.results]
    if not (_fits_signature(op.name, tuple(args), tuple(results)) and _fits_rule(op, args, results)):
        return f"cannot make {results} of {args} with {op.attrs}: it is `{definition.signature}`"
    if "memory" in attrs and not _fits_memory(kernel, op, results or args[1:2]):
        return f"does not fit its memory, with {op.attrs}"
    blocks = [([types[x] for x in block.params], [types[x] for x in block.yields]) for block in op.blocks]
    if blocks != (expected := _blocks(op, args, results)):
        return f"has blocks that take and yield {blocks}, not {expected}"
    return None


@functools.lru_cache(maxsize=1 << 14)
def _fits_signature(name: str, args: tuple[Type, ...], results: tuple[Type, ...]) -> bool:
    definition, pairs = OPS[name], list[tuple[str, Type]]()
    for text, given in zip(definition.signature.split("->"), (args, results), strict=True):
        words = text.split()
        required = [word for word in words if word != "..." and not word.startswith("[")]
        if len(given) < len(required) or (len(given) > len(words) and "..." not in words):
            return False
        pairs += zip((word.strip("[]") for word in words), given, strict=False)
    own = next((kind for word, kind in pairs if word in ("T", "t")), Type(BOOL))
    each = Type(BOOL, own.width)
    allowed = {**_NAMED, "bools": [each], "mask": [each, Type(BOOL)], "T": [], "t": []}
    if own.dtype in definition.dtypes:
        allowed |= {"T": [own], "t": [Type(own.dtype)]}
    return all(kind in allowed[word] for word, kind in pairs if word in allowed)


def _fits_rule(op: Op, args: list[Type], results: list[Type]) -> bool:
    """What a signature cannot say."""
    match op.name, args, results:
        case "const", _, [result]:
            return result.dtype not in INTEGERS or isinstance(op.attrs["value"], int)
        case "block_id" | "grid_size", _, _:
            return op.attrs["axis"] in range(3)
        case "convert", [a], [result]:
            return a.width == result.width
        case "bitcast", [a], [result]:
            return BOOL not in (a.dtype, result.dtype) and _bytes(a) == _bytes(result)
        case "pack", _, [result]:
            return {a.dtype for a in args} == {result.dtype} and sum(a.width for a in args) == result.width
        case "extract", [a], [result]:
            places = op.attrs["elements"]
            return result == Type(a.dtype, len(places)) and all(0 <= place < a.width for place in places)
        case "dot", [a, b, c], _:
            return a == b and _bytes(a) == 4 and accumulator(a.dtype) == c.dtype
        case "mma", _, _:
            it = matrix_instruction(op.attrs["instruction"])
            return args == [
                Type(it.dtype, it.a_count),
                Type(it.dtype, it.b_count),
                Type(it.accumulator, it.c_count),
            ]
        case "wgmma_registers", [_, a, _], _:
            return a.dtype in HALVES and a.width == 8
        case "load_matrix", _, [result]:
            return _bytes(result) in (4, 8, 16)
        case "atomic", _, [result]:
            is_bitwise = op.attrs["kind"] in ("and", "or", "xor")
            return (
                result.dtype in INTEGERS
                if is_bitwise
                else op.attrs["kind"] in ("add", "min", "max", "exchange")
            )
        case "wgmma_wait" | "while", _, _:
            return args == results
        case "for", _, _:
            return args[2:] == results and op.attrs["step"] != 0
    return True


def _bytes(kind: Type) -> int:
    return kind.width * kind.dtype.itemsize


def _fits_memory(kernel: Kernel, op: Op, moved: list[Type]) -> bool:
    places = [op.attrs[name] for name in ("memory", "source") if name in op.attrs]
    if not all(0 <= place < len(kernel.memories) for place in places) or op.attrs["align"].bit_count() != 1:
        return False
    memory, source = kernel.memories[places[0]], kernel.memories[places[-1]]
    if op.name == "async_copy":
        is_whole = op.attrs["count"] * memory.dtype.itemsize in (4, 8, 16)
        return is_whole and (memory.space, source.space, memory.dtype) == ("shared", "global", source.dtype)
    if op.name in ("wgmma", "wgmma_registers"):
        return memory.space == source.space == "shared" and memory.dtype == source.dtype in HALVES
    if op.name == "load_matrix" and memory.space != "shared":
        return False
    return op.name == "prefetch" or (
        moved[0].dtype == memory.dtype and (op.name == "load" or not memory.constant)
    )


def _blocks(op: Op, args: list[Type], results: list[Type]) -> list[tuple[list[Type], list[Type]]]:
    """What each of the op's blocks must take and yield."""
    if op.name == "if":
        return [([], results), ([], results)]
    if op.name == "for":
        return [([args[0], *results], results)]
    return [(results, [Type(BOOL)]), (results, results)] if op.name == "while" else []
