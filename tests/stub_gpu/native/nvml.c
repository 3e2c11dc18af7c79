// The calls of NVML that need an answer. It sees all of the machine's cards.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "card.h"

#define FIRST_HANDLE 16  // a card's handle is this plus its number

typedef struct {
    uint64_t total, unused, used;
} MemoryInfo;

int nvmlDeviceGetCount_v2(unsigned* cards) {
    *cards = setting("STUB_GPU_CARDS");
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned card, intptr_t* handle) {
    *handle = FIRST_HANDLE + card;
    return OK;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, intptr_t* handle) {
    return nvmlDeviceGetHandleByIndex_v2(atoi(uuid + strlen("GPU-")), handle);
}

int nvmlDeviceGetIndex(intptr_t handle, unsigned* card) {
    *card = handle - FIRST_HANDLE;
    return OK;
}

int nvmlDeviceGetUUID(intptr_t handle, char* uuid) {
    sprintf(uuid, "GPU-%08d", (int)handle - FIRST_HANDLE);
    return OK;
}

int nvmlDeviceGetName(intptr_t handle, char* name) {
    strcpy(name, CARD_NAME);
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(intptr_t handle, int* major, int* minor) {
    *major = 9;
    *minor = 0;
    return OK;
}

int nvmlDeviceGetMemoryInfo(intptr_t handle, MemoryInfo* memory) {
    memory->total = card_size();
    memory->unused = unused_bytes(handle - FIRST_HANDLE);
    memory->used = memory->total - memory->unused;
    return OK;
}
