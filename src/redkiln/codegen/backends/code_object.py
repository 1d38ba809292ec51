"""Linking an AMD code object."""

import struct
from collections.abc import Callable

from redkiln.errors import CompileError
from redkiln.system import elf
from redkiln.system.elf import ALLOC, EXECUTE, HEADER, PAGE, SECTION, SYMBOL, WRITE, Section, Symbol

_SEGMENT = struct.Struct("<IIQQQQQQ")
# The relocations that are relative to their own place: how each is stored, and the shift before that.
_RELATIVE = {4: ("<I", 0), 5: ("<Q", 0), 10: ("<I", 0), 11: ("<I", 32)}


def _string_table(names: list[str]) -> tuple[bytes, list[int]]:
    table, starts = b"\0", []
    for name in names:
        starts.append(len(table))
        table += name.encode() + b"\0"
    return table, starts


def _place(sections: list[Section], start: int) -> list[int]:
    """Each section's address, which is also its place in the file. New permissions start a new page."""
    addresses, flags = [0], ALLOC
    for section in sections[1:]:
        step = PAGE if section.flags not in (0, flags) else max(section.alignment, 1)
        addresses.append(-(-start // step) * step)
        start, flags = addresses[-1] + len(section.data), section.flags
    return addresses


def _rewrite_kernel(inputs: list[Section], symbols: list[Symbol], rewrite: Callable[[bytes], bytes]) -> None:
    (place,) = (i for i, section in enumerate(inputs) if section.flags & EXECUTE)
    (row,) = (i for i, symbol in enumerate(symbols) if symbol.section == place and symbol.is_global)
    text, size = inputs[place].data, symbols[row].size
    kernel = rewrite(text[:size])  # What follows is padding, for the chip's prefetching.
    inputs[place] = inputs[place]._replace(data=kernel + text[size:])
    symbols[row] = symbols[row]._replace(size=len(kernel))


def link_code_object(relocatable: bytes, rewrite: Callable[[bytes], bytes] | None = None) -> bytes:
    """The shared object that HIP loads, from one object file with no outside references.

    `rewrite` changes the instructions of its one kernel, which must hold no relocation.
    """
    inputs = elf.read_sections(relocatable)
    symbols = elf.read_symbols(inputs)
    if rewrite:
        _rewrite_kernel(inputs, symbols, rewrite)
    if missing := [symbol.name for symbol in symbols[1:] if not symbol.section]:
        raise CompileError(f"it refers to {', '.join(missing)}, which nothing defines")
    exported = [symbol for symbol in symbols if symbol.is_global]
    names, name_starts = _string_table([symbol.name for symbol in exported])
    blank = bytes(SYMBOL.size * (len(exported) + 1))
    # One bucket, whose chain runs from the last symbol down to the first.
    chain = [1, len(exported) + 1, len(exported), 0, *range(len(exported))]
    loaded = sorted((i for i, s in enumerate(inputs) if s.flags & ALLOC), key=lambda i: inputs[i].flags)
    number = {old: new for new, old in enumerate(loaded, 4)}
    dynamic, symtab = 4 + len(loaded), 5 + len(loaded)
    sections = [
        Section("", 0, 0, b"", 0),
        Section(".dynsym", elf.DYNSYM, ALLOC, blank, 8, 3, 1, SYMBOL.size),
        Section(".hash", elf.HASH, ALLOC, struct.pack(f"<{len(chain)}I", *chain), 4, 1, 0, 4),
        Section(".dynstr", elf.STRTAB, ALLOC, names),
        *(inputs[old] for old in loaded),
        Section(".dynamic", elf.DYNAMIC, ALLOC | WRITE, bytes(96), 8, 3, 0, 16),
        # The loader needs only .dynsym, but HIP itself crashes without these two.
        Section(".symtab", elf.SYMTAB, 0, blank, 8, symtab + 1, 1, SYMBOL.size),
        Section(".strtab", elf.STRTAB, 0, names),
    ]
    titles, title_starts = _string_table([*(section.name for section in sections[1:]), ".shstrtab"])
    sections.append(Section(".shstrtab", elf.STRTAB, 0, titles))
    # The loader takes the image's size from the last segment, so they keep the order of their addresses.
    permissions = list(dict.fromkeys(section.flags for section in sections if section.flags))
    segment_count = len(permissions) + 2
    addresses = _place(sections, HEADER.size + segment_count * _SEGMENT.size)
    table_start = -(-(addresses[-1] + len(titles)) // 8) * 8
    image = bytearray(table_start)

    def put(address: int, data: bytes) -> None:
        image[address : address + len(data)] = data

    def address_of(symbol: Symbol) -> int:
        return addresses[number[symbol.section]] + symbol.value

    def segment(kind: int, members: list[int], alignment: int) -> bytes:
        start = 0 if members[0] == 1 else addresses[members[0]]  # The first one holds the headers too.
        size = addresses[members[-1]] + len(sections[members[-1]].data) - start
        flags = sections[members[0]].flags
        access = 4 | (2 if flags & WRITE else 0) | (1 if flags & EXECUTE else 0)
        return _SEGMENT.pack(kind, access, start, start, start, size, size, alignment)

    for section, address, title in zip(sections, addresses, [0, *title_starts], strict=True):
        put(address, section.data)
        place = (address if section.flags else 0), address, len(section.data)
        links = section.link, section.info, section.alignment, section.entry_size
        image += SECTION.pack(title, section.kind, section.flags, *place, *links)
    for row, (symbol, name) in enumerate(zip(exported, name_starts, strict=True), 1):
        entry = name, symbol.info, symbol.other, number[symbol.section], address_of(symbol), symbol.size
        for table in (1, symtab):
            put(addresses[table] + row * SYMBOL.size, SYMBOL.pack(*entry))
    tags = 6, addresses[1], 11, SYMBOL.size, 5, addresses[3], 10, len(names), 4, addresses[2], 0, 0
    put(addresses[dynamic], struct.pack("<12Q", *tags))
    for changed, offset, kind, index, addend in elf.read_relocations(inputs):
        if changed in number:
            if kind not in _RELATIVE:
                raise CompileError(f"it needs a relocation of type {kind}, for {symbols[index].name}")
            (form, shift), at = _RELATIVE[kind], addresses[number[changed]] + offset
            value = (address_of(symbols[index]) + addend - at) >> shift
            put(at, struct.pack(form, value % (1 << 8 * struct.calcsize(form))))

    segments = [segment(1, [i for i, s in enumerate(sections) if s.flags == p], PAGE) for p in permissions]
    segments.append(segment(2, [dynamic], 8))
    segments.append(segment(4, [i for i, s in enumerate(sections) if s.kind == elf.NOTE], 4))
    identity, _, machine, version, _, _, _, chip_flags, *_ = HEADER.unpack_from(relocatable)
    tables = HEADER.size, _SEGMENT.size, segment_count, SECTION.size, len(sections), len(sections) - 1
    header = HEADER.pack(identity, 3, machine, version, 0, HEADER.size, table_start, chip_flags, *tables)
    put(0, header + b"".join(segments))
    return bytes(image)
