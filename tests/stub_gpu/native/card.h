// The cards behind the stub's runtime, driver and NVML. Their memory is the host's.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MIB (1ull << 20)
#define PAGE (2 * MIB)  // the unit in which a card gives out memory
#define MAX_CARDS 8
#define CARD_NAME "NVIDIA H100 80GB HBM3"
#define CUDA_13 13000

// CUDA's own status codes.
enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_CONTEXT = 201 };

// In the order of `Counts` in counts.py.
typedef enum { LAUNCHES, SYNCS, BYTES_TO_CARD, BYTES_TO_HOST, BYTES_PINNED, BYTES_MAPPED, COUNTERS } Counter;

// What stands in `Block.file` for memory that no other process can map.
enum { PRIVATE = -1, PINNED = -2 };

typedef struct {
    char* start;
    size_t size;
    int file;
} Block;

// A device is a place in this process's CUDA_VISIBLE_DEVICES. A card is one of the machine's.
extern __thread int current_device;
extern __thread bool has_context;

long setting(const char* name);
int device_count(void);
int card_of(int device);
size_t card_size(void);
int64_t unused_bytes(int card);
void enter_context(void);
bool context_is_active(int device);
void count(Counter counter, int64_t amount);
void* new_handle(void);
void* own_symbol(const char* name);

// Takes bytes of the card, or with a negative size gives them back.
int charge(int device, int64_t size);
size_t whole_pages(size_t size);
char* reserve_addresses(size_t size);
void map_memory(char* start, size_t size, int file);
void unmap_memory(char* start, size_t size);
int allocate(void** start, size_t size, int file);
int release(void* start, bool charged);

// -1 for the host's memory.
int device_holding(const void* address);
void add_block(char* start, size_t size, int file);
Block* find_block(const void* address);
