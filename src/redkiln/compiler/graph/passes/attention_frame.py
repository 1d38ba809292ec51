"""Moves the tensors around a region into the axes of the attention ops, [..., queries, keys], and back."""

from redkiln.compiler.graph import build as b
from redkiln.compiler.graph.ir import Node
from redkiln.compiler.graph.ops import elementwise as ew
from redkiln.compiler.graph.ops.contractions import DOT
from redkiln.compiler.graph.ops.views import BROADCAST, PLAIN_VIEWS
from redkiln.compiler.graph.passes.attention_region import Order, Region, Unfit
from redkiln.core import dtypes
from redkiln.core.symbolic import Dim

_DEPTH = -1  # in an order: the axis that a factor has and the scores have not
_DEEPEST_BYTES = 512  # of a head. Five tiles of deeper ones do not fit 64 KB of shared memory.
_SHORTEST = 128  # queries or keys
_LONG = 1024 * 1024  # scores of a head, whose room is worth the time of some more products


class Frame:
    """Heads that share their keys are in the batch, so each has its own spans, and its own part of a key's gradient."""

    def __init__(self, region: Region) -> None:
        self._region, self._env, self.key = region, region.peak.graph.env, region.key_axis
        self._sums = sorted((x for x in region.exits if x.op is DOT), key=lambda x: x.id)
        dots = [*region.products, *self._sums]
        if region.obstacle:
            raise Unfit(region.obstacle)
        if len(region.products) > 2 or len(set(dots)) < len(dots):
            raise Unfit("its scores meet more products than those of a first derivative")
        if min(x.id for x in region.exits) < region.peak.id:
            raise Unfit("the model sums its scores before the softmax too")
        is_empty = not all(self._env.at_most(1, extent) for extent in region.extents)
        if is_empty or any(self._env.is_data_dependent(*y.shape) for x in dots for y in x.inputs):
            raise Unfit("its sizes are 0, or depend on data")
        order = region.orders[region.products[0]]
        rows, columns = region.groups(order, region.products[0].shape)[-2:]
        if not (others := columns if self.key in rows else rows):
            raise Unfit("it has one query")
        self.query = max(others, key=lambda axis: self._env.example(region.extents[axis]))
        self._batch = tuple(sorted(set(order) - {self.query, self.key}))
        self.shape = tuple(region.extents[axis] for axis in (*self._batch, self.query, self.key))

        # A model may ask for fp32 scores of 16-bit factors. If it multiplies in 16 bits at all, so do all products.
        types = {_unwidened(y).dtype for x in dots for y in x.inputs if y not in region.orders}
        is_narrow = len(types) == 1 and any(x.dtype in types for x in dots)
        self.dtype = types.pop() if is_narrow else dtypes.F32
        self.factors = list(map(self._factors, region.products))

    def require_gain(self, has_masks: bool) -> None:
        """With gradients there are ten products for the stored form's six. A causal mask spares half of them."""
        queries, keys = map(self._env.example, self.shape[-2:])
        if min(queries, keys) < _SHORTEST:
            raise Unfit(f"with under {_SHORTEST} queries or keys that is quicker, and takes little room")
        if not self._region.has_gradients:
            return
        for_cpu = self._region.peak.graph.for_cpu
        if (self.dtype == dtypes.F32 or for_cpu) and not has_masks and queries * keys < _LONG:
            raise Unfit("they are few, and with no masked tiles and no 16-bit products that is quicker")
        depth = max(self._env.example(left.shape[-1]) for left, _ in self.factors)
        if not for_cpu and depth * self.dtype.itemsize > _DEEPEST_BYTES // 2 and queries * keys < 4 * _LONG:
            raise Unfit("they are few, and heads this deep leave shared memory for only small, slow tiles")

    def _arranged(self, x: Node, order: Order, wanted: Order, depth: Dim = 1) -> Node:
        """It repeats along those of the `wanted` axes that its `order` lacks."""
        if not set(order) <= set(wanted):
            raise Unfit("one of its products pairs queries and keys in another way than the first")
        extents = (*self._region.extents, depth)
        x = b.reshape(x, [extents[axis] for axis in order])
        x = b.transpose(x, [order.index(axis) for axis in wanted if axis in order])
        x = b.reshape(x, [extents[axis] if axis in order else 1 for axis in wanted])
        return b.broadcast_to(x, [extents[axis] for axis in wanted])

    def placed(self, x: Node, order: Order) -> Node:
        return self._arranged(x, order, (*self._batch, self.query, self.key))

    def restored(self, row: Node, order: Order, like: Node) -> Node:
        """A value for each row, [..., queries, 1], in the form of the model's node."""
        return b.reshape(
            self._arranged(b.convert(row, like.dtype), (*self._batch, self.query), order), like.shape
        )

    def row_order(self, reduction: Node) -> Order:
        (x,), region = reduction.inputs, self._region
        groups = region.groups(region.orders[x], x.shape)
        if [groups[axis] for axis in reduction.attrs["axes"]] != [(self.key,)]:
            raise Unfit(
                f"{reduction.source!r} sums them over more than the keys, as for the gradient of a bias"
            )
        return tuple(axis for axis in region.orders[x] if axis != self.key)

    def repeats_along_keys(self, x: Node, order: Order) -> bool:
        """Whether it is a broadcast along the keys and nothing else."""
        if x.op is not BROADCAST:
            return False
        groups = zip(self._region.groups(order, x.shape), x.shape, x.inputs[0].shape, strict=True)
        return [group for group, extent, own in groups if own != extent] == [(self.key,)]

    def _factor(self, x: Node, order: Order, depth: Dim, along: int) -> Node:
        """As [..., along, depth]."""
        depth, most = self._env.specialise(depth), _DEEPEST_BYTES // self.dtype.itemsize
        if not 0 < depth <= most:
            raise Unfit(f"its heads are {depth} deep, and in {self.dtype} only 1 to {most} are fused")
        x = b.convert(x if self.dtype == dtypes.F32 else _unwidened(x), self.dtype)
        # The second transpose merges the views before it, so two views of one tensor come out as one node.
        return b.swapped(self._arranged(x, order, (*self._batch, _DEPTH, along), depth))

    def _factors(self, dot: Node) -> tuple[Node, Node]:
        """Of scores: [..., queries, depth] and [..., depth, keys]."""
        *batch, rows, columns = self._region.groups(self._region.orders[dot], dot.shape)
        shared, depth = sum(batch, ()), dot.inputs[0].shape[-1]
        sides = [(dot.inputs[0], (*shared, *rows, _DEPTH)), (dot.inputs[1], (*shared, _DEPTH, *columns))]
        left, right = reversed(sides) if self.key in rows else sides
        return self._factor(*left, depth, self.query), b.swapped(self._factor(*right, depth, self.key))

    def ones(self) -> tuple[Node, Node]:
        """Factors whose product is 1 everywhere."""
        *batch, queries, keys = self.shape
        graph = self._region.peak.graph
        return b.full(graph, (*batch, queries, 1), 1, self.dtype), b.full(
            graph, (*batch, 1, keys), 1, self.dtype
        )

    def likely_values(self) -> Node:
        """The gradient of the weights is a product with the values, and the forward pass is the first sum."""
        if len(self.factors) == 1:
            for _, x, is_turned in map(self.exit_factors, self._sums):
                if not is_turned:
                    return x
        return b.swapped(self.factors[-1][1])

    def _exit_axes(self, dot: Node) -> tuple[bool, Order, Order, Order]:
        """Whether the weights are its right factor, and their axes: in its batch, kept, and summed."""
        is_left, is_right = (x in self._region.orders for x in dot.inputs)
        if is_left and is_right:
            raise Unfit(f"{dot.source!r} multiplies its scores with each other")
        weights = dot.inputs[is_right]
        *batch, rows, columns = self._region.groups(self._region.orders[weights], weights.shape)
        kept, summed = (columns, rows) if is_right else (rows, columns)
        if self.key not in summed and self.query not in summed:
            raise Unfit(f"{dot.source!r} mixes the scores of its heads")
        return is_right, sum(batch, ()), kept, summed

    def exit_factors(self, dot: Node) -> tuple[Node, Node, bool]:
        """The model's weights, the other factor as [..., keys or queries, depth], and whether it is the queries."""
        is_right, batch, _, summed = self._exit_axes(dot)
        order = (*batch, _DEPTH, *summed) if is_right else (*batch, *summed, _DEPTH)
        along = self.key if self.key in summed else self.query
        x = self._factor(dot.inputs[not is_right], order, dot.shape[-1 - is_right], along)
        return dot.inputs[is_right], x, along == self.query

    def exit_result(self, dot: Node, sums: Node) -> Node:
        """`sums`, which are [..., queries or keys, depth], in the form of the model's product."""
        is_right, batch, kept, summed = self._exit_axes(dot)
        axes = (*self._batch, self.query if self.key in summed else self.key, _DEPTH)
        sums = b.convert(b.reduce(sums, [n for n, axis in enumerate(axes) if axis in summed]), dot.dtype)
        wanted = (*batch, _DEPTH, *kept) if is_right else (*batch, *kept, _DEPTH)
        order = tuple(axis for axis in axes if axis not in summed)
        return b.reshape(self._arranged(sums, order, wanted, sums.shape[-1]), dot.shape)


def _unwidened(x: Node) -> Node:
    """A 16-bit tensor, if `x` is a view of one that was converted to fp32."""
    if x.op in PLAIN_VIEWS:
        inner = _unwidened(x.inputs[0])
        return x if inner is x.inputs[0] else x.op(inner, **x.attrs)
    is_widened = x.op is ew.CONVERT and x.dtype == dtypes.F32 and x.inputs[0].dtype in dtypes.HALVES
    return x.inputs[0] if is_widened else x
