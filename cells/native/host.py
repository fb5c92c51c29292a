"""This machine's processor, and turning LLVM IR into code for it."""

from llvmlite import binding

FEATURES = binding.get_host_cpu_features()
# Kernels work on vectors of two registers, so that six rows keep twelve multiply-adds in flight.
LANES = 32 if FEATURES.get("avx512f") else 16

_engines: list[binding.ExecutionEngine] = []  # XLA never unregisters a function, so these stay.


def compile_function(text: str, name: str) -> int:
    """The address of the function `name` in the module `text`."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), FEATURES.flatten(), opt=2, jit=True
    )
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels are vectorised and unrolled already, and LLVM's full pipeline is slow.
    passes = binding.create_new_function_pass_manager()
    passes.add_sroa_pass()
    passes.add_new_gvn_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    builder = binding.create_pass_builder(machine, binding.PipelineTuningOptions())
    for function in module.functions:
        if not function.is_declaration:
            passes.run(function, builder)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(name)


def export_function(text: str, name: str) -> None:
    """Let the modules that are compiled later call the function `name` in the module `text`."""
    binding.add_symbol(name, compile_function(text, name))
