// The calls of CUDA's driver that need an answer, against the signatures in cuda.h.
#include <cuda.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "card.h"

#define FIRST_CONTEXT 16  // a context's handle is this plus its device

int cudaDeviceGetAttribute(int* value, int attribute);
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long flags,
                                     int* missing);
const char* cudaGetErrorString(int status);

// Devices and contexts

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* missing) {
    return cudaGetDriverEntryPointByVersion(name, function, version, flags, (int*)missing);
}

CUresult cuGetErrorString(CUresult status, const char** text) {
    *text = cudaGetErrorString(status);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char** name) {
    *name = status == CUDA_ERROR_INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT"
            : status == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
                                                 : "CUDA_ERROR_INVALID_VALUE";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = CUDA_13;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* devices) {
    *devices = device_count();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    return cudaDeviceGetAttribute(value, attribute);
}

CUresult cuCtxGetDevice(CUdevice* device) {
    *device = current_device;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    *context = (CUcontext)(intptr_t)(FIRST_CONTEXT + device);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = NULL;
    return has_context ? cuDevicePrimaryCtxRetain(context, current_device) : CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    if (context) {
        current_device = (intptr_t)context - FIRST_CONTEXT;
        enter_context();
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
    *flags = 0;
    *active = context_is_active(device);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
             : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                  : 0;
    return CUDA_SUCCESS;
}

// Pointers

static bool is_reachable(CUdeviceptr address) {
    return device_holding((void*)address) >= 0 || find_block((void*)address);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
    if (!is_reachable(address)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    *(CUdeviceptr*)value = address;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned asked, CUpointer_attribute* attributes, void** values, CUdeviceptr address) {
    int device = device_holding((void*)address);
    int type = device >= 0 ? CU_MEMORYTYPE_DEVICE : is_reachable(address) ? CU_MEMORYTYPE_HOST : 0;
    for (unsigned place = 0; place < asked; place++) {
        if (attributes[place] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
            *(CUdeviceptr*)values[place] = type ? address : 0;
        } else {
            *(int*)values[place] = attributes[place] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? type : device;
        }
    }
    return CUDA_SUCCESS;
}

// Memory that another process can map. It is an unnamed file, which that process opens through /proc.

typedef struct {
    int pid, file, card;
    char gap[44];
    size_t size;  // last, so that a caller must pass the whole handle
} Exported;
_Static_assert(sizeof(Exported) == sizeof(CUipcMemHandle), "It must fill a handle.");

CUresult cuMemAlloc(CUdeviceptr* start, size_t size) {
    if (!has_context) {
        return CUDA_ERROR_INVALID_CONTEXT;
    }
    int file = memfd_create("stub-gpu", MFD_CLOEXEC);
    if (!size || ftruncate(file, whole_pages(size))) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    return allocate((void**)start, size, file);
}

CUresult cuMemFree(CUdeviceptr start) {
    return has_context ? release((void*)start, true) : INVALID_CONTEXT;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr start) {
    Block* block = find_block((void*)start);
    if (!block || block->file < 0) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    Exported exported = {
        .pid = getpid(), .file = block->file, .card = card_of(device_holding(block->start)), .size = block->size};
    memcpy(handle, &exported, sizeof exported);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* start, CUipcMemHandle handle, unsigned flags) {
    Exported exported;
    memcpy(&exported, &handle, sizeof exported);
    if (!has_context || exported.pid == getpid()) {
        return CUDA_ERROR_INVALID_CONTEXT;
    }
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", exported.pid, exported.file);
    bool is_valid = flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && exported.card == card_of(current_device);
    int file = is_valid ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    char* mapped = reserve_addresses(exported.size);
    map_memory(mapped, exported.size, file);
    add_block(mapped, exported.size, file);
    *start = (CUdeviceptr)mapped;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr start) {
    return release((void*)start, false);
}

// Virtual memory, for expandable segments and vLLM's sleep. Memory that is mapped again holds zeros.

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags option) {
    *granularity = PAGE;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    enter_context();
    *start = (CUdeviceptr)reserve_addresses(size);
    return CUDA_SUCCESS;
}

// The handle is the size, a whole number of pages, plus the device.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
    enter_context();
    *handle = size + properties->location.id;
    return charge(properties->location.id, size);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    int device = handle % MAX_CARDS;
    return charge(device, -(int64_t)(handle - device));
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    count(BYTES_MAPPED, size);
    map_memory((char*)start, size, PRIVATE);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    unmap_memory((char*)start, size);
    return CUDA_SUCCESS;
}
