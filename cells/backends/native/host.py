"""This machine's processor, and turning LLVM IR into code for it."""

from functools import cache

from llvmlite import binding

FEATURES = binding.get_host_cpu_features()
# Kernels work on vectors of two registers, so that six rows keep twelve multiply-adds in flight.
LANES = 32 if FEATURES.get("avx512f") else 16


def compile_function(text: str, name: str) -> int:
    """The address of the function `name` in the module `text`. Later modules may call it.

    XLA never unregisters a function, so the machine code stays. All else is freed.
    """
    machine, engine = _machine(), _engine()
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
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
    builder = binding.create_pass_builder(_machine(), binding.PipelineTuningOptions())
    for function in module.functions:
        if not function.is_declaration:
            passes.run(function, builder)


@cache
def _machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), FEATURES.flatten(), opt=2, jit=True
    )


@cache
def _engine() -> binding.ExecutionEngine:
    """It only links and holds machine code."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
