// A stand-in for libamdhip64 that runs kernels on the host, one block at a time and with a fibre for each thread.
//
// It is hostile where hardware is forgiving. New device memory and each block's shared memory hold rubbish. A thread
// runs until it has to wait, in rising order in one block and falling order in the next, so a missing barrier shows.
// A barrier or shuffle that some threads never reach, and a write just outside a buffer, fail the next wait.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "shim.h"

namespace {

enum Status {
    success = 0, invalid_value = 1, out_of_memory = 2, invalid_configuration = 9, invalid_device = 101,
    invalid_image = 200, not_found = 500, illegal_address = 700, launch_failure = 719,
};

struct Model { const char *arch; unsigned wave; };
constexpr Model models[] = {{"gfx1100", 32}, {"gfx1201", 32}, {"gfx90a:sramecc+:xnack-", 64}, {"gfx942", 64}};
constexpr size_t total_bytes = size_t(4) << 30, margin = 256, stack_bytes = 1 << 20, lane_bytes = 128;
constexpr unsigned max_threads = 1024;
constexpr int rubbish = 0xFF;  // NaN as any float

struct Module { void *library; int device; };
struct Function { shim_entry *entry; int device; };
struct Gate { unsigned waiting = 0, size = 0, generation = 0; };
struct Fibre { void *stack; Gate *gate; unsigned generation; bool done; };

thread_local int device = 0;
std::mutex mutex;
std::map<char *, size_t> buffers;
size_t used_bytes = 0;
Status pending = success;

Fibre fibres[max_threads];
Gate block_gate, wave_gates[max_threads];
char lanes[max_threads][lane_bytes];
void *scheduler_stack, **arguments;
shim_entry *entry;
unsigned wave, blocks_run = 0;

extern "C" void switch_stack(void **from, void *to);
asm(R"(
    .text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

void pass(Gate &gate) {
    Fibre &fibre = fibres[entry->state->thread.x];
    fibre.gate = &gate, fibre.generation = gate.generation;
    if (++gate.waiting == gate.size) gate.waiting = 0, gate.generation++;
    switch_stack(&fibre.stack, scheduler_stack);
}

void barrier() { pass(block_gate); }

void exchange(const void *mine, void *all, unsigned size) {
    unsigned thread = entry->state->thread.x, first = thread / wave * wave;
    Gate &gate = wave_gates[thread / wave];
    memcpy(lanes[thread], mine, size);
    pass(gate);
    memset(all, rubbish, wave * size);
    for (unsigned lane = 0; lane < gate.size; lane++) memcpy((char *)all + lane * size, lanes[first + lane], size);
    pass(gate);
}

void fibre_main() {
    entry->run(arguments);
    Fibre &fibre = fibres[entry->state->thread.x];
    fibre.done = true;
    switch_stack(&fibre.stack, scheduler_stack);
}

bool run_block(unsigned threads) {
    static char *stacks = (char *)mmap(nullptr, max_threads * stack_bytes, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (entry->shared_start) memset(entry->shared_start, rubbish, entry->shared_stop - entry->shared_start);
    block_gate = {0, threads};
    for (unsigned thread = 0; thread < threads; thread++) {
        void **top = (void **)(stacks + (thread + 1) * stack_bytes - thread % 64 * 64);  // spread over the cache
        top[-2] = (void *)fibre_main;
        fibres[thread] = {top - 8, nullptr, 0, false};
        if (thread % wave == 0) wave_gates[thread / wave] = {0, std::min(wave, threads - thread)};
    }
    bool falling = blocks_run++ % 2;
    for (unsigned left = threads; left;) {
        bool moved = false;
        for (unsigned n = 0; n < threads; n++) {
            unsigned thread = falling ? threads - 1 - n : n;
            Fibre &fibre = fibres[thread];
            if (fibre.done || (fibre.gate && fibre.gate->generation == fibre.generation)) continue;
            entry->state->thread = {thread, 0, 0};
            switch_stack(&scheduler_stack, fibre.stack);
            moved = true, left -= fibre.done;
        }
        if (!moved) return false;
    }
    return true;
}

bool inside(const void *address, size_t size) {
    auto next = buffers.upper_bound((char *)address);
    return next != buffers.begin() && (--next, (char *)address + size <= next->first + next->second);
}

Status wait() {
    std::lock_guard guard(mutex);
    for (auto [start, size] : buffers)
        for (char *zone : {start - margin, start + size})
            if (std::count(zone, zone + margin, char(rubbish)) != margin) {
                memset(zone, rubbish, margin);
                pending = illegal_address;
            }
    Status status = pending;
    pending = success;
    return status;
}

Status copy(void *to, const void *from, size_t size, bool to_device, bool from_device) {
    std::lock_guard guard(mutex);
    if ((to_device && !inside(to, size)) || (from_device && !inside(from, size))) return invalid_value;
    memmove(to, from, size);
    return success;
}

template <class T> void put(char *structure, size_t offset, T value) { memcpy(structure + offset, &value, sizeof value); }

}  // namespace

extern "C" {

Status hipGetDeviceCount(int *count) { return *count = std::size(models), success; }
Status hipGetDevice(int *current) { return *current = device, success; }
Status hipSetDevice(int wanted) { return unsigned(wanted) < std::size(models) ? device = wanted, success : invalid_device; }
Status hipRuntimeGetVersion(int *version) { return *version = 0, success; }
Status hipGetLastError() { return success; }

Status hipGetDevicePropertiesR0600(char *properties, int which) {  // the offsets are those of hipDeviceProp_t
    memset(properties, 0, 1472);
    sprintf(properties, "host shim as %s", models[which].arch);
    put(properties, 288, total_bytes);
    put(properties, 296, size_t(65536));  // sharedMemPerBlock
    put(properties, 308, models[which].wave);
    put(properties, 320, max_threads);
    put(properties, 388, 4);  // multiProcessorCount
    strcpy(properties + 1160, models[which].arch);
    return success;
}

Status hipMalloc(char **address, size_t size) {
    std::lock_guard guard(mutex);
    if (size > total_bytes - used_bytes) return out_of_memory;
    char *start = (char *)aligned_alloc(256, (size + 255) / 256 * 256 + 2 * margin) + margin;
    memset(start - margin, rubbish, std::min(size, size_t(64) << 20) + margin);
    memset(start + size, rubbish, margin);
    buffers[*address = start] = size, used_bytes += size;
    return success;
}

Status hipFree(char *address) {
    std::lock_guard guard(mutex);
    auto found = buffers.find(address);
    if (found == buffers.end()) return invalid_value;
    used_bytes -= found->second, buffers.erase(found), free(address - margin);
    return success;
}

Status hipMemcpyHtoDAsync(void *to, void *from, size_t size, void *) { return copy(to, from, size, true, false); }
Status hipMemcpyDtoHAsync(void *to, void *from, size_t size, void *) { return copy(to, from, size, false, true); }
Status hipMemcpyDtoDAsync(void *to, void *from, size_t size, void *) { return copy(to, from, size, true, true); }

Status hipMemsetD8Async(void *address, unsigned char value, size_t size, void *) {
    std::lock_guard guard(mutex);
    return inside(address, size) ? memset(address, value, size), success : invalid_value;
}

Status hipDeviceSynchronize() { return wait(); }
Status hipStreamSynchronize(void *) { return wait(); }
Status hipStreamWaitEvent(void *, void *, unsigned) { return success; }

using Event = std::chrono::steady_clock::time_point;
Status hipEventCreateWithFlags(Event **event, unsigned) { return *event = new Event, success; }
Status hipEventRecord(Event *event, void *) { return *event = std::chrono::steady_clock::now(), success; }
Status hipEventDestroy(Event *event) { return delete event, success; }

Status hipEventElapsedTime(float *milliseconds, Event *start, Event *stop) {
    return *milliseconds = std::chrono::duration<float, std::milli>(*stop - *start).count(), success;
}

// For the model of NVIDIA's copy engine, which takes 16-bit elements into swizzled lines of 128 bytes.
Status cuTensorMapEncodeTiled(shim_tensor_map *map, int type, unsigned rank, char *address, const size_t *extents,
                              const size_t *strides, const unsigned *box, const unsigned *steps, int interleave,
                              int swizzle, int, int fill) {
    if (size_t(map) % 64 || size_t(address) % 16 || rank > 5 || type != 1 || interleave || swizzle != 3 || fill || box[0] != 64)
        return invalid_value;
    *map = {address, rank};
    for (unsigned n = 0; n < rank; n++) {
        if (!extents[n] || box[n] > 256 || steps[n] != 1 || (n && strides[n - 1] % 16)) return invalid_value;
        map->extents[n] = extents[n], map->box[n] = box[n], map->strides[n] = n ? strides[n - 1] : 2;
    }
    std::lock_guard guard(mutex);
    return inside(address, extents[rank - 1] * map->strides[rank - 1]) ? success : invalid_value;
}

// An image is the path of a shared library, ended by a zero.
Status hipModuleLoadData(Module **module, const char *image) {
    void *library = dlopen(image, RTLD_NOW);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), invalid_image;
    return *module = new Module{library, device}, success;
}

Status hipModuleUnload(Module *module) { return dlclose(module->library), delete module, success; }

Status hipModuleGetFunction(Function **function, Module *module, const char *name) {
    void *found = dlsym(module->library, (std::string(name) + "_entry").c_str());
    return found ? *function = new Function{(shim_entry *)found, module->device}, success : not_found;
}

Status hipModuleLaunchKernel(Function *function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                             unsigned threads, unsigned threads_y, unsigned threads_z, unsigned dynamic_shared_bytes,
                             void *, void **parameters, void **extra) {
    std::lock_guard guard(mutex);
    if (function->device != device) return invalid_device;
    if (extra || dynamic_shared_bytes || blocks_z != 1 || threads_y != 1 || threads_z != 1) return invalid_value;
    if (!blocks_x || !blocks_y || !threads || threads > max_threads || size_t(blocks_x) * threads >> 32)
        return invalid_configuration;
    entry = function->entry, arguments = parameters, wave = models[device].wave;
    *entry->state = {{}, {}, {threads, 1, 1}, {blocks_x, blocks_y, 1}, barrier, exchange};
    for (unsigned y = 0; y < blocks_y; y++)
        for (unsigned x = 0; x < blocks_x; x++) {
            entry->state->block = {x, y, 0};
            if (!run_block(threads)) return pending = launch_failure, success;
        }
    return success;
}

}  // extern "C"
