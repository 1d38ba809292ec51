"""Orders launches by the data between them, and lets scratch buffers share memory where that order allows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from redkiln.plan import Binary, Buffer, Launch, Pointer
from redkiln.symbolic import Dim

_ALIGNMENT = 256


def schedule(
    launches: Sequence[Launch],
    binaries: Sequence[Binary],
    buffers: Sequence[Buffer],
    example: Callable[[Dim], int],
    window: int,
) -> tuple[list[Launch], list[Buffer]]:
    """A launch may overlap the `window - 1` before it. A wider window costs memory."""
    writers: dict[int, list[int]] = defaultdict(list)
    users: dict[int, int] = defaultdict(int)  # sets of launches are bits of an int
    ancestors: list[int] = []
    ordered = []
    for number, launch in enumerate(launches):
        touched = zip(launch.arguments, binaries[launch.binary].access, strict=True)
        uses = [
            (x.buffer, access)
            for x, access in touched
            if isinstance(x, Pointer) and buffers[x.buffer].kind != "status"
        ]
        # Each byte is written once, so only reads wait: the writers of a concat's parts are independent.
        needed = {writer for buffer, access in uses if access != "write" for writer in writers[buffer]}
        reached, after = 0, []
        for earlier in sorted(
            needed | set(range(max(number - 2 * window, 0), number - window + 1)), reverse=True
        ):
            if not reached >> earlier & 1:
                after.append(earlier)
                reached |= ancestors[earlier] | 1 << earlier
        ancestors.append(reached)
        ordered.append(replace(launch, after=tuple(sorted(after))))
        for buffer, access in uses:
            users[buffer] |= 1 << number
            writers[buffer] += [number] * (access in ("write", "read_write"))
    # What has ended for sure before anything touches the buffer.
    before = dict.fromkeys(users, -1)
    for buffer in users:
        for number in writers[buffer] or [0]:
            before[buffer] &= ancestors[number]
    scratch = [buffer for buffer in users if buffers[buffer].kind == "scratch"]
    sizes = {buffer: -(-example(buffers[buffer].size) // _ALIGNMENT) * _ALIGNMENT for buffer in scratch}
    conflicts: dict[int, list[int]] = {buffer: [] for buffer in scratch}
    alive: list[int] = []
    for buffer in scratch:  # in the order of their first use
        first = (users[buffer] & -users[buffer]).bit_length() - 1
        alive = [other for other in alive if users[other].bit_length() > first - 2 * window]
        for other in alive:
            if users[other] & ~before[buffer]:
                conflicts[buffer].append(other)
                conflicts[other].append(buffer)
        alive.append(buffer)
    placed = list(buffers)
    for buffer, above in _stack(sizes, conflicts).items():
        placed[buffer] = replace(buffers[buffer], above=above)
    return ordered, placed


def _stack(sizes: dict[int, int], conflicts: dict[int, list[int]]) -> dict[int, tuple[int, ...]]:
    """First fit, largest first, on the example. Only who lies above whom is kept: that holds for all sizes."""
    offsets: dict[int, int] = {}
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        offset = 0
        for start, other in sorted(
            (offsets[other], other) for other in conflicts[buffer] if other in offsets
        ):
            if start >= offset + max(sizes[buffer], 1):
                break
            offset = max(offset, start + max(sizes[other], 1))
        offsets[buffer] = offset
    return {b: tuple(sorted(other for other in conflicts[b] if offsets[other] < offsets[b])) for b in sizes}
