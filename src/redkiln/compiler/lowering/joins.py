"""Where two anchors share a kernel, because a launch costs the chip more than sharing does."""

import itertools
import math
from collections.abc import Mapping, Sequence

from redkiln.compiler.graph import Node
from redkiln.compiler.graph.index_maps import generic_index
from redkiln.compiler.graph.ir import CONSTANT, Users
from redkiln.compiler.graph.ops.contractions import CONV, DOT
from redkiln.compiler.graph.ops.elementwise import PREDICATED, Elementwise
from redkiln.compiler.graph.ops.reductions import REDUCE
from redkiln.compiler.graph.ops.views import RESHAPE, unbroadcast
from redkiln.compiler.lowering.groups import Group
from redkiln.compiler.lowering.layout import Layouts, is_depthwise
from redkiln.core import dtypes, symbolic
from redkiln.core.targets import Target

# What one compute unit does in a microsecond, where latency sets the pace:
_TAPS = 40_000  # multiply-adds of a window in a product's prologue
_ROW_ELEMENTS = 500  # of a norm in a product's tail
_LONGEST_ROW = 8192  # that one block holds in its registers
_TILE_COLUMNS, _MOST_TAPS = 64, 25


def _launch_us(target: Target) -> float:
    """What a launch adds to a model's time. On NVIDIA and the CPU that is less than a join adds."""
    return target.rates.launch_us if target.rates else 0


def window_prologues(users: Users, target: Target) -> set[Node]:
    """Depthwise convolutions, with their activations, that a pointwise one computes as it loads them."""
    found: set[Node] = set()
    for window in filter(is_depthwise, users):
        x, weights = window.inputs
        taps = symbolic.product(weights.shape[2:])
        is_plain = weights.op is CONSTANT and x.shape[1] == window.shape[1] and window.dtype in dtypes.FLOATS
        if not is_plain or not isinstance(taps, int) or taps > _MOST_TAPS or not _launch_us(target):
            continue
        chain = [window]
        for node in chain:
            chain += [y for y in users[node] if _is_activation(y, chain) and y not in chain]
        readers = [(node, y) for node in chain for y in users[node] if y not in chain or y is node]
        if len(readers) == 1 and _is_pointwise(product := readers[0][1]) and product.inputs[1] not in chain:
            example = window.graph.env.example
            column_tiles = math.ceil(example(product.shape[1]) / _TILE_COLUMNS)  # Each computes it anew.
            work = example(symbolic.product(window.shape)) * taps * column_tiles
            if work <= _TAPS * _launch_us(target) * target.compute_units:
                found.update(chain)
    return found


def _is_activation(node: Node, chain: list[Node]) -> bool:
    others = (unbroadcast(x) for x in node.inputs if x not in chain)
    is_local = all(
        x.op is CONSTANT or (isinstance(x.op, Elementwise) and x.inputs[0] in chain) for x in others
    )
    return isinstance(node.op, Elementwise) and node.op is not PREDICATED and is_local and len(chain) < 12


def _is_pointwise(node: Node) -> bool:
    return node.op is CONV and node.attrs["groups"] == 1 and symbolic.product(node.inputs[1].shape[2:]) == 1


def row_tails(
    groups: Sequence[Group], stages: Mapping[Node, int], layouts: Layouts, target: Target
) -> list[tuple[Group, Group]]:
    """Each product, and the group just after it, if that reduces its rows one by one. `stages` are fusion's."""
    found = []
    for stage, (host, rows) in enumerate(itertools.pairwise(groups)):
        product, reduction = host.anchor, rows.anchor
        if not (product.op is DOT and host.members and reduction.op is REDUCE and rows.members):
            continue
        (*batch, m, n), x, example = product.shape, reduction.inputs[0], product.graph.env.example
        is_along_rows = reduction.attrs["axes"] == (x.rank - 1,) and layouts.order(x)[-1] == x.rank - 1
        has_same_rows = set(batch) <= {1} and x.shape[-1] == n and symbolic.product(x.shape[:-1]) == m
        has_same_rows &= symbolic.is_nonnegative(n - 1)  # With no column, no block would store the totals.
        is_small = (
            example(n) <= _LONGEST_ROW
            and 0 < example(m * n) <= _ROW_ELEMENTS * _launch_us(target) * target.compute_units
        )
        if is_along_rows and has_same_rows and is_small and _keeps_to_rows(host, rows, stages, stage):
            found.append((host, rows))
    return found


def _keeps_to_rows(host: Group, rows: Group, stages: Mapping[Node, int], stage: int) -> bool:
    """Whether each row of `rows` needs only the same row of the product."""
    reached, everywhere = dict.fromkeys(rows.members), generic_index(rows.domain)
    pending = list(reached)
    for node in pending:
        keeps_rows = node.op is RESHAPE and node.shape[-1:] == node.inputs[0].shape[-1:]
        if (node.op is DOT and node in host.members) or stages[node] < stage:
            continue
        if not (node in rows.members or keeps_rows or isinstance(node.op, Elementwise)):
            return False
        is_moved = node in rows.members and node.op is not REDUCE and rows.members[node] != everywhere
        if is_moved and any(stages[x] == stage for x in node.inputs):
            return False
        pending += [x for x in dict.fromkeys(node.inputs) if x not in reached]
        reached |= dict.fromkeys(node.inputs)
    return host.anchor in reached
