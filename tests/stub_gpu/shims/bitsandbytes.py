"""bitsandbytes has a form of each kernel in plain torch, for devices that it has no kernels for."""


def use_torch_kernels(operators):
    register = operators.register_kernel

    def register_unless_cuda(name, device):
        return (lambda kernel: kernel) if device == "cuda" else register(name, device)

    operators.register_kernel = register_unless_cuda
