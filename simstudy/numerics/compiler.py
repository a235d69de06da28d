"""Compiling a kernel with numba to an object file that needs only Python's C API and libm.

numba's runtime is off, so a kernel allocates no array. Each function is translated to LLVM once
for each signature, and only a whole kernel is optimised and turned into machine code.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, codegen, compiler, cpu_options
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

# The fields of NumPy's PyArrayObject after the object header: data, nd, dimensions and strides.
_ARRAY_FIELDS = ir.LiteralStructType(
    [cgutils.voidptr_t, cgutils.int32_t, cgutils.intp_t.as_pointer(), cgutils.intp_t.as_pointer()]
)


class _UnoptimizedLibrary(codegen.CPUCodeLibrary):  # type: ignore[misc]
    """LLVM code that is only linked into other code."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@cache
def _translate_function(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt = False
    flags.error_model = "numpy"
    # Not all of fastmath, which assumes that NaN and infinity never occur.
    flags.fastmath = cpu_options.FastMathOptions({"contract"})
    context = cpu_target.target_context
    library = _UnoptimizedLibrary(context.codegen(), function.__qualname__)
    return compiler.compile_extra(
        cpu_target.typing_context, context, function, argument_types, None, flags, {}, library
    )


@cache
def get_subroutine_type(function: Callable[..., Any]) -> Any:
    """Return the numba type by which kernels call `function`."""

    def resolve_call(_context: Any, *argument_types: Any) -> Any:
        result = _translate_function(function, tuple(map(types.unliteral, argument_types)))

        def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            context.add_linking_libs([result.library])
            return context.call_internal(builder, result.fndesc, signature, arguments)

        return result.signature, emit_call

    context_parameter = inspect.Parameter("_context", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [context_parameter, *inspect.signature(function).parameters.values()]
    vars(resolve_call)["__signature__"] = inspect.Signature(parameters)
    resolve_call.__name__ = function.__name__
    return create_intrinsic_type(resolve_call)


def create_intrinsic_type(definition: Callable[..., Any]) -> Any:
    """Return the numba type of the intrinsic with this `definition`."""
    function = intrinsic(definition)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(function)


def compile_object_file(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    """Compile `function` for the types of `arguments`.

    The object file exports ``PyObject *call_kernel(PyObject *arguments)``, which checks no type.
    """
    with global_compiler_lock:
        result = _translate_function(function, tuple(map(numba.typeof, arguments)))
        generator = result.library.codegen
        library = _UnoptimizedLibrary(generator, "kernel")
        library.add_ir_module(_build_entry_point(result))
        library.add_linking_library(result.library)
        library.finalize()
        module = library._final_module
        for symbol in (*module.functions, *module.global_variables):
            if not symbol.is_declaration and symbol.name != "call_kernel":
                symbol.linkage = binding.Linkage.internal
        options = binding.create_pipeline_tuning_options(speed_level=3)
        options.loop_vectorization = True
        options.slp_vectorization = False
        # Unrolling loops over SIMD vectors gains nothing, and takes a third of the compile time.
        options.loop_unrolling = " x double>" not in str(module)
        pass_builder = binding.create_pass_builder(generator._tm, options)
        pass_builder.getModulePassManager().run(module, pass_builder)
        for symbol in (*module.functions, *module.global_variables):
            if symbol.name.startswith(("numba", "NRT")):
                raise TypeError(f"{function.__name__} needs {symbol.name} from numba's runtime.")
        return bytes(generator._tm.emit_object(module))


def _build_entry_point(result: Any) -> Any:
    context, signature = result.target_context, result.signature
    module = context.create_module("entry_point")
    function_type = ir.FunctionType(cgutils.voidptr_t, [cgutils.voidptr_t])
    entry_point = ir.Function(module, function_type, "call_kernel")
    builder = ir.IRBuilder(entry_point.append_basic_block())
    api = context.get_python_api(builder)
    arguments = [
        _emit_conversion(api, argument_type, api.tuple_getitem(entry_point.args[0], index))
        for index, argument_type in enumerate(signature.args)
    ]
    thread_state = api.save_thread()
    status, value = context.call_internal_no_propagate(builder, result.fndesc, signature, arguments)
    api.restore_thread(thread_state)
    with builder.if_then(status.is_error, likely=False):
        api.err_set_string("PyExc_RuntimeError", f"The kernel {result.fndesc.qualname} raised.")
        builder.ret(api.get_null_object())
    if isinstance(signature.return_type, types.Array):
        raise TypeError(f"{result.fndesc.qualname} must fill an array instead of returning it.")
    builder.ret(api.from_native_value(signature.return_type, value))
    return module


def _emit_conversion(api: Any, argument_type: Any, argument: Any) -> Any:
    """Emit the code that converts a Python object to numba's representation of its type."""
    context, builder = api.context, api.builder
    if isinstance(argument_type, types.BaseTuple):
        items = [
            _emit_conversion(api, item_type, api.tuple_getitem(argument, index))
            for index, item_type in enumerate(argument_type)
        ]
        return context.make_tuple(builder, argument_type, items)
    if not isinstance(argument_type, types.Array):
        return api.to_native_value(argument_type, argument).value
    address = cgutils.pointer_add(
        builder, argument, object.__basicsize__, _ARRAY_FIELDS.as_pointer()
    )
    data, _, shape, strides = cgutils.unpack_tuple(builder, builder.load(address), 4)
    axes = [cgutils.intp_t(axis) for axis in range(argument_type.ndim)]
    array = context.make_array(argument_type)(context, builder)
    context.populate_array(
        array,
        data=builder.bitcast(data, array.data.type),
        shape=[builder.load(builder.gep(shape, [axis])) for axis in axes],
        strides=[builder.load(builder.gep(strides, [axis])) for axis in axes],
        itemsize=context.get_abi_sizeof(context.get_data_type(argument_type.dtype)),
        meminfo=None,
    )
    return array._getvalue()
