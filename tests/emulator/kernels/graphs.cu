// `graphs NAME 0` runs the sound variant of a case, and `graphs NAME 1` the faulty one.
// The exit code is 1 if a call returns another result than the case expects.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#define EXPECT(actual, expected) expect_equal((long)(actual), (long)(expected), #actual, __LINE__)
#define CHECK(call) EXPECT(call, 0)
#define CASE(name) else if (!strcmp(argv[1], #name))

static void expect_equal(long actual, long expected, const char *text, int line) {
  if (actual == expected) return;
  fprintf(stderr, "line %d: %s is %ld, expected %ld\n", line, text, actual, expected);
  exit(1);
}

__device__ int variable;
__global__ void add(int *values, int addend) { values[threadIdx.x] += addend; }
__global__ void store(int *values, int value) { values[threadIdx.x] = value; }
__global__ void count_down(int *values, cudaGraphConditionalHandle condition) {
  cudaGraphSetConditional(condition, --values[1] > 0);
}

static cudaStream_t origin, other;
static cudaEvent_t event;
static cudaGraph_t graph;
static cudaGraphExec_t exec;
static int *values;

static int read_value(const int *address) {
  int value;
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaMemcpy(&value, address, sizeof value, cudaMemcpyDefault));
  return value;
}

static void begin_capture(cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal) {
  CHECK(cudaStreamBeginCapture(origin, mode));
}

static void order_streams(cudaStream_t earlier, cudaStream_t later) {
  CHECK(cudaEventRecord(event, earlier));
  CHECK(cudaStreamWaitEvent(later, event));
}

static void instantiate_and_launch(int launch_count = 1, int flags = 0) {
  CHECK(cudaGraphInstantiate(&exec, graph, flags));
  while (launch_count--) CHECK(cudaGraphLaunch(exec, origin));
}

static void expect_invalidated_capture() {
  cudaStreamCaptureStatus status;
  CHECK(cudaStreamIsCapturing(origin, &status));
  EXPECT(status, cudaStreamCaptureStatusInvalidated);
  EXPECT(cudaMemsetAsync(values, 1, 4, origin), cudaErrorStreamCaptureInvalidated);
  EXPECT(cudaStreamEndCapture(origin, &graph), cudaErrorStreamCaptureInvalidated);
  EXPECT(graph, nullptr);
  EXPECT(read_value(values), 0);
}

// The result is valid until the next call.
static cudaKernelNodeParams describe_kernel(void (*kernel)(int *, int), int *address, int number) {
  static int *first_argument, second_argument;
  static void *arguments[] = {&first_argument, &second_argument};
  first_argument = address, second_argument = number;
  return {(void *)kernel, dim3(1), dim3(1), 0, arguments};
}

static cudaGraphNode_t add_kernel_node(cudaGraph_t target, cudaGraphNode_t dependency,
                                       void (*kernel)(int *, int), int *address, int number) {
  cudaGraphNode_t node;
  cudaKernelNodeParams parameters = describe_kernel(kernel, address, number);
  CHECK(cudaGraphAddKernelNode(&node, target, &dependency, dependency != nullptr, &parameters));
  return node;
}

static void increment(void *counter) { ++*(int *)counter; }

static cudaMemPool_t create_pool(cudaMemAllocationHandleType handle_type, size_t max_size = 0) {
  cudaMemPoolProps properties = {cudaMemAllocationTypePinned, handle_type,
                                 {cudaMemLocationTypeDevice, 0}, nullptr, max_size};
  cudaMemPool_t pool;
  CHECK(cudaMemPoolCreate(&pool, &properties));
  return pool;
}

static uint64_t get_pool_attribute(cudaMemPool_t pool, cudaMemPoolAttr attribute) {
  uint64_t value;
  CHECK(cudaMemPoolGetAttribute(pool, attribute, &value));
  return value;
}

// Runs a kernel that faults if `is_faulty`.
static void store_on_current_device(int *address, bool is_faulty) {
  store<<<1, 2>>>(address, 7);
  EXPECT(cudaDeviceSynchronize(), is_faulty ? cudaErrorIllegalAddress : cudaSuccess);
}

int main(int, char **argv) {
  const bool is_faulty = atoi(argv[2]);
  cudaGraphNode_t first, second, nodes[4];
  size_t count = 4;
  int *allocation;
  CHECK(cudaStreamCreate(&origin));
  CHECK(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
  CHECK(cudaEventCreate(&event));
  CHECK(cudaGraphCreate(&graph, 0));
  CHECK(cudaMalloc(&values, 256));
  CHECK(cudaMemset(values, 0, 256));
  CHECK(cudaDeviceSynchronize());
  if (false) {
  }

  CASE(every_node_type) {
    int call_count = 0, result = 0;
    cudaGraph_t child;
    CHECK(cudaGraphCreate(&child, 0));
    add_kernel_node(child, nullptr, add, values, 5);
    cudaMemsetParams fill = {values, 0, 100, 4, 64, 1};
    cudaHostNodeParams host = {increment, &call_count};
    CHECK(cudaGraphAddMemsetNode(&first, graph, nullptr, 0, &fill));
    CHECK(cudaGraphAddChildGraphNode(&second, graph, &first, 1, child));
    CHECK(cudaGraphDestroy(child));
    CHECK(cudaGraphAddEmptyNode(&first, graph, &second, 1));
    CHECK(cudaGraphAddMemcpyNodeToSymbol(&second, graph, &first, 1, variable, values, 4, 0,
                                         cudaMemcpyDeviceToDevice));
    CHECK(cudaGraphAddMemcpyNodeFromSymbol(&first, graph, &second, 1, &result, variable, 4, 0,
                                           cudaMemcpyDeviceToHost));
    CHECK(cudaGraphAddHostNode(&second, graph, &first, 1, &host));
    CHECK(cudaGraphAddEventRecordNode(&first, graph, &second, 1, event));
    EXPECT(result + call_count, 0);
    instantiate_and_launch(2);
    CHECK(cudaEventSynchronize(event));
    EXPECT(result, 105);
    EXPECT(call_count, 2);
  }
  CASE(queries_and_clones) {
    first = add_kernel_node(graph, nullptr, add, values, 1);
    second = add_kernel_node(graph, nullptr, store, values, 10);
    CHECK(cudaGraphAddDependencies(graph, &second, &first, 1));
    EXPECT(cudaGraphAddDependencies(graph, &second, &first, 1), cudaErrorInvalidValue);
    CHECK(cudaGraphGetRootNodes(graph, nodes, &count));
    EXPECT(count == 1 && nodes[0] == second && !nodes[1], true);
    CHECK(cudaGraphGetEdges(graph, nodes, nodes + 1, &count));
    EXPECT(nodes[0] == second && nodes[1] == first, true);
    cudaKernelNodeParams kernel;
    CHECK(cudaGraphKernelNodeGetParams(second, &kernel));
    EXPECT(kernel.func == store && *(int *)kernel.kernelParams[1] == 10, true);
    cudaGraph_t original = graph;
    CHECK(cudaGraphClone(&graph, original));
    CHECK(cudaGraphAddDependencies(original, &first, &second, 1));
    EXPECT(cudaGraphInstantiate(&exec, original), cudaErrorInvalidValue);  // a cycle
    instantiate_and_launch();
    EXPECT(read_value(values), 11);
    CHECK(cudaGraphNodeFindInClone(nodes, second, graph));
    CHECK(cudaGraphDestroyNode(nodes[0]));
    instantiate_and_launch();
    EXPECT(read_value(values), 12);
  }
  CASE(updates) {
    first = add_kernel_node(graph, nullptr, add, values, 1);
    second = add_kernel_node(graph, first, add, values, 10);
    instantiate_and_launch();
    cudaKernelNodeParams kernel = describe_kernel(add, values, 100);
    CHECK(cudaGraphKernelNodeSetParams(first, &kernel));
    CHECK(cudaGraphLaunch(exec, origin));
    EXPECT(read_value(values), 22);
    cudaGraphExecUpdateResultInfo info;
    CHECK(cudaGraphNodeSetEnabled(exec, second, false));
    CHECK(cudaGraphExecUpdate(exec, graph, &info));
    CHECK(cudaGraphLaunch(exec, origin));
    EXPECT(read_value(values), 122);
    kernel = describe_kernel(store, values, 3);
    CHECK(cudaGraphExecKernelNodeSetParams(exec, first, &kernel));
    CHECK(cudaGraphRemoveDependencies(graph, &first, &second, 1));
    EXPECT(cudaGraphExecUpdate(exec, graph, &info), cudaErrorGraphExecUpdateFailure);
    EXPECT(info.result, cudaGraphExecUpdateErrorTopologyChanged);
    CHECK(cudaGraphLaunch(exec, origin));
    EXPECT(read_value(values), 3);
  }
  CASE(user_object) {
    int destruction_count = 0;
    cudaUserObject_t object;
    CHECK(cudaUserObjectCreate(&object, &destruction_count, increment, 1,
                               cudaUserObjectNoDestructorSync));
    CHECK(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
    instantiate_and_launch();
    CHECK(cudaGraphDestroy(graph));
    EXPECT(destruction_count, 0);
    CHECK(cudaGraphExecDestroy(exec));
    EXPECT(destruction_count, 1);
  }
  CASE(conditional_loop) {
    cudaGraphNodeParams loop = {cudaGraphNodeTypeConditional};
    CHECK(cudaGraphConditionalHandleCreate(&loop.conditional.handle, graph, 1,
                                           cudaGraphCondAssignDefault));
    loop.conditional.type = cudaGraphCondTypeWhile;
    loop.conditional.size = 1;
    first = add_kernel_node(graph, nullptr, store, values + 1, 5);
    CHECK(cudaGraphAddNode(&second, graph, &first, 1, &loop));
    CHECK(cudaStreamBeginCaptureToGraph(origin, loop.conditional.phGraph_out[0], nullptr, nullptr,
                                        0, cudaStreamCaptureModeGlobal));
    add<<<1, 1, 0, origin>>>(values, 2);
    count_down<<<1, 1, 0, origin>>>(values, loop.conditional.handle);
    CHECK(cudaStreamEndCapture(origin, nullptr));
    instantiate_and_launch(2);
    EXPECT(read_value(values), 20);
  }
  CASE(relaxed_capture) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    begin_capture(cudaStreamCaptureModeThreadLocal);
    std::thread([&] { CHECK(cudaMalloc(&allocation, 4)); }).join();
    CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
    EXPECT(mode, cudaStreamCaptureModeGlobal);
    CHECK(cudaFree(allocation));
    EXPECT(cudaStreamBeginCapture(origin, mode), cudaErrorIllegalState);
    CHECK(cudaStreamEndCapture(origin, &graph));
  }
  CASE(pool_attributes) {
    cudaMemPool_t pool = create_pool(cudaMemHandleTypeNone, 32 << 20), current_pool;
    uint64_t threshold = 600;
    CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
    CHECK(cudaDeviceSetMemPool(0, pool));
    EXPECT(cudaMallocAsync(&allocation, 33 << 20, origin), cudaErrorMemoryAllocation);
    CHECK(cudaMallocAsync(&allocation, 1000, origin));
    EXPECT(get_pool_attribute(pool, cudaMemPoolAttrUsedMemCurrent), 1000);
    CHECK(cudaFreeAsync(allocation, origin));
    EXPECT(get_pool_attribute(pool, cudaMemPoolAttrUsedMemCurrent), 0);
    EXPECT(get_pool_attribute(pool, cudaMemPoolAttrUsedMemHigh), 1000);
    EXPECT(get_pool_attribute(pool, cudaMemPoolAttrReservedMemCurrent), 600);
    CHECK(cudaMemPoolDestroy(pool));
    CHECK(cudaDeviceGetMemPool(&current_pool, 0));
    CHECK(cudaDeviceGetDefaultMemPool(&pool, 0));
    EXPECT(current_pool, pool);
    EXPECT(cudaMemPoolDestroy(pool), cudaErrorInvalidValue);
  }
  CASE(stream_attributes) {
    cudaStreamAttrValue value = {};
    value.accessPolicyWindow = {values, 256, 1, cudaAccessPropertyPersisting};
    CHECK(cudaStreamSetAttribute(origin, cudaStreamAttributeAccessPolicyWindow, &value));
    CHECK(cudaStreamCopyAttributes(other, origin));
    value = {};
    CHECK(cudaStreamGetAttribute(other, cudaStreamAttributeAccessPolicyWindow, &value));
    EXPECT(value.accessPolicyWindow.hitProp, cudaAccessPropertyPersisting);
  }
  CASE(shared_pool) {
    cudaMemPool_t pool = create_pool(cudaMemHandleTypePosixFileDescriptor);
    cudaMemPoolPtrExportData data;
    int descriptor, status;
    CHECK(cudaMallocFromPoolAsync(&allocation, 8, pool, origin));
    CHECK(cudaMemPoolExportToShareableHandle(&descriptor, pool,
                                             cudaMemHandleTypePosixFileDescriptor, 0));
    CHECK(cudaMemPoolExportPointer(&data, allocation));
    if (!fork()) {
      CHECK(cudaMemPoolImportFromShareableHandle(&pool, (void *)(long)descriptor,
                                                 cudaMemHandleTypePosixFileDescriptor, 0));
      CHECK(cudaMemPoolImportPointer((void **)&allocation, pool, &data));
      store_on_current_device(allocation, false);
      _exit(cudaFree(allocation));
    }
    wait(&status);
    EXPECT(status, 0);
    EXPECT(read_value(allocation + 1), 7);
  }

  CASE(missing_edge) {
    first = add_kernel_node(graph, nullptr, store, values, 1);
    add_kernel_node(graph, nullptr, store, values + 1, 1);
    add_kernel_node(graph, is_faulty ? nullptr : first, add, values, 2);
    instantiate_and_launch(2);
    EXPECT(read_value(values), 3);
  }
  CASE(wide_graph) {
    for (int index = 0; index < 64; index++) {
      first = add_kernel_node(graph, nullptr, store, values + index, 1);
      add_kernel_node(graph, is_faulty && !index ? nullptr : first, add, values + index, 1);
    }
    instantiate_and_launch(2);
    EXPECT(read_value(values + 63), 2);
  }
  CASE(fork_and_join) {
    begin_capture();
    if (is_faulty) order_streams(origin, other);
    CHECK(cudaMemsetAsync(values, 0, 8, origin));
    if (!is_faulty) order_streams(origin, other);
    add<<<1, 1, 0, origin>>>(values, 1);
    add<<<1, 1, 0, other>>>(values + 1, 2);
    order_streams(other, origin);
    CHECK(cudaMemcpyAsync(values + 2, values + 1, 4, cudaMemcpyDeviceToDevice, origin));
    CHECK(cudaStreamEndCapture(origin, &graph));
    EXPECT(read_value(values + 1), 0);
    CHECK(cudaGraphGetEdges(graph, nullptr, nullptr, &count));
    EXPECT(count, is_faulty ? 3 : 4);
    instantiate_and_launch(2);
    EXPECT(read_value(values + 2), 2);
  }
  CASE(graph_beside_stream) {
    add_kernel_node(graph, nullptr, store, values, 1);
    instantiate_and_launch();
    CHECK(cudaGraphLaunch(exec, other));  // waits for the first launch
    if (!is_faulty) order_streams(other, origin);
    add<<<1, 1, 0, origin>>>(values, 1);
  }
  CASE(free_in_other_stream) {
    CHECK(cudaMallocAsync(&allocation, 4, origin));
    store<<<1, 1, 0, origin>>>(allocation, 1);
    if (!is_faulty) order_streams(origin, other);
    CHECK(cudaFreeAsync(allocation, other));
  }
  CASE(use_before_allocation) {
    CHECK(cudaMallocAsync(&allocation, 4, origin));
    if (!is_faulty) order_streams(origin, other);
    store<<<1, 1, 0, other>>>(allocation, 1);
  }
  CASE(graph_allocation) {
    begin_capture();
    CHECK(cudaMallocAsync(&allocation, 8, origin));
    store<<<1, 2, 0, origin>>>(allocation, 9);
    CHECK(cudaMemcpyAsync(values, allocation, 4, cudaMemcpyDeviceToDevice, origin));
    CHECK(cudaFreeAsync(allocation, origin));
    CHECK(cudaStreamEndCapture(origin, &graph));
    instantiate_and_launch(2);
    EXPECT(read_value(values), 9);
    if (is_faulty) store_on_current_device(allocation, true);
  }
  CASE(unfreed_graph_allocation) {
    begin_capture();
    CHECK(cudaMallocAsync(&allocation, 4, origin));
    store<<<1, 1, 0, origin>>>(allocation, 9);
    CHECK(cudaStreamEndCapture(origin, &graph));
    instantiate_and_launch(1, is_faulty ? 0 : cudaGraphInstantiateFlagAutoFreeOnLaunch);
    EXPECT(cudaGraphLaunch(exec, origin), is_faulty ? cudaErrorInvalidValue : cudaSuccess);
    EXPECT(read_value(allocation), 9);
    CHECK(cudaFree(allocation));
  }
  CASE(destroyed_graph) {
    if (is_faulty) CHECK(cudaGraphDestroy(graph));
    EXPECT(cudaGraphInstantiate(&exec, graph), is_faulty ? cudaErrorInvalidResourceHandle : 0);
  }
  CASE(destroyed_exec) {
    instantiate_and_launch();
    CHECK(is_faulty ? cudaGraphExecDestroy(exec) : cudaGraphDestroy(graph));
    EXPECT(cudaGraphLaunch(exec, origin), is_faulty ? cudaErrorInvalidResourceHandle : 0);
  }
  CASE(peer_access) {
    CHECK(cudaSetDevice(1));
    CHECK(cudaMalloc(&allocation, 4));
    CHECK(cudaMemcpyPeer(allocation, 1, values, 0, 4));
    CHECK(cudaDeviceEnablePeerAccess(0, 0));
    EXPECT(cudaDeviceEnablePeerAccess(0, 0), cudaErrorPeerAccessAlreadyEnabled);
    if (is_faulty) CHECK(cudaDeviceDisablePeerAccess(0));
    store_on_current_device(values, is_faulty);
  }
  CASE(pool_access) {
    cudaMemPool_t pool = create_pool(cudaMemHandleTypeNone);
    cudaMemAccessDesc access = {{cudaMemLocationTypeDevice, 1}, cudaMemAccessFlagsProtReadWrite};
    CHECK(cudaMallocFromPoolAsync(&allocation, 8, pool, origin));
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaSetDevice(1));
    CHECK(is_faulty ? cudaDeviceEnablePeerAccess(0, 0) : cudaMemPoolSetAccess(pool, &access, 1));
    store_on_current_device(allocation, is_faulty);
  }
  CASE(stream_of_other_device) {
    CHECK(cudaSetDevice(is_faulty));
    store<<<1, 1, 0, origin>>>(values, 1);
    EXPECT(cudaGetLastError(), is_faulty ? cudaErrorInvalidResourceHandle : 0);
  }
  CASE(virtual_memory) {
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_NONE,
                                      {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr start;
    size_t size;
    CHECK(cuMemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    CHECK(cuMemAddressReserve(&start, 4 * size, 0, 0, 0));
    for (int index = 1; index < 3; index++) {
      CHECK(cuMemCreate(&handle, size, &properties, 0));
      CHECK(cuMemMap(start + index * size, size, 0, handle, 0));
      CHECK(cuMemRelease(handle));
      CHECK(cuMemSetAccess(start + index * size, size, &access, 1));
    }
    int *boundary = (int *)(start + 2 * size);
    store_on_current_device(boundary - 1, false);
    CHECK(cuMemUnmap(start + size, size));
    EXPECT(read_value(boundary), 7);
    store_on_current_device(boundary - is_faulty, is_faulty);
  }

  CASE(synchronize_stream) {
    begin_capture(cudaStreamCaptureModeRelaxed);
    EXPECT(cudaStreamSynchronize(origin), cudaErrorStreamCaptureUnsupported);
    expect_invalidated_capture();
  }
  CASE(synchronize_device) {
    begin_capture(cudaStreamCaptureModeRelaxed);
    EXPECT(cudaDeviceSynchronize(), cudaErrorStreamCaptureUnsupported);
    expect_invalidated_capture();
  }
  CASE(allocate_in_other_thread) {
    begin_capture();
    std::thread([&] { EXPECT(cudaMalloc(&allocation, 4), cudaErrorStreamCaptureUnsupported); })
        .join();
    expect_invalidated_capture();
  }
  CASE(legacy_stream) {
    begin_capture();
    EXPECT(cudaMemcpy(&count, values, 4, cudaMemcpyDeviceToHost), cudaErrorStreamCaptureImplicit);
    expect_invalidated_capture();
  }
  CASE(query_captured_event) {
    begin_capture();
    CHECK(cudaEventRecord(event, origin));
    EXPECT(cudaEventQuery(event), cudaErrorCapturedEvent);
    expect_invalidated_capture();
  }
  CASE(wait_for_outside_event) {
    CHECK(cudaEventRecord(event, other));
    begin_capture();
    CHECK(cudaStreamWaitEvent(origin, event, cudaEventWaitExternal));
    EXPECT(cudaStreamWaitEvent(origin, event), cudaErrorStreamCaptureIsolation);
    expect_invalidated_capture();
  }
  CASE(merge_captures) {
    begin_capture();
    CHECK(cudaStreamBeginCapture(other, cudaStreamCaptureModeGlobal));
    CHECK(cudaEventRecord(event, other));
    EXPECT(cudaStreamWaitEvent(origin, event), cudaErrorStreamCaptureMerge);
    CHECK(cudaStreamEndCapture(other, &graph));
    expect_invalidated_capture();
  }
  CASE(end_in_other_stream) {
    begin_capture();
    order_streams(origin, other);
    EXPECT(cudaStreamEndCapture(other, &graph), cudaErrorStreamCaptureUnmatched);
    expect_invalidated_capture();
  }
  CASE(unjoined_stream) {
    begin_capture();
    order_streams(origin, other);
    store<<<1, 1, 0, other>>>(values, 1);
    EXPECT(cudaStreamEndCapture(origin, &graph), cudaErrorStreamCaptureUnjoined);
    CHECK(cudaStreamSynchronize(other));
  }
  else return 2;
}
