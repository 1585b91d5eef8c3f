typedef cl_mem Buffer;

static cl_context context;
static cl_command_queue queue;

static kernels_status start(kernels_module** module) {
    cl_platform_id platform;
    cl_device_id device;
    if (clGetPlatformIDs(1, &platform, NULL) || clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL)) abort();
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, device, 0, NULL);
    return kernels_create(module, queue);
}

static Buffer upload(const void* data, size_t bytes) {
    return bytes ? clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, bytes, (void*)data, NULL) : NULL;
}

static void download(Buffer buffer, void* data, size_t bytes) {
    clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, bytes, data, 0, NULL, NULL);
}

static void stop(void) {
    clReleaseCommandQueue(queue);
    clReleaseContext(context);
}
