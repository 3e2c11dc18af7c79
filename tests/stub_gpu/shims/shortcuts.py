"""Most of the time of Triton's interpreter goes into types and shapes. They repeat, so each is worked out once."""

import numpy as np
from triton.language import core as tl

PLAIN = {"int32", "int64", "fp32"}  # on which numpy's arithmetic is Triton's
ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}


def take_shortcuts(interpreter):
    remember_numpy_types(interpreter)
    remember_block_types()
    remember_tensor_shapes()
    broadcast_only_if_needed(interpreter.interpreter_semantic)
    for name, function in ARITHMETIC.items():
        compute_directly(interpreter, name, function)


def remember_numpy_types(interpreter):
    known = {}
    numpy_type = interpreter._get_np_dtype

    def known_numpy_type(dtype):
        if dtype.name not in known:
            known[dtype.name] = numpy_type(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = known_numpy_type


def remember_block_types():
    known = {}
    initialize = tl.block_type.__init__

    def copy_if_known(self, element_ty, shape):
        key = (element_ty.name, *(getattr(side, "value", side) for side in shape))
        if key not in known:
            initialize(self, element_ty, shape)
            known[key] = vars(self).copy()
        vars(self).update(known[key], element_ty=element_ty)

    tl.block_type.__init__ = copy_if_known


def remember_tensor_shapes():
    known = {}
    initialize = tl.tensor.__init__

    def copy_if_known(self, handle, type):
        if type.name not in known:
            initialize(self, handle, type)
            known[type.name] = vars(self) | {"handle": None}
        vars(self).update(known[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.tensor.__init__ = copy_if_known


def broadcast_only_if_needed(semantic):
    broadcast = semantic.broadcast_impl_value

    def broadcast_if_needed(left, right):
        same = left.type.is_block() == right.type.is_block() and left.handle.data.shape == right.handle.data.shape
        return (left, right) if same else broadcast(left, right)

    semantic.broadcast_impl_value = broadcast_if_needed


def kind_of(operand):
    """What decides the type of a result. None for a number whose size would too."""
    if isinstance(operand, tl.tensor):
        return operand.type.name
    return int if type(operand) is int and abs(operand) < 1 << 31 else None


def compute_directly(interpreter, name, function):
    """Triton's own way takes the first operands of each kind, and must give the same bits as the direct one."""
    semantic = interpreter.interpreter_semantic
    in_triton = getattr(semantic, name)
    result_types = {}  # None where there is no direct way

    def is_plain(operand):
        return not isinstance(operand, tl.tensor) or operand.dtype.name in PLAIN

    def has_direct_way(left, right):
        moves_pointer = name == "add" and isinstance(left, tl.tensor) and left.dtype.is_ptr()
        return None not in (kind_of(left), kind_of(right)) and is_plain(right) and (moves_pointer or is_plain(left))

    def handle_of(operand):
        if isinstance(operand, tl.tensor):
            return operand.handle
        return interpreter.TensorHandle(np.array([operand], np.int32), tl.int32)

    def directly(left, right, dtype):
        if dtype.is_ptr():
            return interpreter.interpreter_builder.create_addptr(left, right)
        data = function(left.data, right.data, dtype=interpreter._get_np_dtype(dtype), casting="unsafe")
        return interpreter.TensorHandle(data, dtype)

    def compute(left, right, sanitize_overflow):
        kinds = (kind_of(left), kind_of(right))
        result_type = result_types.get(kinds)
        if result_type is not None:
            return tl.tensor(directly(handle_of(left), handle_of(right), result_type.scalar), result_type)
        result = in_triton(left, right, sanitize_overflow)
        if kinds not in result_types:
            result_types[kinds] = None
            if has_direct_way(left, right):
                direct = directly(handle_of(left), handle_of(right), result.dtype)
                np.testing.assert_array_equal(direct.data, result.handle.data, strict=True)
                result_types[kinds] = result.type
        return result

    setattr(semantic, name, compute)
