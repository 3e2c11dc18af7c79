"""Completes Triton's interpreter: bf16 and FP8 arithmetic, libdevice, no copies of the arguments, and some speed."""

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice

from tests.stub_gpu.shims.shortcuts import take_shortcuts

NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
AS_IN_NUMPY = "tanh exp exp2 expm1 log log2 log1p sqrt sin cos floor ceil isnan isinf rint".split()
LIBDEVICE = {name: getattr(np, name) for name in AS_IN_NUMPY} | {"rsqrt": lambda x: 1 / np.sqrt(x), "pow": np.power}


def complete(interpreter):
    np.seterr(all="ignore")
    precisions = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
    options = interpreter.InterpreterOptions(sanitize_overflow=False, allowed_dot_input_precisions=precisions)
    interpreter.interpreter_builder.options = options
    floats = NarrowFloats(interpreter)
    floats.install()
    add_libdevice(interpreter, floats)
    reduce_by_halves(interpreter)
    launch_without_copies(interpreter)
    take_shortcuts(interpreter)


class NarrowFloats:
    """The interpreter keeps them as unsigned integers, and would add and multiply those."""

    def __init__(self, interpreter):
        self._interpreter = interpreter
        self._handle = interpreter.TensorHandle

    def is_narrow(self, value):
        return isinstance(value, self._handle) and value.dtype.scalar.name in NARROW and value.data.dtype != bool

    def widened(self, value):
        if not self.is_narrow(value):
            return value
        if value.dtype.scalar.name == "bf16":
            data = (value.data.astype(np.uint32) << 16).view(np.float32)
        else:
            data = torch.from_numpy(value.data.copy()).view(NARROW[value.dtype.scalar.name]).float().numpy()
        return self._handle(data, tl.float32)

    def cast(self, value, dtype, rounding=None):
        data, dtype = self.widened(value).data, dtype.scalar
        if dtype.name not in NARROW:
            return self._handle(data.astype(self._interpreter._get_np_dtype(dtype)), dtype)
        rounded = torch.from_numpy(data.astype(np.float32, order="C")).to(NARROW[dtype.name])
        return self._handle(rounded.view(torch.uint16 if dtype.name == "bf16" else torch.uint8).numpy(), dtype)

    def install(self):
        builder = self._interpreter.InterpreterBuilder
        for name, typed_by in {"binary_op": 0, "unary_op": 0, "create_fma": 2, "create_dot": 2}.items():
            setattr(builder, name, self._in_fp32(getattr(builder, name), typed_by))
        builder.cast_impl = builder.create_fp_to_fp = staticmethod(self.cast)
        builder.get_bf16 = lambda own, value: self.cast(own.get_fp32(value), tl.bfloat16)
        reduce = self._interpreter.ReduceScanOpInterface.apply

        def reduce_in_fp32(operation, values):
            if isinstance(values, tuple) or not self.is_narrow(values.handle):
                return reduce(operation, values)
            return reduce(operation, values.to(tl.float32)).to(values.dtype)

        self._interpreter.ReduceScanOpInterface.apply = reduce_in_fp32

    def _in_fp32(self, method, typed_by):
        """The result has the type of the argument at `typed_by`."""

        def wrapper(builder, *args):
            if not any(map(self.is_narrow, args)):
                return method(builder, *args)
            result = method(builder, *map(self.widened, args))
            return result if result.data.dtype == bool else self.cast(result, args[typed_by].dtype)

        return wrapper


def add_libdevice(interpreter, floats):
    def elementwise(function):
        def call(*args, **_):
            args = [interpreter.interpreter_semantic.to_tensor(one) for one in args]
            data = function(*(floats.widened(one.handle).data for one in args))
            dtype = tl.int1 if data.dtype == bool else args[0].dtype
            handle = floats.cast(interpreter.TensorHandle(data, tl.float64), dtype)
            is_block = any(one.type.is_block() for one in args)
            return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if is_block else dtype)

        return call

    for name, function in LIBDEVICE.items():
        setattr(libdevice, name, elementwise(function))


def reduce_by_halves(interpreter):
    """In place of one element at a time. A block's sides are powers of two."""

    def reduce(self, values):
        rank = len(values[0].shape)
        values, axis = self.unravel(values, self.axis)
        while (size := values[0].handle.data.shape[axis]) > 1:
            halves = [
                self.to_tensor(one.handle.data.take(range(first, size, 2), axis), one.dtype)
                for first in (0, 1)
                for one in values
            ]
            combined = self.combine_fn.fn(*halves)
            values = combined if isinstance(combined, tuple) else (combined,)
        arrays = [one.handle.data for one in values]
        if not self.keep_dims:
            arrays = [array.squeeze(axis) for array in arrays]
        elif self.axis is None:
            arrays = [array.reshape((1,) * rank) for array in arrays]
        return [self.to_tensor(array, one.dtype) for array, one in zip(arrays, values, strict=True)]

    interpreter.ReduceOps.generic_reduce = reduce


class LoopIndex(int):
    """In a compiled kernel it is a tensor, and `fla` casts it."""

    def to(self, dtype):
        return tl.full((), int(self), dtype)


def launch_without_copies(interpreter):
    """Device pointers are host pointers, and a copy of each storage would include the whole KV cache."""
    patched, patch_language = {}, interpreter._patch_lang

    def take_arguments(self, args, kwargs):
        for one in (*args, *kwargs.values()):
            if isinstance(one, torch.Tensor) and one.numel() and not one.is_cuda and not one.is_pinned():
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        patched.clear()
        return args, kwargs

    def patch_once(function):
        """For each module and launch, and not at every call of a device function."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
            if function.__module__.startswith("fla."):
                function.__globals__["range"] = lambda *bounds: map(LoopIndex, range(*bounds))
        return patched[function.__module__]

    interpreter.GridExecutor._init_args_hst = take_arguments
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    interpreter._patch_lang = patch_once
