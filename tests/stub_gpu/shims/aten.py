"""Gives ATen's CUDA operators their CPU kernels (native/on_cpu.cpp), and stand-ins for those that have none."""

import ctypes
import functools
import os
import warnings

import torch

LAUNCH_NOTHING = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "is_pinned"}
LAUNCH_NOTHING |= {"_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice"}
RUN_ON_A_CPU = (
    "CPU",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeImplicitAutograd",
)
LARGEST_COPY = 1 << 20  # that mode "count" makes
library = torch.library.Library("aten", "IMPL")


def histc(values, bins=100, min=0, max=0):
    """Only CUDA takes integers."""
    return values.cpu().double().histc(bins, min, max).to(values)


def product(left, right, out_dtype):
    return (left.float() @ right.float()).to(out_dtype)


def depthwise(values, weight, kernel_size, bias, stride, padding, dilation):
    bias = None if bias is None else bias.cpu()
    return torch.conv2d(values.cpu(), weight.cpu(), bias, stride, padding, dilation, values.shape[1]).to(values)


STAND_INS = {"histc": histc, "mm.dtype": product, "bmm.dtype": product, "_conv_depthwise2d": depthwise}


def native():
    return ctypes.CDLL(os.path.join(os.environ["STUB_GPU_BUILD"], "on_cpu.so"))


def operators_with_both_kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        base, _, overload = name.partition(".")
        if not name.startswith("aten::") or base.removeprefix("aten::") in LAUNCH_NOTHING:
            continue
        if name.removeprefix("aten::") in STAND_INS:
            continue
        if name == "aten::copy_" or (has_kernel(name, "CUDA") and any(has_kernel(name, key) for key in RUN_ON_A_CPU)):
            results = torch._C._get_schema(base, overload).returns
            is_view = any(result.alias_info and not result.alias_info.is_write for result in results)
            if not is_view:
                yield name


def compute_on_cpu(_):
    run_on_cpu = native().stub_gpu_run_on_cpu
    for name in operators_with_both_kernels():
        run_on_cpu(name.encode())
    with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
        for name, function in STAND_INS.items():
            library.impl(name, torch._disable_dynamo(function), "CUDA")
    # SDPA then takes its plain path, whose operators have CPU kernels.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    leave_out_cudnn(torch)


@functools.cache
def compute_integers_on_cpu():
    """For mode "count", where a run branches on indices and masks. Their launches and syncs are then not counted."""
    run_integers_on_cpu = native().stub_gpu_run_integers_on_cpu
    for name in operators_with_both_kernels():
        base, _, overload = name.partition(".")
        if name != "aten::copy_":
            run_integers_on_cpu(name.encode(), base.encode(), overload.encode())
    convert = torch.library.get_kernel("aten::_to_copy", "CUDA")

    def convert_integers_on_cpu(keys, values, **options):
        """A cast is a `copy_`, which would leave whatever the memory held before."""
        result = convert.call_boxed(keys, values, **options)
        are_integers = not (values.is_floating_point() or result.is_floating_point())
        is_cast = values.is_cuda and result.is_cuda and values.dtype != result.dtype
        if are_integers and is_cast and values.is_contiguous() and result.nbytes <= LARGEST_COPY:
            result.copy_(values.cpu().to(result.dtype))
        return result

    library.impl("_to_copy", torch._disable_dynamo(convert_integers_on_cpu), "CUDA", with_keyset=True)


def leave_out_cudnn(_):
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.enabled = False
