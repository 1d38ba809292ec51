"""Runs LLVM, inside a worker process. It imports nothing of redkiln."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.set_option("redkiln", "-nvptx-short-ptr")  # 32-bit pointers to shared memory
llvm.set_option("redkiln", "-amdgpu-mfma-vgpr-form")  # or a loop copies its accumulators in every iteration


@cache
def _machine(triple: str, processor: str, features: str) -> Any:
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(processor, features, opt=2, reloc="pic", codemodel="default")


def _optimise(module: Any, machine: Any) -> None:
    # The kernel IR is SSA already, with equal values merged and index arithmetic out of the loops.
    passes = llvm.create_new_module_pass_manager()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_unroll_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    with passes, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)) as builder:
        passes.run(module, builder)


def handle(request: dict[str, Any]) -> bytes:
    machine = _machine(*request["machine"])
    for option in request["options"]:
        llvm.set_option("redkiln", option)
    head = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    # A context of its own keeps the output independent of earlier jobs.
    with llvm.create_context() as context, llvm.parse_assembly(head + request["text"], context) as module:
        module.verify()
        _optimise(module, machine)
        return machine.emit_assembly(module).encode() if request["assembly"] else machine.emit_object(module)
