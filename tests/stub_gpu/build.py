"""Compiles the stub against this Python's torch, which must be a build for CUDA 13. It needs gcc, g++ and nm."""

import fcntl
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

NATIVE = Path(__file__).with_name("native")
BUILD = Path(sys.prefix, "stub-gpu")
PACKAGES = Path(sysconfig.get_path("platlib"))
TORCH, VLLM, CUDA_HEADERS = PACKAGES / "torch", PACKAGES / "vllm", PACKAGES / "nvidia/cu13/include"
STRICT = ["-O1", "-shared", "-fPIC", "-Wall", "-Werror"]

GIVES_A_HANDLE = re.compile(
    r"cuda(Stream|Event)Create(WithFlags|WithPriority)?|cublasCreate_v2|cublasLt(MatmulDesc|MatmulPreference"
    r"|MatrixLayout)Create|cudaGraphInstantiateWithFlags|__cudaGetKernel|cuModuleLoad(Data|DataEx)?|cuModuleGetFunction"
)
LAUNCHES = re.compile(
    r"(__cuda|cuda|cu)LaunchKernel(Ex|ExC)?|cudaLaunchCooperativeKernel|cudaGraphLaunch|cublasLtMatmul"
    r"|cublas.*(?i:gemm|gemv|dot).*"
)


def build():
    """Does nothing if the sources and the installed packages are older than the last build."""
    BUILD.mkdir(exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        done = BUILD / "done"
        newest = max(path.stat().st_ctime for path in (*NATIVE.iterdir(), Path(__file__), TORCH / "version.py"))
        if not done.exists() or done.stat().st_mtime < newest:
            build_cuda()
            build_operators()
            done.touch()


def build_cuda():
    """One library stands for all of NVIDIA's."""
    lines = ['#include "card.h"', "int stub_gpu_launch(const char* function);", *map(plain_answer, cuda_names())]
    generated = BUILD / "plain_answers.c"
    generated.write_text("\n".join(lines) + "\n")
    flags = ["-D_GNU_SOURCE", f"-I{NATIVE}", f"-isystem{CUDA_HEADERS}", "-Wl,-Bsymbolic", "-Wl,-soname,libcuda.so.1"]
    compile_into("libcuda.so.1", ["gcc", *STRICT, *flags, *NATIVE.glob("*.c"), generated, "-ldl", "-lpthread"])
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (BUILD / alias).unlink(missing_ok=True)
        (BUILD / alias).symlink_to("libcuda.so.1")


def build_operators():
    libraries = [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    source = NATIVE / "on_cpu.cpp"
    compile_into("on_cpu.so", ["g++", "-std=c++20", *STRICT, f"-isystem{TORCH / 'include'}", source, *libraries])


def compile_into(name, command):
    """By a rename, since a running process may have the old file mapped."""
    subprocess.run([*command, "-o", BUILD / "unfinished.so"], check=True)
    (BUILD / "unfinished.so").replace(BUILD / name)


def cuda_names():
    """Every function of NVIDIA's that torch or vLLM may ask for."""
    libraries = [TORCH / "lib" / f"lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    libraries += [*VLLM.glob("*.so"), *VLLM.glob("vllm_flash_attn/*.so")]
    undefined = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True)
    mentions = [
        (r" [Uw] (_*cuda\w+|cu[A-Z]\w+|cublas\w+|nvml\w+)", undefined),
        (r"\bcu[A-Z]\w*", (CUDA_HEADERS / "cuda.h").read_text()),
        (r"\b(cuda[A-Z]\w*)\(", (CUDA_HEADERS / "cuda_runtime_api.h").read_text()),
        (r'"(nvml[A-Z]\w*)"', (VLLM / "third_party/pynvml.py").read_text()),
        (r"nvml[A-Z]\w*", (TORCH / "include/c10/cuda/driver_api.h").read_text()),
    ]
    return sorted({"nvmlInit"}.union(*(re.findall(pattern, text) for pattern, text in mentions)))


def plain_answer(name):
    """Weak, so that a definition in native/ takes its place."""
    if name == "__cudaRegisterFatBinary":
        definition = f"void* {name}(void) {{ return new_handle(); }}"
    elif GIVES_A_HANDLE.fullmatch(name):
        definition = f"int {name}(void** handle) {{ *handle = new_handle(); return OK; }}"
    elif LAUNCHES.fullmatch(name):
        definition = f'int {name}(void) {{ return stub_gpu_launch("{name}"); }}'
    else:
        definition = f"int {name}(void) {{ return OK; }}"
    return f"__attribute__((weak)) {definition}"
