"""Convolutions."""

from redkiln.frontends.onnx.quantised import integer_conv, scaled
from redkiln.frontends.onnx.registry import Call, Ints, operator
from redkiln.frontends.onnx.windows import Window, halves, per_channel, sliding, spans
from redkiln.graph import Node
from redkiln.graph import build as b
from redkiln.graph.ir import require
from redkiln.graph.ops.contractions import CONV
from redkiln.symbolic import Shape, product


@operator("Conv")
def conv(
    call: Call,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    window = sliding(x, w.shape[2:], auto_pad, pads, strides, dilations)
    left, right = (call.scope.dequantised.get(factor) for factor in (x, w))
    if left and right and left.is_uniform and right.varies_only_along(0):
        y = b.convert(
            b.mul(
                scaled(integer_conv(left, right, group, window), left), per_channel(b.widen(right.scale), x)
            ),
            x.dtype,
        )
    else:
        y = CONV(x, w, groups=group, **window)
    return y if bias is None else b.add(y, per_channel(bias, y))


@operator("ConvTranspose")
def conv_transpose(
    call: Call,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    rank, same = w.rank - 2, auto_pad.startswith("SAME")
    window = sliding(x, w.shape[2:], "NOTSET" if same else auto_pad, pads, strides, dilations)
    require(call.env.equal(x.shape[1], w.shape[0]), "expected [N, C, ...] and [C, M / group, ...]", x, w)
    extra = output_padding or (0,) * rank
    steps = list(zip(x.shape[2:], window["strides"], spans(w.shape[2:], window["dilations"]), strict=True))
    whole = [(n - 1) * stride + span + more for (n, stride, span), more in zip(steps, extra, strict=True)]
    if output_shape or same:
        wanted = output_shape[-rank:] or [n * stride for n, stride, _ in steps]
        totals = [have - want for have, want in zip(whole, wanted, strict=True)]
        cut = [n if call.env.at_most(0, n) else 0 for n in totals]  # What is missing is added at the end.
        window["low"] = halves(cut, auto_pad == "SAME_UPPER")[0]
        window["high"] = tuple(n - low for n, low in zip(totals, window["low"], strict=True))
    window["high"] = tuple(n - more for n, more in zip(window["high"], extra, strict=True))
    y = _transposed(x, w, group, window)
    return y if bias is None else b.add(y, per_channel(bias, y))


def _transposed(x: Node, w: Node, groups: int, window: Window) -> Node:
    """One plain convolution gives each position within a stride its own output channels.

    So no product is spent on the zeros that spreading the input out would insert.
    """
    rank, strides = w.rank - 2, window["strides"]
    zeros, ones = (0,) * rank, (1,) * rank
    kernel = spans(w.shape[2:], window["dilations"])
    taps = tuple((size + stride - 1) // stride for size, stride in zip(kernel, strides, strict=True))
    fill = [count * stride - size for count, stride, size in zip(taps, strides, kernel, strict=True)]
    w = b.pad(w, (0, 0, *zeros), (0, 0, *fill), 0, (0, 0, *(n - 1 for n in window["dilations"])))

    inward, outward = w.shape[0] // groups, w.shape[1]
    w = b.reshape(w, (groups, inward, outward, *_interleave(taps, strides)))
    tap_axes = range(3, 3 + 2 * rank, 2)
    for axis, count in zip(tap_axes, taps, strict=True):
        w = b.slice_axis(w, axis, count - 1, count, -1)
    # Channels are the fastest of the outputs, so that a channels-last result keeps them together.
    w = b.transpose(w, (0, *(axis + 1 for axis in tap_axes), 2, 1, *tap_axes))
    w = b.reshape(w, (groups * product(strides) * outward, inward, *taps))
    border = tuple(count - 1 for count in taps)
    y = CONV(x, w, groups=groups, strides=ones, dilations=ones, low=border, high=border)

    batch, cells = y.shape[0], y.shape[2:]
    y = b.reshape(y, (batch, groups, *strides, outward, *cells))
    order = _interleave(tuple(range(3 + rank, 3 + 2 * rank)), tuple(range(2, 2 + rank)))
    y = b.transpose(y, (0, 1, 2 + rank, *order))  # type: ignore[arg-type]
    y = b.reshape(
        y, (batch, groups * outward, *(n * stride for n, stride in zip(cells, strides, strict=True)))
    )
    high = (-n - unused for n, unused in zip(window["high"], fill, strict=True))
    return b.pad(y, (0, 0, *(-n for n in window["low"])), (0, 0, *high))


def _interleave(first: Shape, second: Shape) -> Shape:
    return tuple(n for pair in zip(first, second, strict=True) for n in pair)
