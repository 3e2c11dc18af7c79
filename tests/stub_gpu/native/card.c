// Memory and counts, shared by all processes that name the same STUB_GPU_STATE file.
#include "card.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ADDRESSES_PER_DEVICE (1ull << 42)
#define CONTEXT_BYTES (600 * MIB)
#define MAX_PROCESSES 4096
#define MAX_BLOCKS (1 << 16)

typedef struct {
    int pid;
    int64_t used[MAX_CARDS];
    int64_t counts[COUNTERS];
} Process;

typedef struct {
    int64_t peak;
    Process processes[MAX_PROCESSES];
} Machine;

__thread int current_device;
__thread bool has_context;

static Machine* machine;
static Process* self;
static int devices, cards[MAX_CARDS], active_contexts[MAX_CARDS];
static char* addresses;
static size_t addresses_taken[MAX_CARDS];
static Block blocks[MAX_BLOCKS];
static int block_count;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

long setting(const char* name) {
    const char* value = getenv(name);
    if (!value) {
        fprintf(stderr, "stub GPU: %s is not set.\n", name);
        abort();
    }
    return atol(value);
}

static void find_visible_cards(void) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) {
        for (; devices < setting("STUB_GPU_CARDS"); devices++) {
            cards[devices] = devices;
        }
        return;
    }
    char* entries = strdup(visible);
    for (char* entry = strtok(entries, ","); entry; entry = strtok(NULL, ",")) {
        bool is_uuid = strncmp(entry, "GPU-", 4) == 0;
        cards[devices++] = atoi(is_uuid ? entry + 4 : entry);
    }
    free(entries);
}

static void join_machine(void) {
    int file = open(getenv("STUB_GPU_STATE"), O_RDWR);
    if (file < 0 || ftruncate(file, sizeof(Machine))) {
        perror("stub GPU: STUB_GPU_STATE");
        abort();
    }
    machine = mmap(NULL, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    self = machine->processes;
    while (!__sync_bool_compare_and_swap(&self->pid, 0, getpid())) {
        self++;
    }
}

static void set_up(void) {
    find_visible_cards();
    join_machine();
    size_t size = (MAX_CARDS + 1) * ADDRESSES_PER_DEVICE;
    char* start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    addresses = (char*)(((uintptr_t)start + 1024 * MIB) & ~(1024 * MIB - 1));
}

// On first use, because a process may choose its devices after it has started.
static void ensure_set_up(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
}

int device_count(void) {
    ensure_set_up();
    return devices;
}

int card_of(int device) {
    ensure_set_up();
    return cards[device];
}

size_t card_size(void) {
    return setting("STUB_GPU_MIB") * MIB;
}

int64_t unused_bytes(int card) {
    ensure_set_up();
    int64_t unused = card_size();
    for (Process* process = machine->processes; process->pid; process++) {
        if (process->used[card] && kill(process->pid, 0) == 0) {
            unused -= process->used[card];
        }
    }
    return unused;
}

void enter_context(void) {
    ensure_set_up();
    has_context = true;
    if (!__sync_lock_test_and_set(&active_contexts[current_device], 1)) {
        __sync_fetch_and_add(&self->used[cards[current_device]], CONTEXT_BYTES);
    }
}

bool context_is_active(int device) {
    return active_contexts[device];
}

void count(Counter counter, int64_t amount) {
    ensure_set_up();
    __sync_fetch_and_add(&self->counts[counter], amount);
}

int64_t stub_gpu_count(Counter counter, bool of_all_processes) {
    ensure_set_up();
    int64_t total = 0;
    for (Process* process = machine->processes; process->pid; process++) {
        if (of_all_processes || process == self) {
            total += process->counts[counter];
        }
    }
    return total;
}

// The most that any one card has held since the last call.
int64_t stub_gpu_take_peak(void) {
    ensure_set_up();
    return __sync_lock_test_and_set(&machine->peak, 0);
}

void* new_handle(void) {
    static intptr_t last = 0x1000;
    return (void*)__sync_add_and_fetch(&last, 16);
}

void* own_symbol(const char* name) {
    Dl_info library;
    dladdr(own_symbol, &library);
    return dlsym(dlopen(library.dli_fname, RTLD_NOW), name);
}

int charge(int device, int64_t size) {
    if (size > 0) {
        int64_t left = unused_bytes(card_of(device)) - size;
        if (left < 0) {
            return OUT_OF_MEMORY;
        }
        int64_t held = card_size() - left;
        machine->peak = held > machine->peak ? held : machine->peak;
    }
    __sync_fetch_and_add(&self->used[card_of(device)], size);
    return OK;
}

size_t whole_pages(size_t size) {
    return (size + PAGE - 1) & ~(PAGE - 1);
}

// Addresses are never used again, and a page after each range stays unmapped, so a stray pointer faults.
char* reserve_addresses(size_t size) {
    ensure_set_up();
    size_t offset = __sync_fetch_and_add(&addresses_taken[current_device], whole_pages(size) + PAGE);
    return addresses + current_device * ADDRESSES_PER_DEVICE + offset;
}

static void remap(char* start, size_t size, int protection, int file) {
    int sharing = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    if (mmap(start, size, protection, MAP_FIXED | MAP_NORESERVE | sharing, file, 0) != start) {
        perror("stub GPU: mmap");
        abort();
    }
}

void map_memory(char* start, size_t size, int file) {
    remap(start, size, PROT_READ | PROT_WRITE, file);
}

void unmap_memory(char* start, size_t size) {
    remap(start, size, PROT_NONE, PRIVATE);
}

int allocate(void** start, size_t size, int file) {
    size = whole_pages(size);
    if (charge(current_device, size) != OK) {
        return OUT_OF_MEMORY;
    }
    *start = reserve_addresses(size);
    map_memory(*start, size, file);
    add_block(*start, size, file);
    return OK;
}

int release(void* start, bool charged) {
    if (!start) {
        return OK;
    }
    Block* block = find_block(start);
    if (!block) {
        return INVALID_VALUE;
    }
    unmap_memory(start, block->size);
    if (charged) {
        charge(device_holding(start), -(int64_t)block->size);
    }
    if (block->file >= 0) {
        close(block->file);
    }
    block->size = 0;
    return OK;
}

int device_holding(const void* address) {
    ensure_set_up();
    size_t place = ((uintptr_t)address - (uintptr_t)addresses) / ADDRESSES_PER_DEVICE;
    return place < MAX_CARDS ? (int)place : -1;
}

void add_block(char* start, size_t size, int file) {
    pthread_mutex_lock(&blocks_lock);
    int place = 0;
    while (place < block_count && blocks[place].size) {
        place++;
    }
    if (place == MAX_BLOCKS) {
        abort();
    }
    blocks[place] = (Block){start, size, file};
    block_count += place == block_count;
    pthread_mutex_unlock(&blocks_lock);
}

Block* find_block(const void* address) {
    for (Block* block = blocks; block < blocks + block_count; block++) {
        if ((uintptr_t)address - (uintptr_t)block->start < block->size) {
            return block;
        }
    }
    return NULL;
}

// With real numbers, a kernel that would do nothing ends the process, so that no result can rest on one.
int stub_gpu_launch(const char* function) {
    static int computing = -1;
    if (computing < 0) {
        computing = setting("STUB_GPU_COMPUTE");
    }
    if (computing) {
        fprintf(stderr, "stub GPU: %s would compute nothing. This kernel needs a stand-in.\n", function);
        abort();
    }
    count(LAUNCHES, 1);
    return OK;
}
