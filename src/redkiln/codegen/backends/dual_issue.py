"""Takes apart the paired instructions (VOPD) that RDNA 3 may get wrong, in its machine code.

A pair may not wait for an operand that is still being computed, if the same operand of its other half lies
in a register of the same parity. LLVM 22 does not know that, and can only pair everything or nothing.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Instruction = tuple[int, ...]  # its 32-bit words

_LITERAL, _DPP, _FIRST_VECTOR = 255, (233, 234, 250), 256  # as source operands
_PAIR, _VOP3, _VOP3P = 0b110010, 0b110101, 0b11001100  # the top bits of these encodings
_SOP1, _SOPC, _SOPP = 0b101111101, 0b101111110, 0b101111111
_MEMORY = (0b110110, 0b110111, 0b111000, 0b111101)  # shared, global, buffer and scalar
_BRANCHES, _GET_PC, _PERMLANEX16 = range(32, 43), 71, 604
_MOVE, _WITH_CONSTANT = 8, (1, 2)  # a half's opcodes
# For each other opcode of a half, the one that it has alone (VOP2).
_ALONE = {
    0: 43,
    1: 45,
    2: 44,
    3: 8,
    4: 3,
    5: 4,
    6: 5,
    7: 7,
    9: 1,
    10: 16,
    11: 15,
    12: 2,
    16: 37,
    17: 24,
    18: 27,
}
# On gfx1150, a pair has also read a shuffle's result too early. No cause is known, so none may follow closely.
_AFTER_SHUFFLE = 8


class CannotSplit(Exception):
    """The kernel must be compiled without pairs."""


class _Half(NamedTuple):
    opcode: int
    result: int
    first: int  # any kind of operand
    second: int  # a vector register

    @property
    def registers(self) -> tuple[int | None, int | None]:
        """The vector registers among its two operands."""
        first = self.first - _FIRST_VECTOR if self.first >= _FIRST_VECTOR else None
        return first, None if self.opcode == _MOVE else self.second

    @property
    def has_literal(self) -> bool:
        return self.first == _LITERAL or self.opcode in _WITH_CONSTANT

    def alone(self, literal: Instruction) -> Instruction:
        if self.opcode != _MOVE and self.opcode not in _ALONE:
            raise CannotSplit
        opcode, second = (0b111111, 1) if self.opcode == _MOVE else (_ALONE[self.opcode], self.second)
        return opcode << 25 | self.result << 17 | second << 9 | self.first, *literal * self.has_literal


def _halves(low: int, high: int) -> tuple[_Half, _Half]:
    x = _Half(low >> 22 & 15, high >> 24, low & 511, low >> 9 & 255)
    return x, _Half(low >> 17 & 31, high >> 16 & 254 | ~x.result & 1, high & 511, high >> 9 & 255)


def _length(word: int, following: int) -> int:
    """In words, of the instruction that starts with these two."""
    if word >> 31 == 0:  # VOP1, VOP2 and VOPC. Four FMAs always have a constant.
        return 1 + (word & 511 in (_LITERAL, *_DPP) or word >> 25 in (44, 45, 55, 56))
    if word >> 23 == _SOP1 and word >> 8 & 255 != _GET_PC:
        return 1 + (word & 255 == _LITERAL)
    if word >> 23 == _SOPP:
        return 1
    if word >> 23 == _SOPC or 0b1000 <= word >> 28 < 0b1011:  # SOP2 has two such FMAs.
        return 1 + (_LITERAL in (word & 255, word >> 8 & 255) or word >> 23 & 127 in (69, 70))
    if word >> 28 == 0b1011 and word >> 23 != _SOP1:  # SOPK, with `s_setreg_imm32`
        return 1 + (word >> 23 & 31 == 19)
    if word >> 26 == _PAIR:
        return 2 + any(half.has_literal for half in _halves(word, following))
    if word >> 26 == _VOP3 or word >> 24 == _VOP3P:
        sources = [following >> shift & 511 for shift in (0, 9, 18)]
        return 2 + (_LITERAL in sources or sources[0] in _DPP)
    if word >> 26 in _MEMORY:
        return 2
    raise CannotSplit  # also for a branch that is so long that it computes an address


def instructions(code: bytes) -> Iterator[Instruction]:
    words, start = (*struct.unpack(f"<{len(code) // 4}I", code), 0), 0
    while start < len(words) - 1:
        end = start + _length(words[start], words[start + 1])
        yield words[start:end]
        start = end


def _is_shuffle(instruction: Instruction) -> bool:
    word = instruction[0]
    if word >> 26 == _VOP3:
        return word >> 16 & 1023 == _PERMLANEX16
    return word >> 31 == 0 and word & 511 in _DPP


def _safely(instruction: Instruction, follows_shuffle: bool) -> Instruction:
    if instruction[0] >> 26 != _PAIR:
        return instruction
    (x, y), literal = _halves(*instruction[:2]), instruction[2:]
    if x.result in y.registers:  # Later versions of LLVM do not pair these either.
        if y.result in x.registers:
            raise CannotSplit
        return y.alone(literal) + x.alone(literal)
    operands = zip(x.registers, y.registers, strict=True)
    if follows_shuffle or any(a is not None and b is not None and a % 2 == b % 2 for a, b in operands):
        return x.alone(literal) + y.alone(literal)
    return instruction


def _starts(code: Sequence[Instruction]) -> list[int]:
    return list(itertools.accumulate(map(len, code), initial=0))


def split_unsafe_pairs(code: bytes) -> bytes:
    """A constant that both halves share is then stored twice, so the code may grow."""
    old, new, last_shuffle = list(instructions(code)), [], -_AFTER_SHUFFLE - 1
    for place, instruction in enumerate(old):
        last_shuffle = place if _is_shuffle(instruction) else last_shuffle
        new.append(_safely(instruction, place - last_shuffle <= _AFTER_SHUFFLE))
    moved = dict(zip(starts := _starts(old), _starts(new), strict=True))
    for place, (word, *_) in enumerate(old):
        if word >> 23 == _SOPP and word >> 16 & 127 in _BRANCHES:
            following = starts[place + 1]
            distance = moved[following + (word & 0xFFFF ^ 0x8000) - 0x8000] - moved[following]
            if not -0x8000 <= distance < 0x8000:
                raise CannotSplit
            new[place] = (word & ~0xFFFF | distance & 0xFFFF,)
    words = list(itertools.chain.from_iterable(new))
    return struct.pack(f"<{len(words)}I", *words)
