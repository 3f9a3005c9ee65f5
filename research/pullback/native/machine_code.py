"""From LLVM's text to an object file, and from an object file to functions that can be called.

Loading needs neither Numba nor any of LLVM's passes, and takes milliseconds.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from pullback.cache import kernel_path, read_entry, source_digest, write_entry


@functools.cache
def processor() -> tuple[str, str]:
    """Its name and features, as LLVM lists them. Numba's variables choose another than the host."""
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = "" if name.lower() == "generic" else llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


def object_file(text: str, thorough: bool = False) -> bytes:
    """Compiles a module whose code is vectorised already, so that a few passes are nearly enough.

    `thorough` runs all of LLVM's, which take twice as long. They move tests out of loops.
    """
    level = 3 if thorough else 2
    # In the global context, each module's constants would stay for as long as the process.
    with (
        llvm.create_context() as context,
        _target_machine(level) as machine,
        llvm.parse_assembly(text, context) as module,
        llvm.create_pipeline_tuning_options(level) as options,
        llvm.create_pass_builder(machine, options) as builder,
        builder.getModulePassManager() if thorough else _few_passes() as passes,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes.run(module, builder)
        return bytes(machine.emit_object(module))


class MachineCode:
    """An object file that is loaded and linked to the process's symbols, until this is freed."""

    def __init__(self, content: bytes) -> None:
        context = llvm.create_context()
        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly("", context), _target_machine()
        )
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(content))
        self._engine.finalize_object()
        weakref.finalize(self, _free, self._engine, context).atexit = False

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


class CachedCode:
    """Machine code that is built once for a machine, and loaded when a process first needs it.

    `build` gives the object file, which may depend on the `sources` alone. They are read at once:
    make this on import, so that the key describes the code that was imported.
    """

    def __init__(self, name: str, sources: Iterable[Path], build: Callable[[], bytes]) -> None:
        self._name, self._build = name, build
        self._sources = source_digest([*sources, Path(__file__)])
        self._code: MachineCode | None = None
        self._lock = threading.Lock()

    @property
    def is_built(self) -> bool:
        return self._code is not None or self._path().exists()

    def address(self, function: str) -> int:
        """0 if the code has no such function."""
        return self.load().address(function)

    def load(self) -> MachineCode:
        with self._lock:
            self._code = self._code or MachineCode(self._object_file())
        return self._code

    def build_ahead(self) -> None:
        """Starts any build that is needed, on another thread. A failure shows on first use."""

        def load() -> None:
            with contextlib.suppress(Exception):
                self.load()

        if not (self._lock.locked() or self.is_built):
            threading.Thread(target=load, name="pullback-build", daemon=True).start()

    def _path(self) -> Path:
        target = llvm.get_process_triple(), processor()
        return kernel_path(self._name, self._sources, llvmlite.__version__, target)

    def _object_file(self) -> bytes:
        if not (content := read_entry(path := self._path())):
            write_entry(path, content := self._build())
        return content


def _target_machine(level: int = 2) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*processor(), opt=level, jit=True)


def _few_passes() -> llvm.ModulePassManager:
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()  # a test of a constant size would split a block of straight code
    passes.add_dead_code_elimination_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    return passes


def _free(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    engine.close()
    context.close()
