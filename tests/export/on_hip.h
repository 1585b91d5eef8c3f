typedef hipDeviceptr_t Buffer;

static kernels_status start(kernels_module** module) { return kernels_create(module, NULL); }

static Buffer upload(const void* data, size_t bytes) {
    Buffer buffer = NULL;
    if (bytes && (hipMalloc(&buffer, bytes) || hipMemcpyHtoDAsync(buffer, (void*)data, bytes, NULL))) abort();
    return buffer;
}

static void download(Buffer buffer, void* data, size_t bytes) {
    if (hipMemcpyDtoHAsync(data, buffer, bytes, NULL) || hipStreamSynchronize(NULL)) abort();
}

static void stop(void) {}
