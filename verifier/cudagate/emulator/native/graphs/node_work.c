/* Validates the parameters of each type of node, and converts them to a `struct node_work`. A
   function that fails leaves nothing to release. */

static struct node_work begin_work(CUgraphNodeType type) {
  return (struct node_work){type, get_current_context()};
}

/* Returns a payload with the array of pointers to the arguments, and then the arguments. */
static struct payload *copy_arguments(CUfunction function, void *const *arguments) {
  const struct parameter *parameters = function->kernel->parameters;
  size_t count = 0;
  while (parameters[count].size) count++;
  const size_t array_size = (count * sizeof *arguments + 63) & -64;
  struct payload *payload = create_payload(NULL, array_size + function->parameter_size);
  for (size_t index = 0; index < count; index++)
    ((void **)payload->bytes)[index] =
        memcpy(payload->bytes + array_size + parameters[index].offset, arguments[index],
               parameters[index].size);
  return payload;
}

static CUresult parse_launch(CUfunction function, struct launch launch, void **extra,
                             struct node_work *work) {
  REQUIRE_FUNCTION(function);
  RETURN_IF_ERROR(prepare_launch(function, &launch, extra));
  *work = begin_work(CU_GRAPH_NODE_TYPE_KERNEL);
  work->payload = function->empty_body_message ? create_payload(NULL, 0)
                                               : copy_arguments(function, launch.arguments);
  work->kernel.function = function;
  work->kernel.launch = launch;
  work->kernel.launch.arguments = (void **)work->payload->bytes;
  return CUDA_SUCCESS;
}

static CUresult parse_kernel_v1(const CUDA_KERNEL_NODE_PARAMS_v1 *kernel, struct node_work *work) {
  if (!kernel) return CUDA_ERROR_INVALID_VALUE;
  struct launch launch = {.arguments = kernel->kernelParams,
                          .grid = {kernel->gridDimX, kernel->gridDimY, kernel->gridDimZ},
                          .block = {kernel->blockDimX, kernel->blockDimY, kernel->blockDimZ},
                          .dynamic_shared_size = kernel->sharedMemBytes};
  return parse_launch(kernel->func, launch, kernel->extra, work);
}

static CUresult parse_kernel(const CUDA_KERNEL_NODE_PARAMS *kernel, struct node_work *work) {
  if (!kernel) return CUDA_ERROR_INVALID_VALUE;
  CUDA_KERNEL_NODE_PARAMS_v1 common_fields = *(const CUDA_KERNEL_NODE_PARAMS_v1 *)kernel;
  if (!kernel->func) common_fields.func = (CUfunction)kernel->kern;
  RETURN_IF_ERROR(parse_kernel_v1(&common_fields, work));
  if (!kernel->func && kernel->ctx) work->context = kernel->ctx;
  return CUDA_SUCCESS;
}

/* `parameters` is what the caller passed to describe `copy`, or null. */
static CUresult describe_copy_work(struct memory_copy copy, const void *parameters, size_t size,
                                   struct node_work *work) {
  if (is_empty_extent(copy.extent)) return CUDA_ERROR_INVALID_VALUE;
  *work = begin_work(CU_GRAPH_NODE_TYPE_MEMCPY);
  work->copy = copy;
  if (parameters) work->payload = create_payload(parameters, size);
  return CUDA_SUCCESS;
}

static CUresult parse_copy(const CUDA_MEMCPY3D *parameters, struct node_work *work) {
  struct memory_copy copy;
  RETURN_IF_ERROR(parameters ? parse_copy_3d(parameters, &copy) : CUDA_ERROR_INVALID_VALUE);
  return describe_copy_work(copy, parameters, sizeof *parameters, work);
}

static CUresult parse_fill(const CUDA_MEMSET_NODE_PARAMS *fill, struct node_work *work) {
  if (!fill || !fill->dst || !fill->width || !fill->height ||
      (fill->elementSize != 1 && fill->elementSize != 2 && fill->elementSize != 4))
    return CUDA_ERROR_INVALID_VALUE;
  *work = begin_work(CU_GRAPH_NODE_TYPE_MEMSET);
  work->fill = describe_fill(fill->dst, fill->height > 1 ? fill->pitch : 0, fill->value,
                             fill->elementSize, fill->width, fill->height);
  return CUDA_SUCCESS;
}

static CUresult parse_host_function(const CUDA_HOST_NODE_PARAMS *host, struct node_work *work) {
  if (!host || !host->fn) return CUDA_ERROR_INVALID_VALUE;
  *work = (struct node_work){CU_GRAPH_NODE_TYPE_HOST, .host = *host};
  return CUDA_SUCCESS;
}

static CUresult parse_event_record(CUevent event, struct node_work *work) {
  *work = (struct node_work){CU_GRAPH_NODE_TYPE_EVENT_RECORD, .event = event};
  return check_event(event);
}

static CUresult parse_event_wait(CUevent event, struct node_work *work) {
  *work = (struct node_work){CU_GRAPH_NODE_TYPE_WAIT_EVENT, .event = event};
  return check_event(event);
}

static CUresult describe_child_work(CUgraph child, struct node_work *work) {
  *work = (struct node_work){CU_GRAPH_NODE_TYPE_GRAPH, .graph_count = 1};
  work->graphs = allocate_zeroed(sizeof child);
  work->graphs[0] = child;
  child->is_owned = true;
  return CUDA_SUCCESS;
}

static CUresult parse_cloned_child(CUgraph child, struct node_work *work) {
  RETURN_IF_ERROR(check_graph(child));
  if (has_node_type(child, UNIQUE_NODES)) return CUDA_ERROR_NOT_SUPPORTED;
  return describe_child_work(clone_graph(child, true), work);
}

static CUresult parse_child(const CUDA_CHILD_GRAPH_NODE_PARAMS *child, struct node_work *work) {
  if (child->ownership != CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE)
    return parse_cloned_child(child->graph, work);
  RETURN_IF_ERROR(check_graph(child->graph));
  return child->graph->is_owned ? CUDA_ERROR_INVALID_VALUE
                                : describe_child_work(child->graph, work);
}

/* Sets `allocation->dptr`. */
static CUresult parse_allocation(CUDA_MEM_ALLOC_NODE_PARAMS *allocation, struct node_work *work) {
  if (!allocation || allocation->poolProps.handleTypes) return CUDA_ERROR_INVALID_VALUE;
  RETURN_IF_ERROR(check_pool_properties(&allocation->poolProps));
  const CUdevice device = allocation->poolProps.location.id;
  uint32_t accessor_mask = 1u << device;
  RETURN_IF_ERROR(
      apply_access_descriptors(&accessor_mask, allocation->accessDescs, allocation->accessDescCount)
          ?: reserve_graph_allocation(&allocation->dptr, allocation->bytesize, device,
                                      accessor_mask));
  *work = begin_work(CU_GRAPH_NODE_TYPE_MEM_ALLOC);
  work->payload = create_payload(allocation->accessDescs,
                                 allocation->accessDescCount * sizeof(CUmemAccessDesc));
  work->allocation = *allocation;
  work->allocation.accessDescs = (CUmemAccessDesc *)work->payload->bytes;
  return CUDA_SUCCESS;
}

/* `graph` gets the node, and may free an address only once. */
static CUresult parse_free(CUdeviceptr address, CUgraph graph, struct node_work *work) {
  FOR_EACH_NODE(node, graph->nodes) {
    if (node->work.type == CU_GRAPH_NODE_TYPE_MEM_FREE && node->work.freed_address == address)
      return CUDA_ERROR_INVALID_VALUE;
  }
  *work = begin_work(CU_GRAPH_NODE_TYPE_MEM_FREE);
  work->freed_address = address;
  return is_graph_allocation(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* Sets `conditional->phGraph_out`. */
static CUresult parse_conditional(CUDA_CONDITIONAL_NODE_PARAMS *conditional,
                                  struct node_work *work) {
  static const unsigned max_sizes[] = {[CU_GRAPH_COND_TYPE_IF] = 2,
                                       [CU_GRAPH_COND_TYPE_WHILE] = 1,
                                       [CU_GRAPH_COND_TYPE_SWITCH] = INT_MAX};
  if (!find_condition(conditional->handle) || conditional->type >= ARRAY_LENGTH(max_sizes) ||
      !conditional->size || conditional->size > max_sizes[conditional->type])
    return CUDA_ERROR_INVALID_VALUE;
  *work = (struct node_work){CU_GRAPH_NODE_TYPE_CONDITIONAL,
                             .condition = {conditional->handle, conditional->type},
                             .graph_count = conditional->size};
  conditional->phGraph_out = work->graphs = allocate_zeroed(work->graph_count * sizeof(CUgraph));
  for (unsigned index = 0; index < work->graph_count; index++)
    work->graphs[index] = create_graph(true);
  return CUDA_SUCCESS;
}

/* `graph` gets the node, or is null if the parameters are for an existing one. */
static CUresult parse_any_node(CUgraphNodeParams *node, CUgraph graph, struct node_work *work) {
  if (!node) return CUDA_ERROR_INVALID_VALUE;
  switch (node->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL: return parse_kernel((void *)&node->kernel, work);
    case CU_GRAPH_NODE_TYPE_MEMCPY: return parse_copy(&node->memcpy.copyParams, work);
    case CU_GRAPH_NODE_TYPE_MEMSET: return parse_fill((void *)&node->memset, work);
    case CU_GRAPH_NODE_TYPE_HOST: return parse_host_function((void *)&node->host, work);
    case CU_GRAPH_NODE_TYPE_GRAPH:
      if (node->graph.graph == graph) return CUDA_ERROR_INVALID_VALUE;
      return parse_child(&node->graph, work);
    case CU_GRAPH_NODE_TYPE_EMPTY: return SET_OUTPUT(work, (struct node_work){node->type});
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT: return parse_event_wait(node->eventWait.event, work);
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD: return parse_event_record(node->eventRecord.event, work);
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
      return graph ? parse_allocation((void *)&node->alloc, work) : CUDA_ERROR_NOT_SUPPORTED;
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
      return graph ? parse_free(node->free.dptr, graph, work) : CUDA_ERROR_NOT_SUPPORTED;
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
      return graph ? parse_conditional(&node->conditional, work) : CUDA_ERROR_NOT_SUPPORTED;
    default:
      return REPORT_UNSUPPORTED(NO_SITE, "the emulator does not support graph nodes of type %d",
                                (int)node->type);
  }
}
