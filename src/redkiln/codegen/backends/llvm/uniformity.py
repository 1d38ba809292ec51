"""Which values differ between the lanes of a wave. It only guides the choice between right instructions."""

from redkiln.codegen.ir import Block, Kernel

_SOURCES = ("thread_id", "atomic", "compare_exchange", "mma", "load_matrix")


def varying_values(kernel: Kernel, sources: tuple[str, ...] = _SOURCES) -> set[int]:
    """Those that depend on an op among `sources`."""
    varying: set[int] = set()
    while True:  # A value that goes round a loop is found in a later pass.
        count = len(varying)
        _spread(kernel.body, varying, sources)
        if len(varying) == count:
            return varying


def _spread(block: Block, varying: set[int], sources: tuple[str, ...]) -> None:
    for op in block.ops:
        if not op.blocks:
            if op.name in sources or not varying.isdisjoint(op.args):
                varying.update(op.results)
            continue
        for inner in op.blocks:
            _spread(inner, varying, sources)
        count = len(op.results)
        steering = op.blocks[0].yields if op.name == "while" else op.args[: 1 if op.name == "if" else 2]
        arms = [
            op.blocks[-1].yields,
            op.blocks[0].yields if op.name == "if" else op.args[len(op.args) - count :],
        ]
        diverges = not varying.isdisjoint(steering)
        if diverges:
            varying.update(value for inner in op.blocks for value in inner.params)
        for place, result in enumerate(op.results):
            if diverges or any(arm[place] in varying for arm in arms):
                varying.add(result)
                varying.update(inner.params[place - count] for inner in op.blocks if inner.params)
