// Fails each function named on the command line in turn. A failure leaves rubbish in its result, as Vulkan allows.
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "on_vulkan.h"

static const char* failing;

#define CREATE(name, device, info, allocator, made) \
    (strcmp(failing, #name) ? name(device, info, allocator, made) : (memset(made, 0xab, sizeof *made), VK_ERROR_OUT_OF_HOST_MEMORY))
#define vkCreateBuffer(...) CREATE(vkCreateBuffer, __VA_ARGS__)
#define vkCreateCommandPool(...) CREATE(vkCreateCommandPool, __VA_ARGS__)
#define vkCreateDescriptorPool(...) CREATE(vkCreateDescriptorPool, __VA_ARGS__)
#define vkCreateDescriptorSetLayout(...) CREATE(vkCreateDescriptorSetLayout, __VA_ARGS__)
#define vkCreateFence(...) CREATE(vkCreateFence, __VA_ARGS__)
#define vkCreatePipelineLayout(...) CREATE(vkCreatePipelineLayout, __VA_ARGS__)
#define vkAllocateMemory(...) CREATE(vkAllocateMemory, __VA_ARGS__)

#include "kernels.c"

int main(int argc, char** argv) {
    for (int n = 1; n < argc; ++n) {
        kernels_module* module;
        failing = argv[n];
        if (start(&module) == KERNELS_DEVICE_ERROR) puts(kernels_message(module));
        kernels_destroy(module);
        count = 0;
        stop();
    }
    return 0;
}
