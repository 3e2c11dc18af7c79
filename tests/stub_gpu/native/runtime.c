// The calls of CUDA's runtime and of cuBLAS that need an answer. Those that take fewer arguments here ignore the rest.
#include <driver_types.h>
#include <string.h>
#include <sys/mman.h>

#include "card.h"

#define LARGE_FILL (4 * MIB)
#define HOST_PAGE 4096

static __thread bool capturing;

// When counting, a larger copy or fill does nothing, so that a real model's memory takes no RAM.
static bool is_carried_out(size_t size) {
    return !capturing && (size <= MIB || setting("STUB_GPU_COMPUTE"));
}

// Devices

int cudaGetDeviceCount(int* devices) {
    *devices = device_count();
    return OK;
}

int cudaGetDevice(int* device) {
    *device = current_device;
    return OK;
}

int cudaSetDevice(int device) {
    if (device >= device_count()) {
        return INVALID_DEVICE;
    }
    current_device = device;
    enter_context();
    return OK;
}

int cudaDriverGetVersion(int* version) {
    *version = CUDA_13;
    return OK;
}

int cudaRuntimeGetVersion(int* version) {
    return cudaDriverGetVersion(version);
}

int cudaDeviceCanAccessPeer(int* can) {
    *can = false;
    return OK;
}

static const struct cudaDeviceProp H100 = {
    .name = CARD_NAME,
    .major = 9,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .sharedMemPerBlock = 49152,
    .sharedMemPerBlockOptin = 232448,
    .sharedMemPerMultiprocessor = 233472,
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {2147483647, 65535, 65535},
    .l2CacheSize = 50 * MIB,
    .memoryBusWidth = 5120,
    .unifiedAddressing = true,
    .canMapHostMemory = true,
};

int cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
    *properties = H100;
    properties->totalGlobalMem = card_size();
    properties->uuid.bytes[15] = card_of(device);
    return OK;
}

int cudaDeviceGetAttribute(int* value, int attribute) {
    enum { VIRTUAL_MEMORY = 102, FILE_DESCRIPTOR_HANDLES = 103 };  // which only the driver names
    const int values[] = {
        [cudaDevAttrMaxThreadsPerBlock] = H100.maxThreadsPerBlock,
        [cudaDevAttrMaxGridDimX] = H100.maxGridSize[0],
        [cudaDevAttrMaxGridDimY] = H100.maxGridSize[1],
        [cudaDevAttrMaxGridDimZ] = H100.maxGridSize[2],
        [cudaDevAttrMaxSharedMemoryPerBlock] = H100.sharedMemPerBlock,
        [cudaDevAttrWarpSize] = H100.warpSize,
        [cudaDevAttrMaxRegistersPerBlock] = H100.regsPerBlock,
        [cudaDevAttrMaxRegistersPerMultiprocessor] = H100.regsPerMultiprocessor,
        [cudaDevAttrClockRate] = 1980000,
        [cudaDevAttrMemoryClockRate] = 1980000,
        [cudaDevAttrMultiProcessorCount] = H100.multiProcessorCount,
        [cudaDevAttrGlobalMemoryBusWidth] = H100.memoryBusWidth,
        [cudaDevAttrMaxThreadsPerMultiProcessor] = H100.maxThreadsPerMultiProcessor,
        [cudaDevAttrComputeCapabilityMajor] = H100.major,
        [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = H100.sharedMemPerMultiprocessor,
        [cudaDevAttrMaxSharedMemoryPerBlockOptin] = H100.sharedMemPerBlockOptin,
        [cudaDevAttrUnifiedAddressing] = true,
        [VIRTUAL_MEMORY] = true,
        [FILE_DESCRIPTOR_HANDLES] = true,
    };
    *value = (size_t)attribute < sizeof values / sizeof *values ? values[attribute] : 0;
    return OK;
}

const char* cudaGetErrorString(int status) {
    return status == OUT_OF_MEMORY ? "out of memory" : "error";
}

const char* cudaGetErrorName(int status) {
    return cudaGetErrorString(status);
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long flags,
                                     int* missing) {
    *function = own_symbol(name);
    if (missing) {
        *missing = !*function;
    }
    return OK;
}

// Memory

int cudaMalloc(void** start, size_t size) {
    enter_context();
    return allocate(start, size, PRIVATE);
}

int cudaFree(void* start) {
    enter_context();
    return release(start, true);
}

int cudaMemGetInfo(size_t* unused, size_t* total) {
    enter_context();
    *unused = unused_bytes(card_of(current_device));
    *total = card_size();
    return OK;
}

int cudaHostRegister(void* start, size_t size) {
    add_block(start, size, PINNED);
    count(BYTES_PINNED, size);
    return OK;
}

int cudaHostUnregister(void* start) {
    Block* block = find_block(start);
    if (!block || block->file != PINNED || block->start != start) {
        return INVALID_VALUE;
    }
    count(BYTES_PINNED, -(int64_t)block->size);
    block->size = 0;
    return OK;
}

int cudaHostAlloc(void** start, size_t size) {
    size = size ? size : 1;
    *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return cudaHostRegister(*start, size);
}

int cudaFreeHost(void* start) {
    Block* block = find_block(start);
    size_t size = block ? block->size : 0;
    return cudaHostUnregister(start) || munmap(start, size) ? INVALID_VALUE : OK;
}

int cudaHostGetDevicePointer(void** on_device, void* on_host) {
    *on_device = on_host;
    return OK;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, void* address) {
    int device = device_holding(address);
    *attributes = (struct cudaPointerAttributes){
        .type = cudaMemoryTypeDevice, .device = device, .devicePointer = address, .hostPointer = address};
    if (device < 0) {
        attributes->device = current_device;
        attributes->type = find_block(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
    }
    return OK;
}

int cudaMemcpyAsync(void* target, const void* source, size_t size) {
    bool to_card = device_holding(target) >= 0;
    bool from_card = device_holding(source) >= 0;
    if (to_card != from_card) {
        count(to_card ? BYTES_TO_CARD : BYTES_TO_HOST, size);
    }
    if (size && is_carried_out(size)) {
        memmove(target, source, size);
    }
    return OK;
}

int cudaMemcpy(void* target, const void* source, size_t size) {
    return cudaMemcpyAsync(target, source, size);
}

int cudaMemcpy2DAsync(char* target, size_t target_pitch, const char* source, size_t source_pitch, size_t width,
                      size_t height) {
    for (size_t row = 0; row < height; row++) {
        cudaMemcpyAsync(target + row * target_pitch, source + row * source_pitch, width);
    }
    return OK;
}

// Gives the whole pages back, so that an idle KV cache takes no RAM.
static int zero_by_dropping_pages(char* start, size_t size) {
    size_t head = -(uintptr_t)start % HOST_PAGE;
    size_t body = (size - head) / HOST_PAGE * HOST_PAGE;
    memset(start, 0, head);
    memset(start + head + body, 0, size - head - body);
    return madvise(start + head, body, MADV_DONTNEED) ? INVALID_VALUE : OK;
}

int cudaMemsetAsync(char* start, int value, size_t size) {
    if (!capturing && value == 0 && size >= LARGE_FILL && device_holding(start) >= 0) {
        Block* block = find_block(start);
        if (!block || block->file == PRIVATE) {
            return zero_by_dropping_pages(start, size);
        }
    }
    if (is_carried_out(size)) {
        memset(start, value, size);
    }
    return OK;
}

int cudaMemset(void* start, int value, size_t size) {
    return cudaMemsetAsync(start, value, size);
}

// Streams, events and graphs. All work is done by the time that its call returns.

int cudaDeviceSynchronize(void) {
    enter_context();
    count(SYNCS, 1);
    return OK;
}

int cudaStreamSynchronize(void) {
    return cudaDeviceSynchronize();
}

int cudaEventSynchronize(void) {
    return cudaDeviceSynchronize();
}

int cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
    *lowest = 0;
    *highest = -5;
    return OK;
}

int cudaEventElapsedTime(float* milliseconds) {
    *milliseconds = 1;
    return OK;
}

int cudaStreamBeginCapture(void) {
    capturing = true;
    return OK;
}

int cudaStreamEndCapture(void* stream, void** graph) {
    capturing = false;
    *graph = new_handle();
    return OK;
}

int cudaStreamIsCapturing(void* stream, int* status) {
    *status = capturing;
    return OK;
}

int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, const void** graph) {
    if (id) {
        *id = 1;
    }
    if (graph) {
        *graph = &H100;  // any address will do, so long as it stays the same
    }
    return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void* graph, void* nodes, size_t* node_count) {
    *node_count = 1;
    return OK;
}

// What is asked about a kernel before it is launched

int cudaFuncGetAttributes(struct cudaFuncAttributes* attributes) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = H100.maxThreadsPerBlock, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return OK;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) {
    *blocks = 2;
    return OK;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks);
}

int cudaOccupancyMaxActiveClusters(int* clusters) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(clusters);
}

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c, void* d, void* preference,
                                   int wanted, void* results, int* found) {
    memset(results, 0, 96);  // one cublasLtMatmulHeuristicResult_t
    *found = 1;
    return OK;
}
