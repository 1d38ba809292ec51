"""The kernel of a group of updates: it visits their values, and writes each to its position."""

from typing import Any

from redkiln.codegen import language as k
from redkiln.compiler.graph import Node
from redkiln.compiler.graph.index_maps import exact_position
from redkiln.compiler.lowering.job import Job
from redkiln.compiler.lowering.operands import reduction
from redkiln.compiler.templates.elementwise import ElementwiseTemplate
from redkiln.compiler.templates.operands import Result
from redkiln.compiler.templates.sites import Site, gathered, merge_into, read, varies, vector_index, write
from redkiln.compiler.templates.template import Template
from redkiln.core import symbolic
from redkiln.core.dtypes import I64
from redkiln.core.symbolic import Dim, Shape


class _Writes(Result):
    def __init__(self, job: Job) -> None:
        self._job, self._inliner = job, job.inliner
        self.shape, self.dtype = job.group.domain, job.group.anchor.dtype

    def offsets(self, index: Shape) -> list[Dim]:
        found = []
        for _, node, storage in self._job.stores:
            positions = []
            for axis, (x, extent) in enumerate(zip(node.inputs[1:], node.shape, strict=False)):
                if (position := exact_position(x, index)) is None:
                    is_scattered = any(varies(at, 2) for at in self._inliner.offsets(x, index))
                    position = (gathered if is_scattered else symbolic.index_var)(f"data{axis}", extent)
                positions.append(position)
            found.append(storage.position(tuple(positions)))
        return found

    def prefetch(self, site: Site) -> None:
        pass

    def _target(self, node: Node, site: Site) -> Site:
        target, positions = site, []
        for x, extent in zip(node.inputs[1:], node.shape, strict=False):
            if (position := exact_position(x, site.index)) is None:
                wanted = self._inliner.position_at(x, site)
                inside = (wanted >= 0) & (wanted < k.as_value(extent).to(I64))
                position, target = vector_index(k.where(inside, wanted, 0), extent), target.where(inside)
            else:
                target = target.within(position, extent)
            positions.append(position)
        return target.at(tuple(positions))

    def store(self, site: Site, value: k.Value) -> None:
        arguments, stores = self._inliner.arguments, self._job.stores
        loaded = [(self._inliner.at(x.inputs[-1], site), self._target(x, site)) for _, x, _ in stores]
        # All are read before any is written, so that the loads wait together.
        formers = {
            number: read(arguments.store(number, storage), storage.position(target.index), target)
            for (number, node, storage), (_, target) in zip(stores, loaded, strict=True)
            if self._job.analysis.needs_undo(node)
        }
        for (number, node, storage), (values, target) in zip(stores, loaded, strict=True):
            array, offset = arguments.store(number, storage), storage.position(target.index)
            if number in formers:
                places, former = arguments.undo(number, storage.dtype)
                entry = symbolic.ravel(site.index, self.shape)
                write(places, entry, k.as_value(offset), target)
                write(former, entry, formers[number], target)
            if node.attrs["merge"] in (None, "replace"):
                write(array, offset, values, target)
            else:
                merge_into(array, offset, values, target, reduction(node.attrs["merge"], node.dtype).combine)


def template(job: Job, node: Node) -> Template[Any]:
    values = node.inputs[-1]
    template = ElementwiseTemplate(job.context, job.operand(values), _Writes(job), range(values.rank))
    if any(x.attrs["merge"] for _, x, _ in job.stores):
        template.items.keep_in_order()
    return template
