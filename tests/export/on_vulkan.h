// A device with no optional feature unless a macro asks, and buffers in mapped memory.
typedef VkBuffer Buffer;

static VkInstance instance;
static VkPhysicalDevice adapter;
static VkDevice device;
static struct { VkBuffer buffer; VkDeviceMemory memory; void* data; } held[64];
static int count;

static kernels_status start(kernels_module** module) {
    VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_1};
    VkInstanceCreateInfo about = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
    if (vkCreateInstance(&about, NULL, &instance) || vkEnumeratePhysicalDevices(instance, &(uint32_t){1}, &adapter) < 0) abort();
    VkDeviceQueueCreateInfo queues = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, NULL, 0, 0, 1, &(float){1}};
    VkDeviceCreateInfo wanted = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, .queueCreateInfoCount = 1, .pQueueCreateInfos = &queues};
#ifdef TKC_PIPELINE_ROBUSTNESS
    wanted.pNext = &(VkPhysicalDevicePipelineRobustnessFeaturesEXT){VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_ROBUSTNESS_FEATURES_EXT, NULL, VK_TRUE};
    wanted.ppEnabledExtensionNames = &(const char*){VK_EXT_PIPELINE_ROBUSTNESS_EXTENSION_NAME}, wanted.enabledExtensionCount = 1;
#endif
    if (vkCreateDevice(adapter, &wanted, NULL, &device)) abort();
    VkQueue queue;
    vkGetDeviceQueue(device, 0, 0, &queue);
    return kernels_create(module, adapter, device, 0, queue);
}

static Buffer upload(const void* data, size_t bytes) {
    if (!bytes) return VK_NULL_HANDLE;
    VkBufferCreateInfo about = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = (bytes + 3) / 4 * 4};
    about.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
    VkMemoryRequirements needs;
    VkPhysicalDeviceMemoryProperties offered;
    if (count == 64 || vkCreateBuffer(device, &about, NULL, &held[count].buffer)) abort();
    vkGetBufferMemoryRequirements(device, held[count].buffer, &needs);
    vkGetPhysicalDeviceMemoryProperties(adapter, &offered);
    uint32_t type = 0;
    while (!(needs.memoryTypeBits >> type & 1 && offered.memoryTypes[type].propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT)) ++type;
    VkMemoryAllocateInfo memory = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, NULL, needs.size, type};
    if (vkAllocateMemory(device, &memory, NULL, &held[count].memory)) abort();
    vkBindBufferMemory(device, held[count].buffer, held[count].memory, 0);
    vkMapMemory(device, held[count].memory, 0, VK_WHOLE_SIZE, 0, &held[count].data);
    memcpy(held[count].data, data, bytes);
    return held[count++].buffer;
}

static void download(Buffer buffer, void* data, size_t bytes) {
    for (int n = 0; n < count; ++n) if (held[n].buffer == buffer) memcpy(data, held[n].data, bytes);
}

static void stop(void) {
    while (count--) vkDestroyBuffer(device, held[count].buffer, NULL), vkFreeMemory(device, held[count].memory, NULL);
    vkDestroyDevice(device, NULL);  // at which the validation layer reports what the export has left behind
    vkDestroyInstance(instance, NULL);
}
