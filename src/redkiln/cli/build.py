import re
import time
from pathlib import Path
from typing import Annotated

import typer

from redkiln.cli import common
from redkiln.errors import InputError


def build(
    model: common.ModelArgument,
    target: Annotated[list[str], typer.Option("--target", help="Chips, such as gfx1030,gfx1100, or cpu.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The bundle. Default: the model's name with .rkb.")
    ] = None,
    shape: common.ShapeOption = None,
    precision: common.PrecisionOption = "model",
    backend: common.BackendOption = None,
    keep_fp32: common.KeepOption = None,
) -> None:
    """Compile a model into a bundle. This needs no GPU and no ROCm."""
    import redkiln

    start, output = time.perf_counter(), output or Path(f"{model.stem}.rkb")
    if common.is_bundle(model):
        raise InputError(f"{model} is a bundle already. Give the model that it was built from.")
    if output.exists() and model.exists() and output.samefile(model):
        raise InputError(f"the bundle would overwrite the model {model}. Give another name with -o.")
    targets = [name for text in target for name in re.split(r"[,;\s]+", text) if name]
    shapes = common.parse_shapes(shape)
    bundle = redkiln.build(
        model, targets, shapes=shapes, precision=precision, backend=backend, keep_fp32=keep_fp32 or ()
    )
    bundle.save(output)
    for plan in bundle.plans:
        print(f"{plan.target}: {len(plan.launches)} kernels, {len(set(plan.binaries))} distinct")
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB) in {time.perf_counter() - start:.1f} s.")
