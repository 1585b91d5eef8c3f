// As much of libcuda as an export uses, over the stand-in for libamdhip64. A graph must be one chain of nodes.
#include <cuda.h>
extern "C" {
#include <hip/hip_runtime_api.h>
}

#include <functional>
#include <string>
#include <vector>

#include "shim.h"

using Work = std::function<CUresult()>;
struct CUgraph_st : std::vector<Work> {};
struct CUgraphExec_st : std::vector<Work> {};

static CUresult append(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, Work work) {
    if ((count ? size_t(*after) : 0) != graph->size()) return CUDA_ERROR_INVALID_VALUE;
    graph->push_back(work);
    return *node = CUgraphNode(graph->size()), CUDA_SUCCESS;
}

extern "C" {

int capturing, replayed, graphs;  // for the test

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return CUresult(hipModuleLoadData((hipModule_t *)module, image)); }
CUresult cuModuleUnload(CUmodule module) { return CUresult(hipModuleUnload(hipModule_t(module))); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = nullptr, CUDA_SUCCESS; }
CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) { return CUresult(hipMalloc((void **)address, bytes)); }
CUresult cuMemFree(CUdeviceptr address) { return CUresult(hipFree((void *)address)); }
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream) { return CUresult(hipMemsetD8Async((void *)to, value, bytes, 0)); }
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream) { return CUresult(hipMemcpyDtoHAsync(to, (void *)from, bytes, 0)); }
CUresult cuStreamSynchronize(CUstream) { return CUresult(hipStreamSynchronize(0)); }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus *status) { return *status = CUstreamCaptureStatus(capturing), CUDA_SUCCESS; }
CUresult cuGraphCreate(CUgraph *graph, unsigned) { return graphs++, *graph = new CUgraph_st, CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { return graphs--, delete graph, CUDA_SUCCESS; }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *ready, CUgraph graph, unsigned long long) { return graphs++, *ready = new CUgraphExec_st{*graph}, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec ready) { return graphs--, delete ready, CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return CUresult(hipModuleGetFunction((hipFunction_t *)function, hipModule_t(module), name));
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
                        unsigned, CUstream, void **arguments, void **extra) {
    return CUresult(hipModuleLaunchKernel(hipFunction_t(function), x, y, z, threads, 1, 1, 0, 0, arguments, extra));
}

CUresult cuGraphAddMemsetNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                              const CUDA_MEMSET_NODE_PARAMS *given, CUcontext) {
    return append(node, graph, after, count, [p = *given] { return cuMemsetD8Async(p.dst, p.value, p.width * p.height * p.elementSize, 0); });
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *given) {
    std::vector<std::string> values;
    for (auto size = (*(shim_entry **)given->func)->sizes; *size; size++) values.emplace_back((char *)given->kernelParams[values.size()], *size);
    return append(node, graph, after, count, [values, p = *given]() mutable {
        std::vector<void *> arguments;
        for (auto &value : values) arguments.push_back(value.data());
        return cuLaunchKernel(p.func, p.gridDimX, p.gridDimY, p.gridDimZ, p.blockDimX, 1, 1, 0, 0, arguments.data(), nullptr);
    });
}

CUresult cuGraphLaunch(CUgraphExec ready, CUstream) {
    replayed++;
    for (auto &work : *ready)
        if (const CUresult status = work()) return status;
    return CUDA_SUCCESS;
}

}  // extern "C"
