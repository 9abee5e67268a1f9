"""From traced functions to machine code in this process. Each is compiled and loaded once."""

import ctypes
import functools
import threading
from typing import Any

import jax

from jaxcnn.kernels.compiler.function import Module
from jaxcnn.kernels.compiler.processor import Processor
from jaxcnn.kernels.compiler.runtime import SCRATCH_KEY

_lock = threading.Lock()
_loaded: set[str] = set()
_registered: set[str] = set()


def register(handler: Module) -> None:
    """Make a handler known to XLA under its name."""
    with _lock:
        if handler.name not in _registered:
            address = ctypes.c_void_p(_load(handler))
            jax.ffi.register_ffi_target(handler.name, jax.ffi.pycapsule(address), platform="cpu")
            _registered.add(handler.name)


def address_of(module: Module) -> int:
    with _lock:
        return _load(module)


def object_code(module: Module) -> bytes:
    """An object file for the module's processor, which need not be this machine's."""
    llvm, machine = _llvm(), _target_machine(module.processor, module.optimised)
    # A context keeps every constant that it has seen, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(module.text, context) as parsed:
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        parsed.verify()
        if module.optimised:
            builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()  # Moves variables into registers.
            passes.run(parsed, builder)
        return machine.emit_object(parsed)


def _load(module: Module) -> int:
    engine = _engine()
    if module.name not in _loaded:
        for callee in module.callees:
            _load(callee)
        engine.add_object_file(_llvm().ObjectFileRef.from_data(object_code(module)))
        _loaded.add(module.name)
    engine.finalize_object()
    return engine.get_function_address(module.name)


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def _target_machine(processor: Processor, optimised: bool) -> Any:
    family, level = _llvm().Target.from_triple(processor.triple), 2 if optimised else 0
    return family.create_target_machine(processor.model, processor.features, level, jit=True)


@functools.cache
def _engine() -> Any:
    """The linker that owns all loaded code."""
    llvm = _llvm()
    llvm.add_symbol(SCRATCH_KEY, _new_scratch_key())
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def _new_scratch_key() -> int:
    """The address of a thread-local key. It is never freed: kernels may run as Python exits."""
    libc = ctypes.CDLL(None)
    libc.calloc.restype = ctypes.c_void_p
    address = libc.calloc(1, ctypes.sizeof(ctypes.c_int64))
    if not address or libc.pthread_key_create(ctypes.c_void_p(address), libc.free):
        raise OSError("The C library has no thread-local key left for jaxcnn's kernels.")
    return address
