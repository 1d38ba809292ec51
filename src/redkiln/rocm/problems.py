"""Decoding the keys of MIOpen's databases into the convolutions that they stand for."""

import re
from dataclasses import dataclass

Sizes = tuple[int, ...]

# The fields of a text perf-db key in order, which are also the columns of the SQLite form.
PERF_COLUMNS = (
    *("spatial_dim", "in_channels", "in_h", "in_w", "in_d", "fil_h", "fil_w", "fil_d", "out_channels"),
    *("batchsize", "pad_h", "pad_w", "pad_d", "conv_stride_h", "conv_stride_w", "conv_stride_d"),
    *("dilation_h", "dilation_w", "dilation_d", "bias", "group_count", "layout", "data_type", "direction"),
)

_DIRECTIONS = {"F": "forward", "B": "data gradient", "W": "weight gradient"}
_N = "[0-9]{1,18}"
_SIZES = f"{_N}(?:x{_N}){{1,2}}"
_TENSOR = f"{_N}(?:-{_N}){{2,3}}"
_FIND_KEY = re.compile(
    rf"(?P<first>{_TENSOR})-(?P<filter>{_SIZES})-(?P<second>{_TENSOR})-(?P<batch>{_N})-(?P<pad>{_SIZES})"
    rf"-(?P<stride>{_SIZES})-(?P<dilation>{_SIZES})-{_N}-(?P<layout>[A-Za-z]+(?:-[A-Za-z]+-[A-Za-z]+)?)"
    rf"-(?P<dtype>\w+)-(?P<direction>[FBW])(?:_g(?P<groups>{_N}))?(?P<casts>(?:_c[iwo][A-Za-z0-9]+)*)"
)
_PERF_KEY = re.compile(rf"([23](?:x{_N}){{20}})x(.+)x([A-Za-z0-9]+)x([FBW])")


@dataclass(frozen=True)
class Problem:
    """A convolution in its forward terms, whichever direction was run."""

    direction: str
    dtype: str
    layout: str
    batch: int
    input_channels: int
    input_size: Sizes  # a perf-db key holds only one of the two sizes; the other is empty
    output_channels: int
    output_size: Sizes
    filter: Sizes
    pad: Sizes
    stride: Sizes
    dilation: Sizes
    groups: int
    casts: tuple[str, ...] = ()

    def __str__(self) -> str:
        def tensor(channels: int, size: Sizes) -> str:
            return _join((self.batch, channels, *size)) if size else f"{channels} channels"

        parts = [
            f"{self.direction} {self.dtype} {self.layout} {tensor(self.input_channels, self.input_size)}"
            f" -> {tensor(self.output_channels, self.output_size)}",
            f"filter {_join(self.filter)}",
        ]
        for name, sizes, plain in (
            ("stride", self.stride, 1),
            ("pad", self.pad, 0),
            ("dilation", self.dilation, 1),
        ):
            if set(sizes) != {plain}:
                parts.append(f"{name} {_join(sizes)}")
        if self.groups != 1:
            parts.append(f"{self.groups} groups")
        return ", ".join([*parts, *(f"cast {cast}" for cast in self.casts)])


def _join(sizes: Sizes) -> str:
    return "x".join(map(str, sizes))


def _numbers(text: str) -> Sizes:
    return tuple(map(int, re.split("[x-]", text)))


def _forward_order(direction: str, first: Sizes, second: Sizes) -> tuple[Sizes, Sizes]:
    # For both gradients, MIOpen's "in" is the forward output.
    return (first, second) if direction == "F" else (second, first)


def _layout(text: str) -> str:
    return "/".join(names) if len(set(names := re.split("[x-]", text))) > 1 else names[0]


def _from_find_key(key: re.Match[str]) -> Problem:
    source, result = _forward_order(key["direction"], _numbers(key["first"]), _numbers(key["second"]))
    operands = {"i": "input", "w": "weights", "o": "output"}
    return Problem(
        direction=_DIRECTIONS[key["direction"]],
        dtype=key["dtype"],
        layout=_layout(key["layout"]),
        batch=int(key["batch"]),
        input_channels=source[0],
        input_size=source[1:],
        output_channels=result[0],
        output_size=result[1:],
        filter=_numbers(key["filter"]),
        pad=_numbers(key["pad"]),
        stride=_numbers(key["stride"]),
        dilation=_numbers(key["dilation"]),
        groups=int(key["groups"] or 1),
        casts=tuple(f"{operands[cast[0]]} to {cast[1:]}" for cast in key["casts"].split("_c")[1:]),
    )


def _from_perf_key(key: re.Match[str]) -> Problem:
    numbers, layout, dtype, direction = key.groups()
    field = dict(zip(PERF_COLUMNS, _numbers(numbers), strict=False))

    def sizes(prefix: str) -> Sizes:
        return tuple(field[f"{prefix}_{axis}"] for axis in "dhw"[-field["spatial_dim"] :])

    source, result = _forward_order(direction, (field["in_channels"], *sizes("in")), (field["out_channels"],))
    return Problem(
        direction=_DIRECTIONS[direction],
        dtype=dtype,
        layout=_layout(layout),
        batch=field["batchsize"],
        input_channels=source[0],
        input_size=source[1:],
        output_channels=result[0],
        output_size=result[1:],
        filter=sizes("fil"),
        pad=sizes("pad"),
        stride=sizes("conv_stride"),
        dilation=sizes("dilation"),
        groups=field["group_count"],
    )


def decode(key: str) -> Problem | None:
    """None for a key of another kind, such as batch normalisation's."""
    if match := _FIND_KEY.fullmatch(key):
        return _from_find_key(match)
    if match := _PERF_KEY.fullmatch(key):
        return _from_perf_key(match)
    return None
