"""The template for each kind of anchor."""

from collections.abc import Callable
from typing import Any

from redkiln.codegen import language as k
from redkiln.compiler.graph import Node, Op
from redkiln.compiler.graph.ir import INPUT, READ_SIZE
from redkiln.compiler.graph.ops.attention import (
    ATTENTION,
    ATTENTION_BACKWARD,
    SPAN_ROWS,
    factors_of,
    spans_of,
)
from redkiln.compiler.graph.ops.contractions import CONV, DOT
from redkiln.compiler.graph.ops.indexing import UPDATE
from redkiln.compiler.graph.ops.quantised import DEQUANTISE, is_weight
from redkiln.compiler.graph.ops.reductions import POOL, REDUCE
from redkiln.compiler.graph.ops.views import with_extent
from redkiln.compiler.lowering import sorting, updates
from redkiln.compiler.lowering.few_rows import products_of
from redkiln.compiler.lowering.groups import is_inline
from redkiln.compiler.lowering.job import Job
from redkiln.compiler.lowering.layout import is_depthwise
from redkiln.compiler.lowering.operands import LogitSteps, Prologue, Reductions, RowPrologue, reduction
from redkiln.compiler.templates import contraction
from redkiln.compiler.templates.attention import AttentionProblem, Statistics
from redkiln.compiler.templates.cpu import columns, gemv, transpose, winograd
from redkiln.compiler.templates.cpu.attention import CpuAttention, CpuAttentionBackward
from redkiln.compiler.templates.gpu import transpose as gpu_transpose
from redkiln.compiler.templates.gpu import winograd as gpu_winograd
from redkiln.compiler.templates.gpu.attention import Attention
from redkiln.compiler.templates.gpu.attention_backward import AttentionBackward
from redkiln.compiler.templates.gpu.attention_wgmma import WgmmaAttention
from redkiln.compiler.templates.gpu.gemv import Gemv
from redkiln.compiler.templates.gpu.matmul import Matmul
from redkiln.compiler.templates.gpu.row_tail import MatmulWithRowTail
from redkiln.compiler.templates.operands import Operand, ResultView
from redkiln.compiler.templates.rows import Rows
from redkiln.compiler.templates.sites import Site
from redkiln.compiler.templates.template import Template
from redkiln.compiler.templates.window import SlidingWindow
from redkiln.core.symbolic import Shape, unravel


def template_for(job: Job) -> Template[Any]:
    anchor = job.group.anchor
    is_copy = is_inline(anchor) or not job.group.members
    return (_elementwise if is_copy else TEMPLATES[anchor.op])(job, anchor)


def _elementwise(job: Job, node: Node) -> Template[Any]:
    make = (gpu_transpose if job.context.target.is_gpu else transpose).template_for
    return make(job.context, job.operand(node), job.result(), job.order())


def _rows(job: Job, node: Node) -> Template[Any]:
    x, work = node.inputs[0], Reductions(job.inliner, job.group, job.stores)
    itemsize = min([job.operand(x).dtype.itemsize] + [work.elements.dtype.itemsize] * work.has_elements)
    axes, order = node.attrs["axes"], job.layouts.order(x)
    axis, inner = job.layouts.buried_axis(x, lambda y: job.inliner.storage(y) is None) or (-1, 1)
    if axis not in axes:
        return columns.template_for(Rows(job.context, work, x.shape, axes, order, itemsize))
    # As in a group norm of channels-last data: visit the two parts of that axis in the order of memory.
    shape = (*with_extent(x.shape, axis, inner), x.shape[axis] // inner)
    work.locate = lambda index: with_extent(index[:-1], axis, index[-1] * inner + index[axis])
    order = (*sorted(order, key=lambda other: other == axis - 1 and other not in axes), x.rank)
    return Rows(job.context, work, shape, (*axes, x.rank), order, itemsize)


def _pool(job: Job, node: Node) -> Template[Any]:
    window, combine = node.attrs["window"], reduction(node.attrs["combiner"], node.dtype)
    return SlidingWindow(job.context, job.operand(node.inputs[0]), job.result(), job.order(), window, combine)


def _contraction(job: Job, problem: contraction.Contraction) -> Template[Any]:
    return (Matmul if job.context.target.is_gpu else gemv.template_for)(job.context, problem)


def _dot(job: Job, node: Node) -> Template[Any]:
    tail = _tail(job.tail, node.shape[-2:]) if job.tail else None
    if node in job.analysis.fusion.few_rows:
        return _gemv(job, node, tail)
    dtype = job.precision.multiplied(node)
    a, b = (job.factor(x, dtype) for x in node.inputs)
    problem = contraction.matrix_product(a, b, job.result(), dtype)
    return MatmulWithRowTail(job.context, problem, tail) if tail else _contraction(job, problem)


def _tail(job: Job, shape: Shape) -> Rows:
    work, x = Reductions(job.inliner, job.group, job.stores), job.group.anchor.inputs[0]
    work.locate = lambda index: (*unravel(index[0], x.shape[:-1]), index[1])
    return Rows(job.context, work, shape, (1,), (0, 1), job.operand(x).dtype.itemsize)


def _gemv(job: Job, node: Node, tail: Rows | None) -> Template[Any]:
    nodes, problems = products_of(job.group), []
    # It multiplies in fp32 and rounds no factor. Only quantised ones rely on the rows' range.
    x = node.inputs[0]
    a = job.operand(x) if node.inputs[1].op is DEQUANTISE else Prologue(job.inliner, x)
    for dot in nodes:
        b, dtype = dot.inputs[1], job.precision.multiplied(dot)
        factor = job.factor(b, dtype) if is_weight(b) else Prologue(job.inliner, b)
        problems.append(contraction.matrix_product(a, factor, job.result(), dtype))

    def finish(site: Site, values: list[k.Value]) -> None:
        for twin, value in zip(nodes[1:], values[1:], strict=True):
            job.inliner.bind(twin, value)
        problems[0].result.store(site, values[0])

    return Gemv(job.context, problems, RowPrologue(job.inliner, x), finish, tail)


def _conv(job: Job, node: Node) -> Template[Any]:
    dtype, attrs = job.precision.multiplied(node), node.attrs
    x, w = job.operand(node.inputs[0]), job.factor(node.inputs[1], dtype)
    if is_depthwise(node):
        return _depthwise(job, node, x, w)
    window = attrs["window"]
    if winograd.suits(job.context, x, w, job.result(), dtype, window):
        return winograd.CpuWinograd(job.context, x, w, job.result(), window)
    by_channel = not job.context.target.is_gpu and node.inputs[1].op is INPUT and w.runs_along(node.rank - 1)
    problem = contraction.convolution(x, w, job.result(), dtype, window, attrs["groups"], by_channel)
    return (gpu_winograd if job.context.target.is_gpu else gemv).template_for(job.context, problem)


def _depthwise(job: Job, node: Node, x: Operand, w: Operand) -> Template[Any]:
    window, copies = node.attrs["window"].over(node.rank), w.shape[0] // node.attrs["groups"]
    packed = w.packed((("transpose", (*range(1, node.rank), 0)),), (*w.shape[1:], w.shape[0]))

    def weight(site: Site, tap: Shape) -> k.Value:
        channel = site.index[1]
        return packed.load(site.at((*tap[1:], channel))) if packed else w.load(site.at((channel, *tap[1:])))

    shape = (x.shape[0], w.shape[0], *x.shape[2:])
    repeated = contraction.OperandView(x, shape, lambda n, c, *rest: ((n, c // copies, *rest), ()))
    return SlidingWindow(
        job.context, repeated, job.result(), job.order(), window, reduction("add", node.dtype), weight
    )


def _attention(job: Job, node: Node) -> Template[Any]:
    dtype, spans, target = job.precision.multiplied(node), spans_of(node), job.context.target
    q, keys, v, *pair = (
        contraction.batched(job.factor(x, dtype), transposed=number in (1, 2, 4))
        for number, x in enumerate(factors_of(node))
    )
    result, statistics = contraction.batched_result(job.result()), None
    if node.attrs.get("statistics"):
        statistics = Statistics(result)
        result = ResultView(result, (*result.shape[:2], v.shape[1]), lambda *index: index)
    problem = AttentionProblem(
        dtype,
        q,
        keys,
        v,
        LogitSteps(job.inliner, node),
        contraction.batched(job.operand(spans)) if spans else None,
        SPAN_ROWS,
        result,
        node.attrs.get("blank", ""),
        keys_grow=bool(node.graph.state) and not isinstance(keys.shape[1], int),
        statistics=statistics,
        second=(pair[0], pair[1]) if pair else None,
    )
    if node.op is ATTENTION_BACKWARD:
        return (AttentionBackward if target.is_gpu else CpuAttentionBackward)(job.context, problem)
    return (WgmmaAttention if target.wgmma else Attention if target.is_gpu else CpuAttention)(
        job.context, problem
    )


TEMPLATES: dict[Op, Callable[[Job, Node], Template[Any]]] = {
    REDUCE: _rows,
    POOL: _pool,
    DOT: _dot,
    CONV: _conv,
    ATTENTION: _attention,
    ATTENTION_BACKWARD: _attention,
    UPDATE: updates.template,
    READ_SIZE: lambda job, node: _elementwise(job, node.inputs[0]),
    **sorting.TEMPLATES,
}
