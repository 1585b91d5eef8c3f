// A stand-in for libcuda. Memory is the host's, and a launch only calls `on_launch`. It is strict about contexts.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, INVALID_HANDLE = 400 };
typedef struct { unsigned grid[3], block[3], shared_bytes; void *stream, *attributes; unsigned attribute_count; } Config;
typedef struct { long context; int dynamic_bytes; } Function;

void (*on_launch)(const Config *, void **parameters);
void (*on_order)(void *first, void *then);
int unloads;
static __thread long contexts[16];  // a stack of device numbers plus one
static __thread int top;
#define IN_CONTEXT if (!contexts[top]) return INVALID_CONTEXT

int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long flags, int *status) {
    Dl_info self;
    dladdr(&on_launch, &self);
    *found = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    if (status) *status = !*found;
    return OK;
}

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : OK; }
int cuGetExportTable(const void **table, const void *id) { return INVALID_VALUE; }  // NVRTC asks, for its cache
int cuDriverGetVersion(int *version) { return *version = 13000, OK; }
int cuDeviceGetCount(int *count) { return *count = 2, OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Stub %d", device), OK; }
int cuDeviceTotalMem(size_t *bytes, int device) { return *bytes = 1ul << 40, OK; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    static const int values[] = {[1] = 1024, [5] = 0x7fffffff, [16] = 132, [75] = 9, [76] = 0, [97] = 232448};
    return attribute > 97 ? INVALID_VALUE : (*value = values[attribute], OK);
}

int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = device + 1, OK; }
int cuCtxGetCurrent(long *context) { return *context = contexts[top], OK; }
int cuCtxSetCurrent(long context) { return contexts[top] = context, OK; }
int cuCtxPushCurrent(long context) { return contexts[++top] = context, OK; }
int cuCtxPopCurrent(long *context) { return top ? *context = contexts[top--], OK : INVALID_CONTEXT; }
int cuCtxSynchronize(void) { IN_CONTEXT; return OK; }
int cuStreamSynchronize(void *stream) { IN_CONTEXT; return OK; }

int cuMemAlloc(void **at, size_t size) { IN_CONTEXT; return size >> 32 ? OUT_OF_MEMORY : (*at = aligned_alloc(256, size), OK); }
int cuMemFree(void *at) { IN_CONTEXT; return free(at), OK; }
int cuMemcpyHtoDAsync(void *to, void *from, size_t size, void *stream) { IN_CONTEXT; return memcpy(to, from, size), OK; }
int cuMemcpyDtoHAsync(void *to, void *from, size_t size, void *stream) { IN_CONTEXT; return memcpy(to, from, size), OK; }
int cuMemcpyDtoDAsync(void *to, void *from, size_t size, void *stream) { IN_CONTEXT; return memcpy(to, from, size), OK; }
int cuMemsetD8Async(void *at, unsigned char value, size_t size, void *stream) { IN_CONTEXT; return memset(at, value, size), OK; }

int cuEventCreate(void ***event, unsigned flags) { IN_CONTEXT; return *event = malloc(sizeof **event), OK; }
int cuEventRecord(void **event, void *stream) { IN_CONTEXT; return *event = stream, OK; }
int cuEventElapsedTime(float *milliseconds, void *start, void *stop) { return *milliseconds = 250, OK; }
int cuEventDestroy(void *event) { return free(event), OK; }

int cuStreamWaitEvent(void *stream, void **event, unsigned flags) {
    IN_CONTEXT;
    if (on_order) on_order(*event, stream);
    return OK;
}

int cuModuleLoadData(long *module, const char *image) {
    IN_CONTEXT;
    return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : (*module = contexts[top], OK);
}

int cuModuleUnload(long module) { IN_CONTEXT; return unloads++, OK; }

int cuModuleGetFunction(Function **function, long module, const char *name) {
    *function = malloc(sizeof **function);
    return **function = (Function){module, 0}, OK;
}

int cuFuncSetAttribute(Function *function, int attribute, int value) {
    return attribute == 8 ? function->dynamic_bytes = value, OK : INVALID_VALUE;
}

// A graph only counts the launches that were captured, and adds them to `replayed` when it runs.
static long captured;
int replayed;
int cuStreamCreate(long *stream, unsigned flags) { IN_CONTEXT; return *stream = 99, OK; }
int cuStreamDestroy(long stream) { return OK; }
int cuStreamBeginCapture(long stream, int mode) { return captured = 0, stream ? OK : INVALID_VALUE; }
int cuStreamEndCapture(long stream, long *graph) { return *graph = captured, OK; }
int cuGraphInstantiate(long *ready, long graph, unsigned long long flags) { return *ready = graph, OK; }
int cuGraphInstantiateWithFlags(long *ready, long graph, unsigned long long flags) { return *ready = graph, OK; }
int cuGraphDestroy(long graph) { return OK; }
int cuGraphExecDestroy(long ready) { return OK; }
int cuGraphLaunch(long ready, void *stream) { IN_CONTEXT; return replayed += ready, OK; }

int cuLaunchKernelEx(const Config *config, Function *function, void **parameters, void **extra) {
    IN_CONTEXT;
    if (function->context != contexts[top]) return INVALID_HANDLE;
    if (extra || config->attribute_count || config->shared_bytes > function->dynamic_bytes) return INVALID_VALUE;
    captured += config->stream == (void *)99;
    if (on_launch) on_launch(config, parameters);
    return OK;
}
