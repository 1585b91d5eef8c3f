// What a kernel built for the host and the stand-in for libamdhip64 know of each other.
#pragma once

struct shim_index { unsigned x, y, z; };

struct shim_state {
    shim_index thread, block, threads, blocks;
    void (*barrier)();
    // Waits for the whole wave, and gives each lane's `size` bytes to all of them, in order of lane.
    void (*exchange)(const void *mine, void *all, unsigned size);
};

// What the stand-in's cuTensorMapEncodeTiled writes. The fastest axis is first.
struct shim_tensor_map { char *address; unsigned rank, extents[5], box[5]; unsigned long long strides[5]; };

// A module exports one of these for each kernel, as NAME_entry.
struct shim_entry {
    void (*run)(void **arguments);
    shim_state *state;
    char *shared_start, *shared_stop;
    const unsigned *sizes;  // of the parameters, and then a zero
};
