/* Graph allocations. One has a fixed address, and memory only from its allocation node until it is
   freed, in the same graph, in another one or outside any. */

static CUmemoryPool get_graph_pool(CUdevice device) {
  static CUmemoryPool pools[MAX_DEVICES];
  if (!pools[device]) {
    pools[device] = create_memory_pool(device);
    pools[device]->attributes[CU_MEMPOOL_ATTR_RELEASE_THRESHOLD] = UINT64_MAX;
  }
  return pools[device];
}

static CUresult reserve_graph_allocation(CUdeviceptr *address, size_t size, CUdevice device,
                                         uint32_t accessor_mask) {
  if (!size) return CUDA_ERROR_INVALID_VALUE;
  if (size > MAX_ALLOCATION_SIZE) return CUDA_ERROR_OUT_OF_MEMORY;
  struct region *region = reserve_device_range(size, device);
  region->pool = get_graph_pool(device);
  region->denied_devices = ~accessor_mask;
  return SET_OUTPUT(address, region->address);
}

static bool is_graph_allocation(CUdeviceptr address) {
  const struct region *region = find_region(address);
  return region && region->address == address && region->is_reserved && region->pool;
}

static CUresult run_allocation_node(CUdeviceptr address, CUstream stream) {
  struct region *region = find_region(address);
  RETURN_IF_ERROR(check_free_memory(region->storage.size));
  require_allocation(commit_region(region) ? region : NULL);
  allocated_size += region->storage.size;
  begin_pool_allocation(region, stream);
  return CUDA_SUCCESS;
}

static CUresult run_free_node(CUdeviceptr address, CUstream stream) {
  if (find_live_region(address)) return free_in_stream(address, stream);
  return REPORT_FAULT(KIND_USE_AFTER_FREE, CUDA_ERROR_INVALID_VALUE, NO_SITE,
                      "graph node %u frees the graph allocation at %#llx, which is not allocated",
                      stream->number, address);
}

/* Handles the allocations that an earlier launch of `graph` did not free. */
static CUresult check_unfreed_allocations(CUgraph graph, bool frees_automatically,
                                          CUstream stream) {
  FOR_EACH_NODE(node, graph->nodes) {
    for (unsigned index = 0; index < node->work.graph_count; index++)
      RETURN_IF_ERROR(
          check_unfreed_allocations(node->work.graphs[index], frees_automatically, stream));
    if (node->work.type != CU_GRAPH_NODE_TYPE_MEM_ALLOC) continue;
    const CUdeviceptr address = node->work.allocation.dptr;
    if (!find_live_region(address)) continue;
    if (!frees_automatically)
      return REPORT_REJECTION(KIND_INVALID_HANDLE, CUDA_ERROR_INVALID_VALUE, NO_SITE,
                              "the graph is launched again before the allocation of its node %zu "
                              "is freed; free it, or use cudaGraphInstantiateFlagAutoFreeOnLaunch",
                              node->index + 1);
    free_in_stream(address, stream);
  }
  return CUDA_SUCCESS;
}

/* Returns 0, which is no attribute of a pool, if `attribute` is invalid. */
static CUmemPool_attribute convert_graph_attribute(CUgraphMem_attribute attribute) {
  switch (attribute) {
    case CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT: return CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
    case CU_GRAPH_MEM_ATTR_USED_MEM_HIGH: return CU_MEMPOOL_ATTR_USED_MEM_HIGH;
    case CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT: return CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
    case CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH: return CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH;
    default: return 0;
  }
}

API cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute attribute, void *value) {
  REQUIRE_DEVICE(device);
  return cuMemPoolGetAttribute(get_graph_pool(device), convert_graph_attribute(attribute), value);
}

API cuDeviceSetGraphMemAttribute(CUdevice device, CUgraphMem_attribute attribute, void *value) {
  REQUIRE_DEVICE(device);
  return cuMemPoolSetAttribute(get_graph_pool(device), convert_graph_attribute(attribute), value);
}

API cuDeviceGraphMemTrim(CUdevice device) {
  REQUIRE_DEVICE(device);
  return cuMemPoolTrimTo(get_graph_pool(device), 0);
}
