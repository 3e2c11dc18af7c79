// Replaces an ATen operator's CUDA kernel with its CPU kernel, run on aliases of the same memory.
// New outputs come from the real CUDA caching allocator. shims/aten.py chooses the operators.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

using at::Tensor;
using c10::IValue;

extern "C" int cudaMemsetAsync(void* start, int value, size_t size, void* stream);

namespace {

constexpr size_t kTooLargeForRam = 4ull << 30;
constexpr int64_t kMostIntegers = 1 << 22;

// One call of an operator: its tensors on the way to the CPU kernel, and back.
class Call {
   public:
    explicit Call(const c10::FunctionSchema& schema)
        : schema_(schema), copies_(schema.name() == "aten::copy_" || schema.name() == "aten::_foreach_copy_") {}

    c10::Device to_cpu(c10::Device device) {
        device_ = device;
        return at::kCPU;
    }

    Tensor to_cpu(const Tensor& tensor, const c10::Argument& argument) {
        if (!tensor.defined()) {
            return tensor;
        }
        bool written = argument.alias_info() && argument.alias_info()->isWrite();
        check_device(tensor, argument, written);
        if (!tensor.is_cuda()) {
            return tensor;
        }
        device_ = tensor.device();
        c10::Storage storage;
        for (Alias& known : aliases_) {
            if (known.cuda.is_same(tensor)) {
                known.written |= written;
                return known.cpu;
            }
            if (known.cuda.is_alias_of(tensor)) {
                storage = known.cpu.storage();
            }
        }
        check_size(tensor, argument);
        aliases_.push_back({tensor, cpu_alias(tensor, std::move(storage)), written});
        return aliases_.back().cpu;
    }

    Tensor to_cuda(const Tensor& tensor) const {
        if (!tensor.defined()) {
            return tensor;
        }
        for (const Alias& known : aliases_) {
            if (known.cpu.is_same(tensor)) {
                return known.cuda;
            }
        }
        if (copies_) {
            return tensor;
        }
        Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
        Tensor cuda = at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(device()));
        if (dense.numel()) {
            memcpy(cuda.data_ptr(), dense.const_data_ptr(), dense.nbytes());
        }
        return cuda;
    }

    // Draws from the CUDA generator's seed and offset, so that seeding it and restoring its state work.
    at::Generator cpu_generator(const IValue& given) const {
        at::Generator cuda = given.isNone() ? at::globalContext().defaultGenerator(device()) : given.toGenerator();
        TORCH_CHECK(cuda.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
                    cuda.device().type(), "'");
        uint64_t offset = cuda.get_offset();
        cuda.set_offset(offset + 4);
        uint64_t mixed = (cuda.current_seed() * 0x9E3779B97F4A7C15ull + offset + 1) * 0xD1342543DE82EF95ull;
        return at::detail::createCPUGenerator(mixed ^ (mixed >> 32));
    }

    // A kernel may have resized an `out=`, and so moved it out of the card's memory.
    void copy_back_resized() const {
        for (const auto& [cuda, cpu, written] : aliases_) {
            bool in_place = cpu.sizes() == cuda.sizes() && cpu.strides() == cuda.strides() &&
                            cpu.storage().data() == cuda.storage().data();
            if (written && !in_place) {
                Tensor values = cpu.clone();
                cuda.resize_(cpu.sizes()).copy_(values);
            }
        }
    }

   private:
    struct Alias {
        Tensor cuda, cpu;
        bool written;
    };

    c10::Device device() const {
        return device_.value_or(at::kCUDA);
    }

    // Refuses what CUDA does. It takes CPU scalars, and CPU indices in tensor[indices].
    void check_device(const Tensor& tensor, const c10::Argument& argument, bool written) const {
        bool is_index = argument.name() == "indices" && argument.type()->kind() == c10::ListType::Kind;
        bool is_scalar = tensor.dim() == 0 && !written;
        bool fits = tensor.is_cuda() ? !device_ || *device_ == tensor.device() : is_index || is_scalar;
        TORCH_CHECK(fits || copies_, "Expected all tensors to be on the same device, but `", argument.name(), "` of ",
                    schema_.name(), " is on ", tensor.device(), " and others are on ", device());
    }

    void check_size(const Tensor& tensor, const c10::Argument& argument) const {
        size_t needed = tensor.numel() ? (tensor.storage_offset() + 1) * tensor.itemsize() : 0;
        TORCH_CHECK(tensor.storage().nbytes() >= needed, "`", argument.name(), "` of ", schema_.name(),
                    " has a freed storage");
        bool touches_all = copies_ || schema_.name() == "aten::fill_" || schema_.name() == "aten::zero_";
        TORCH_CHECK(!touches_all || tensor.nbytes() < kTooLargeForRam, schema_.name(), " of ", tensor.nbytes() >> 30,
                    " GiB would take that much RAM");
    }

    static Tensor cpu_alias(const Tensor& tensor, c10::Storage storage) {
        if (!storage) {
            c10::DataPtr data(const_cast<void*>(tensor.storage().data()), at::kCPU);
            storage = c10::Storage({}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), true);
        }
        c10::DispatchKeySet keys(c10::DispatchKey::CPU);
        Tensor cpu = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
        cpu.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
        cpu._set_conj(tensor.is_conj());
        cpu._set_neg(tensor.is_neg());
        return cpu;
    }

    const c10::FunctionSchema& schema_;
    const bool copies_;  // and so may cross between devices
    std::optional<c10::Device> device_;
    std::vector<Alias> aliases_;
};

template <class Function>
IValue map_tensors(const IValue& value, Function function) {
    if (value.isTensor()) {
        return function(value.toTensor());
    }
    if (!value.isTensorList() && !value.isOptionalTensorList()) {
        return value;
    }
    c10::impl::GenericList mapped(value.toList().elementType());
    for (const IValue& item : value.toListRef()) {
        mapped.push_back(item.isTensor() ? IValue(function(item.toTensor())) : item);
    }
    return mapped;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                      c10::autocast_dispatch_keyset);
    if (op.schema().name() == "aten::zero_" && stack->back().toTensor().is_non_overlapping_and_dense()) {
        const Tensor& tensor = stack->back().toTensor();
        TORCH_CHECK(cudaMemsetAsync(tensor.data_ptr(), 0, tensor.nbytes(), nullptr) == 0);  // which takes no RAM
        return;
    }
    Call call(op.schema());
    const auto& arguments = op.schema().arguments();
    size_t first = stack->size() - arguments.size();
    for (size_t place = 0; place < arguments.size(); place++) {
        IValue& value = (*stack)[first + place];
        if (value.isDevice() && value.toDevice().is_cuda()) {
            value = call.to_cpu(value.toDevice());
        } else if (arguments[place].name() == "generator") {
            value = call.cpu_generator(value);
        } else {
            value = map_tensors(value, [&](const Tensor& tensor) { return call.to_cpu(tensor, arguments[place]); });
        }
    }
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    call.copy_back_resized();
    for (size_t place = first; place < stack->size(); place++) {
        (*stack)[place] = map_tensors((*stack)[place], [&](const Tensor& tensor) { return call.to_cuda(tensor); });
    }
}

// Indices and masks decide shapes and branches, so a run needs their values. All else goes to the CUDA kernel.
class IntegersOnCpu : public c10::OperatorKernel {
   public:
    explicit IntegersOnCpu(c10::SafeKernelFunction cuda_kernel) : cuda_kernel_(std::move(cuda_kernel)) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
        bool only_few_integers = true;
        for (const IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
            map_tensors(value, [&](const Tensor& tensor) {
                if (tensor.defined() && (tensor.is_floating_point() || tensor.numel() > kMostIntegers)) {
                    only_few_integers = false;
                }
                return tensor;
            });
        }
        if (only_few_integers) {
            run_on_cpu(op, stack);
        } else {
            cuda_kernel_.callBoxed(op, keys, stack);
        }
    }

   private:
    c10::SafeKernelFunction cuda_kernel_;
};

void replace_cuda_kernel(const char* name, torch::CppFunction kernel) {
    struct Quiet : c10::WarningHandler {
        void process(const c10::Warning&) override {}
    } quiet;  // about overriding a kernel
    c10::WarningUtils::WarningHandlerGuard guard(&quiet);
    static auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
    library->impl(name, std::move(kernel));
}

}  // namespace

extern "C" void stub_gpu_run_on_cpu(const char* name) {
    replace_cuda_kernel(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

extern "C" void stub_gpu_run_integers_on_cpu(const char* name, const char* base, const char* overload) {
    c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(base, overload);
    auto kernel = std::make_unique<IntegersOnCpu>(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA));
    replace_cuda_kernel(name, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}
