/* Converts each operation in a capturing stream to a node. */

static CUresult capture_launch(CUfunction function, struct launch launch, void **extra,
                               CUstream stream) {
  struct node_work work;
  return parse_launch(function, launch, extra, &work) ?: capture_work(work, stream);
}

static CUresult capture_copy(const struct memory_copy *copy, CUstream stream) {
  struct node_work work;
  return describe_copy_work(*copy, NULL, 0, &work) ?: capture_work(work, stream);
}

static CUresult capture_fill(const struct memory_fill *fill, CUstream stream) {
  struct node_work work = begin_work(CU_GRAPH_NODE_TYPE_MEMSET);
  work.fill = *fill;
  return capture_work(work, stream);
}

static CUresult capture_host_function(CUhostFn function, void *data, CUstream stream) {
  return capture_work((struct node_work){CU_GRAPH_NODE_TYPE_HOST, .host = {function, data}},
                      stream);
}

static CUresult capture_allocation(CUdeviceptr *address, size_t size, CUmemoryPool pool,
                                   CUstream stream) {
  CUmemAccessDesc accessors[MAX_DEVICES];
  CUDA_MEM_ALLOC_NODE_PARAMS allocation = {
      {CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, pool->device}},
      accessors,
      .bytesize = size};
  for (CUdevice device = 0; device < machine.device_count; device++)
    if (pool->accessor_mask >> device & 1)
      accessors[allocation.accessDescCount++] = (CUmemAccessDesc){
          {CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  struct node_work work;
  return parse_allocation(&allocation, &work)
             ?: capture_work(work, stream) ?: SET_OUTPUT(address, allocation.dptr);
}

static CUresult capture_free(CUdeviceptr address, CUstream stream) {
  CUgraph graph = stream->capture->capture->graph;
  struct node_work work;
  return check_graph(graph) ?: parse_free(address, graph, &work) ?: capture_work(work, stream);
}
