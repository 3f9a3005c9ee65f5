"""From LLVM's text to machine code, which is kept for programs that differ only in their data."""

import functools
import weakref

import llvmlite.binding as llvm
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

from pullback.ir.kernels.values import target_features

_KEPT = 16


class MachineCode:
    """Its memory is freed with it. It is for Numba's processor, which `NUMBA_CPU_NAME` sets."""

    @global_compiler_lock
    def __init__(self, text: str) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        cpu = config.CPU_NAME or llvm.get_host_cpu_name()  # type: ignore[attr-defined]
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=cpu, features=target_features(), opt=2, jit=True
        )
        # In the global context, each module's constants would stay for as long as the process.
        context = llvm.create_context()
        module = llvm.parse_assembly(text, context)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        _simplify(module, machine)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        weakref.finalize(self, _free, self._engine, context).atexit = False

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


def _free(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    engine.close()
    context.close()


def _simplify(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """The code is already vectorised and unrolled. LLVM's usual passes would only take time."""
    with (
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_dead_code_elimination_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(module, builder)


machine_code = functools.lru_cache(_KEPT)(MachineCode)
