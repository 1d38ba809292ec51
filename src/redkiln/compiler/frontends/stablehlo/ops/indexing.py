"""Reading and writing at computed positions. A read is clamped; a write that does not fit is dropped."""

from collections.abc import Sequence

from redkiln.compiler.frontends.stablehlo.ops.reductions import combiner_of
from redkiln.compiler.frontends.stablehlo.ops.shapes import placed
from redkiln.compiler.frontends.stablehlo.scope import HloCall, Ints, operation
from redkiln.compiler.graph import Node, loops, positions
from redkiln.compiler.graph import build as b
from redkiln.compiler.graph.ir import INPUT, uniform_value
from redkiln.compiler.graph.ops import elementwise as ew
from redkiln.compiler.graph.ops.indexing import UPDATE
from redkiln.compiler.graph.ops.views import SLICE
from redkiln.compiler.graph.updates import pays_in_place, with_window
from redkiln.core import dtypes
from redkiln.core.symbolic import Dim, Shape, product


def _signed(index: Node) -> Node:
    if index.dtype == dtypes.U64:
        index = b.minimum(index, 1 << 62)
    return b.convert(
        index, dtypes.I32 if index.dtype.itemsize < 4 + (index.dtype.kind == "i") else dtypes.I64
    )


def _clamped(start: Node, last: Dim) -> Node:
    if last == 0:
        return start.graph.constant(0, dtypes.I64)
    return b.convert(b.minimum(b.maximum(_signed(start), 0), last), dtypes.I64)


def _window(x: Node, starts: Sequence[Node], shape: Shape) -> Node:
    known = tuple(map(uniform_value, starts))
    if None not in known:
        return SLICE(x, starts=known, steps=(1,) * x.rank, shape=shape)
    return b.gather(x, [b.add(b.iota(x.graph, shape, axis), start) for axis, start in enumerate(starts)])


def _fitted(starts: Sequence[Node], sizes: Shape, extents: Shape) -> list[Node]:
    return [_clamped(start, n - size) for start, size, n in zip(starts, sizes, extents, strict=True)]


@operation("dynamic_slice")
def dynamic_slice(call: HloCall, x: Node, *starts: Node) -> Node:
    if 0 in call.shape:
        return call.graph.constant(False)
    return _window(x, _fitted(starts, call.shape, x.shape), call.shape)


@operation("dynamic_update_slice")
def dynamic_update_slice(call: HloCall, x: Node, update: Node, *starts: Node) -> Node:
    if 0 in update.shape:
        return x
    starts = tuple(_fitted(starts, update.shape, x.shape))
    result = with_window(x, update, starts)
    call.importer.updates[result] = x, update, starts
    return result


def _starts(
    indices: Node, vector_axis: int, targets: Ints, paired: tuple[Ints, Ints], axes: Ints, rank: int
) -> dict[int, Node]:
    """Where each window starts, by the operand's axis. The indices' own axes go to `axes` among `rank`."""
    if vector_axis == indices.rank:
        indices = b.reshape(indices, (*indices.shape, 1))
    indices = b.move_axis(indices, vector_axis, -1)
    starts = {
        target: placed(b.reshape(b.slice_axis(indices, -1, number, 1), indices.shape[:-1]), axes, rank)
        for number, target in enumerate(targets)
    }
    for target, axis in zip(*paired, strict=True):
        axis -= axis > vector_axis
        starts[target] = placed(b.iota(indices.graph, [indices.shape[axis]]), [axes[axis]], rank)
    return starts


@operation("gather")
def gather(
    call: HloCall,
    x: Node,
    indices: Node,
    *,
    offset_dims: Ints,
    collapsed_slice_dims: Ints,
    operand_batching_dims: Ints,
    start_indices_batching_dims: Ints,
    start_index_map: Ints,
    index_vector_dim: int,
    slice_sizes: Ints,
) -> Node:
    graph, shape = call.graph, call.shape
    if 0 in shape or 0 in x.shape:
        return graph.constant(False)
    batch = [axis for axis in range(len(shape)) if axis not in offset_dims]
    paired = operand_batching_dims, start_indices_batching_dims
    starts = _starts(indices, index_vector_dim, start_index_map, paired, batch, len(shape))
    spread, index = iter(offset_dims), []
    for axis, (extent, size) in enumerate(zip(x.shape, slice_sizes, strict=True)):
        start = starts.get(axis, graph.constant(0, dtypes.I64))
        if axis in (*collapsed_slice_dims, *operand_batching_dims):
            index.append(_signed(start))  # The primitive clamps.
        else:
            index.append(b.add(b.iota(graph, shape, next(spread)), _clamped(start, extent - size)))
    return b.gather(x, [b.broadcast_to(i, shape) for i in index]) if index else x


@operation("scatter")
def scatter(
    call: HloCall,
    *operands: Node,
    update_window_dims: Ints,
    inserted_window_dims: Ints,
    input_batching_dims: Ints,
    scatter_indices_batching_dims: Ints,
    scattered_dims_to_operand_dims: Ints,
    index_vector_dim: int,
    unique_indices: bool = False,
) -> list[Node]:
    count, graph = len(operands) // 2, call.graph
    targets, indices, updates = list(operands[:count]), operands[count], operands[count + 1 :]
    shape = targets[0].shape
    if len(shape) > len(call.shape):  # Each window has both parts of its complex numbers.
        update_window_dims = *update_window_dims, updates[0].rank - 1
    if 0 in updates[0].shape or 0 in shape:
        return targets
    # From here on the updates are [window, ...], each window of the operand's rank.
    batch = [axis for axis in range(updates[0].rank) if axis not in update_window_dims]
    lead, spread = [updates[0].shape[axis] for axis in batch], iter(update_window_dims)
    single = (*inserted_window_dims, *input_batching_dims)
    sizes = tuple(1 if axis in single else updates[0].shape[next(spread)] for axis in range(len(shape)))
    windows = product(lead)
    rows = [b.reshape(b.transpose(u, (*batch, *update_window_dims)), (windows, *sizes)) for u in updates]
    paired = input_batching_dims, scatter_indices_batching_dims
    given = _starts(
        indices, index_vector_dim, scattered_dims_to_operand_dims, paired, range(len(lead)), len(lead)
    )
    starts, fits = [], b.full(graph, [windows], True, dtypes.BOOL)
    for axis, (extent, size) in enumerate(zip(shape, sizes, strict=True)):
        start = b.reshape(b.broadcast_to(_signed(given.get(axis, graph.constant(0))), lead), [windows])
        if axis in scattered_dims_to_operand_dims:
            fits = ew.AND(fits, ew.AND(b.less_equal(0, start), b.less_equal(start, extent - size)))
        starts.append(_clamped(start, extent - size))
    is_one_each = windows != 1 and windows == product([shape[axis] for axis in input_batching_dims])
    # What only changes a small part of a carried or donated tensor must not pass over all of it.
    is_small_part = targets[0].op in (INPUT, UPDATE) and pays_in_place(targets[0], 2 * product(rows[0].shape))
    if is_one_each and not is_small_part:
        own = [axis - (axis > index_vector_dim) for axis in scatter_indices_batching_dims]
        return _one_each(
            call, targets, rows, starts, fits, dict(zip(input_batching_dims, own, strict=True)), lead
        )
    unique = unique_indices or is_one_each
    at_once = windows != 1 and shape and _all_at_once(call, targets, rows, starts, fits, unique)
    return at_once or _in_turn(call, targets, rows, starts, fits)


def _one_each(
    call: HloCall,
    targets: list[Node],
    rows: list[Node],
    starts: list[Node],
    fits: Node,
    batch: dict[int, int],
    lead: list[Dim],
) -> list[Node]:
    """Each member of a batch gets one window, as in the gradient of a cross entropy. Then no sort is needed."""
    window: b.Operand = 0
    for axis, own in batch.items():
        window = b.add(b.mul(b.iota(call.graph, targets[0].shape, axis), product(lead[own + 1 :])), window)
    wanted, index = b.gather(fits, [window]), [window]
    for axis, (start, size) in enumerate(zip(starts, rows[0].shape[1:], strict=True)):
        if axis in batch:
            index.append(0)
            continue
        index.append(
            i := b.sub(
                b.iota(call.graph, targets[0].shape, axis), b.gather(start, [window]) if start.rank else start
            )
        )
        wanted = ew.AND(wanted, b.within(i, size))
    sizes = rows[0].shape
    new = (
        b.gather(x, [window, *(0 if n == 1 else i for i, n in zip(index[1:], sizes[1:], strict=True))])
        for x in rows
    )
    merged = call.run(call.op.regions[0], *targets, *new)
    return [b.where(wanted, y, x) for x, y in zip(targets, merged, strict=True)]


def _in_turn(
    call: HloCall, targets: list[Node], rows: list[Node], starts: list[Node], fits: Node
) -> list[Node]:
    def step(iteration: Node, *current: Node) -> list[Node]:
        at, new = (
            [b.take(x, iteration, 0) if x.rank else x for x in starts],
            [b.take(x, iteration, 0) for x in rows],
        )
        merged = call.run(call.op.regions[0], *(_window(x, at, new[0].shape) for x in current), *new)
        pairs = zip(current, merged, strict=True)
        wanted = b.take(fits, iteration, 0)
        return [with_window(x, b.broadcast_to(y, new[0].shape), at, wanted) for x, y in pairs]

    return loops.repeat(call.graph, rows[0].shape[0], targets, step)


def _all_at_once(
    call: HloCall, targets: list[Node], rows: list[Node], starts: list[Node], fits: Node, unique: bool
) -> list[Node] | None:
    """None if the region is not one that the primitive has, and the windows may overlap."""
    region, graph = call.op.regions[0], call.graph
    # Axes that a window has only one element of are left out, so that the others form whole rows.
    long = [axis for axis, size in enumerate(rows[0].shape[1:]) if size != 1]
    shape = (rows[0].shape[0], *(rows[0].shape[1 + axis] for axis in long))
    rows, index = [b.reshape(x, shape) for x in rows], []
    for axis, start in enumerate(starts):
        start = placed(start, [0], len(shape)) if start.rank else start
        index.append(b.add(b.iota(graph, shape, 1 + long.index(axis)), start) if axis in long else start)
    marked = next((axis for axis, start in enumerate(starts) if start.rank), 0)
    index[marked] = b.where(placed(fits, [0], len(shape)), index[marked], -1)
    merge, does = combiner_of(region) if targets[0].rank == len(call.shape) else None, region.results()
    if does == (("subtract", "", 0, 1),):
        merge, rows = "add", [ew.NEG(rows[0])]
    if merge is None and does != tuple(range(len(rows), 2 * len(rows))):
        if not unique:
            return None
        old = [b.gather(x, [b.broadcast_to(i, shape) for i in index]) for x in targets]
        rows = [b.broadcast_to(x, shape) for x in call.run(region, *old, *rows)]
    pairs = zip(targets, rows, strict=True)
    return [positions.scatter(x, index, new, merge or "replace") for x, new in pairs]
