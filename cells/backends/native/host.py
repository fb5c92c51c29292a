"""This machine's processor, and turning LLVM IR into code for it."""

import threading
from concurrent.futures import Future
from functools import cache

from llvmlite import binding

from cells.backends.native.system import IS_X86

# Every Arm processor gets the same code, which is the code that is tested.
CPU = binding.get_host_cpu_name() if IS_X86 else "generic"
FEATURES = binding.get_host_cpu_features() if IS_X86 else binding.FeatureMap()
# A vector is two of x86's registers, or four of Arm's 32. Six rows of sums then fill three
# quarters of AVX2's or Arm's registers, and keep at least twelve multiply-adds in flight.
LANES = 32 if FEATURES.get("avx512f") else 16
HAS_MASKED_MOVES = bool(FEATURES.get("avx"))


_latest: Future[int] | None = None  # Modules are linked in order, so each waits for the last.


def compile_function(text: str, name: str) -> int:
    """The address of the function `name` in the module `text`, compiled without optimisation."""
    if _latest:
        _latest.result()  # LLVM would end the process if a function that this calls were missing.
    return _compile(text, name, optimise=False)


def start_compiling(text: str, name: str) -> None:
    """Compile with optimisation in the background, while Python emits the modules that call it."""
    global _latest
    earlier, _latest = _latest, (done := Future[int]())

    def run() -> None:
        try:
            if earlier:
                earlier.result()
            done.set_result(_compile(text, name, optimise=True))
        except Exception as error:
            done.set_exception(error)

    # An executor would refuse this once the main thread has ended, while others may still run.
    threading.Thread(target=run, name="nnlib-llvm").start()


def _compile(text: str, name: str, *, optimise: bool) -> int:
    """XLA never unregisters a function, so the machine code stays. All else is freed."""
    machine, engine = _machine(optimise), _engine()
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if optimise:
            _optimise(module)
        engine.add_object_file(binding.ObjectFileRef.from_data(machine.emit_object(module)))
    engine.finalize_object()
    return engine.get_function_address(name)


def _optimise(module: binding.ModuleRef) -> None:
    """The kernels are vectorised and unrolled already, and LLVM's full pipeline is slow."""
    passes = binding.create_new_function_pass_manager()
    passes.add_sroa_pass()
    passes.add_new_gvn_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    builder = binding.create_pass_builder(_machine(True), binding.PipelineTuningOptions())
    for function in module.functions:
        if not function.is_declaration:
            passes.run(function, builder)


@cache
def _machine(optimise: bool) -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple().create_target_machine(
        CPU, FEATURES.flatten(), opt=2 * optimise, jit=True
    )


@cache
def _engine() -> binding.ExecutionEngine:
    """It only links and holds machine code."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(True))
