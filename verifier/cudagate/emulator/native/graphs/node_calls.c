/* The calls that add a node of each type, and that get and set its parameters. */

static void copy_kernel_attributes(struct node_work *destination, const struct node_work *source) {
  const struct launch *launch = &source->kernel.launch;
  destination->kernel.priority = source->kernel.priority;
  destination->kernel.launch.is_cooperative = launch->is_cooperative;
  memmove(destination->kernel.launch.cluster, launch->cluster, sizeof launch->cluster);
}

/* Takes over what `work` owns. New parameters leave the attributes of a kernel node unchanged. */
static CUresult replace_work(CUgraphNode node, struct node_work work, bool is_executable) {
  const struct node_work old = node->work;
  if (old.type == work.type && work.type == CU_GRAPH_NODE_TYPE_KERNEL)
    copy_kernel_attributes(&work, &old);
  bool is_valid = is_executable ? !compare_work(&old, &work) : old.type == work.type;
  if (is_valid && is_executable && work.graph_count)
    is_valid = schedule_graph(work.graphs[0]) &&
               !prepare_replacement(old.graphs[0], work.graphs[0], work.graphs[0]).result;
  if (is_valid) node->work = work;
  release_work(is_valid ? old : work);
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* The values of the three kinds of call. `parse` is an expression that sets the variable `work`. */
#define ADD_NODE(parse, ...)                                                               \
  ({                                                                                       \
    const struct node_position position = {node, graph, dependencies, count, __VA_ARGS__}; \
    struct node_work work;                                                                 \
    check_position(position) ?: (parse) ?: insert_node(position, work);                    \
  })
#define SET_NODE(parse)                                             \
  ({                                                                \
    struct node_work work;                                          \
    check_node(node) ?: (parse) ?: replace_work(node, work, false); \
  })
#define SET_EXEC_NODE(parse)                                                     \
  ({                                                                             \
    struct node_work work;                                                       \
    resolve_exec_node(exec, &node) ?: (parse) ?: replace_work(node, work, true); \
  })

#define POSITION_PARAMETERS \
  CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count

/* The optional argument is a context, which the node does not need: its memory has a device. */
#define DEFINE_NODE_CALLS(add, set, set_in_exec, parse, Parameters, ...)                      \
  API add(POSITION_PARAMETERS, Parameters parameters, ##__VA_ARGS__) {                        \
    REQUIRE_DRIVER;                                                                           \
    return ADD_NODE(parse(parameters, &work));                                                \
  }                                                                                           \
  API set(CUgraphNode node, Parameters parameters) {                                          \
    REQUIRE_DRIVER;                                                                           \
    return SET_NODE(parse(parameters, &work));                                                \
  }                                                                                           \
  API set_in_exec(CUgraphExec exec, CUgraphNode node, Parameters parameters, ##__VA_ARGS__) { \
    REQUIRE_DRIVER;                                                                           \
    return SET_EXEC_NODE(parse(parameters, &work));                                           \
  }

DEFINE_NODE_CALLS(cuGraphAddKernelNode, cuGraphKernelNodeSetParams, cuGraphExecKernelNodeSetParams,
                  parse_kernel_v1, const CUDA_KERNEL_NODE_PARAMS_v1 *)
DEFINE_NODE_CALLS(cuGraphAddKernelNode_v2, cuGraphKernelNodeSetParams_v2,
                  cuGraphExecKernelNodeSetParams_v2, parse_kernel, const CUDA_KERNEL_NODE_PARAMS *)
DEFINE_NODE_CALLS(cuGraphAddMemcpyNode, cuGraphMemcpyNodeSetParams, cuGraphExecMemcpyNodeSetParams,
                  parse_copy, const CUDA_MEMCPY3D *, CUcontext context)
DEFINE_NODE_CALLS(cuGraphAddMemsetNode, cuGraphMemsetNodeSetParams, cuGraphExecMemsetNodeSetParams,
                  parse_fill, const CUDA_MEMSET_NODE_PARAMS *, CUcontext context)
DEFINE_NODE_CALLS(cuGraphAddHostNode, cuGraphHostNodeSetParams, cuGraphExecHostNodeSetParams,
                  parse_host_function, const CUDA_HOST_NODE_PARAMS *)
DEFINE_NODE_CALLS(cuGraphAddEventRecordNode, cuGraphEventRecordNodeSetEvent,
                  cuGraphExecEventRecordNodeSetEvent, parse_event_record, CUevent)
DEFINE_NODE_CALLS(cuGraphAddEventWaitNode, cuGraphEventWaitNodeSetEvent,
                  cuGraphExecEventWaitNodeSetEvent, parse_event_wait, CUevent)

API cuGraphAddChildGraphNode(POSITION_PARAMETERS, CUgraph child) {
  REQUIRE_DRIVER;
  return ADD_NODE(parse_cloned_child(child, &work));
}

API cuGraphExecChildGraphNodeSetParams(CUgraphExec exec, CUgraphNode node, CUgraph child) {
  REQUIRE_DRIVER;
  return SET_EXEC_NODE(parse_cloned_child(child, &work));
}

API cuGraphAddMemAllocNode(POSITION_PARAMETERS, CUDA_MEM_ALLOC_NODE_PARAMS *parameters) {
  REQUIRE_DRIVER;
  return ADD_NODE(parse_allocation(parameters, &work));
}

API cuGraphAddMemFreeNode(POSITION_PARAMETERS, CUdeviceptr address) {
  REQUIRE_DRIVER;
  return ADD_NODE(parse_free(address, graph, &work));
}

API cuGraphAddNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                      const CUgraphEdgeData *edge_data, size_t count,
                      CUgraphNodeParams *parameters) {
  REQUIRE_DRIVER;
  return ADD_NODE(parse_any_node(parameters, graph, &work), edge_data);
}

API cuGraphAddNode(POSITION_PARAMETERS, CUgraphNodeParams *parameters) {
  return cuGraphAddNode_v2(node, graph, dependencies, NULL, count, parameters);
}

API cuGraphAddEmptyNode(POSITION_PARAMETERS) {
  return cuGraphAddNode(node, graph, dependencies, count,
                        &(CUgraphNodeParams){CU_GRAPH_NODE_TYPE_EMPTY});
}

API cuGraphNodeSetParams(CUgraphNode node, CUgraphNodeParams *parameters) {
  REQUIRE_DRIVER;
  return SET_NODE(parse_any_node(parameters, NULL, &work));
}

API cuGraphExecNodeSetParams(CUgraphExec exec, CUgraphNode node, CUgraphNodeParams *parameters) {
  REQUIRE_DRIVER;
  return SET_EXEC_NODE(parse_any_node(parameters, NULL, &work));
}

static CUresult check_node_type(CUgraphNode node, CUgraphNodeType type) {
  RETURN_IF_ERROR(check_node(node));
  return node->work.type == type ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* `value` is an expression of the variable `work`. */
#define DEFINE_GETTER(name, type, Output, value)                       \
  API name(CUgraphNode node, Output *output) {                         \
    REQUIRE_DRIVER;                                                    \
    RETURN_IF_ERROR(check_node_type(node, CU_GRAPH_NODE_TYPE_##type)); \
    const struct node_work *work = &node->work;                        \
    return SET_OUTPUT(output, value);                                  \
  }

static CUDA_MEMSET_NODE_PARAMS format_fill(const struct memory_fill *fill) {
  return (CUDA_MEMSET_NODE_PARAMS){fill->destination.address,
                                   fill->destination.pitch,
                                   fill->value,
                                   fill->element_size,
                                   fill->extent.width / fill->element_size,
                                   fill->extent.height};
}

static CUDA_MEMCPY3D format_copy(const struct node_work *work) {
  if (work->payload && work->payload->size == sizeof(CUDA_MEMCPY3D))
    return *(const CUDA_MEMCPY3D *)work->payload->bytes;
  const struct pitched_pointer source = work->copy.source, destination = work->copy.destination;
  const struct pitched_extent extent = work->copy.extent;
  return (CUDA_MEMCPY3D){
      .srcMemoryType = CU_MEMORYTYPE_UNIFIED,
      .srcDevice = source.address,
      .srcPitch = source.pitch,
      .srcHeight = source.pitch ? source.slice_pitch / source.pitch : 0,
      .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
      .dstDevice = destination.address,
      .dstPitch = destination.pitch,
      .dstHeight = destination.pitch ? destination.slice_pitch / destination.pitch : 0,
      .WidthInBytes = extent.width,
      .Height = extent.height,
      .Depth = extent.depth};
}

DEFINE_GETTER(cuGraphMemcpyNodeGetParams, MEMCPY, CUDA_MEMCPY3D, format_copy(work))
DEFINE_GETTER(cuGraphMemsetNodeGetParams, MEMSET, CUDA_MEMSET_NODE_PARAMS, format_fill(&work->fill))
DEFINE_GETTER(cuGraphHostNodeGetParams, HOST, CUDA_HOST_NODE_PARAMS, work->host)
DEFINE_GETTER(cuGraphChildGraphNodeGetGraph, GRAPH, CUgraph, work->graphs[0])
DEFINE_GETTER(cuGraphEventRecordNodeGetEvent, EVENT_RECORD, CUevent, work->event)
DEFINE_GETTER(cuGraphEventWaitNodeGetEvent, WAIT_EVENT, CUevent, work->event)
DEFINE_GETTER(cuGraphMemAllocNodeGetParams, MEM_ALLOC, CUDA_MEM_ALLOC_NODE_PARAMS, work->allocation)
DEFINE_GETTER(cuGraphMemFreeNodeGetParams, MEM_FREE, CUdeviceptr, work->freed_address)

API cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS_v1 *output) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_node_type(node, CU_GRAPH_NODE_TYPE_KERNEL));
  const struct launch *launch = &node->work.kernel.launch;
  if (!node->work.kernel.function)
    return REPORT_UNSUPPORTED(NO_SITE, "the emulator has no kernel for a captured library call");
  return SET_OUTPUT(
      output, ((CUDA_KERNEL_NODE_PARAMS_v1){
                  node->work.kernel.function, launch->grid[0], launch->grid[1], launch->grid[2],
                  launch->block[0], launch->block[1], launch->block[2], launch->dynamic_shared_size,
                  (void **)launch->arguments}));
}

API cuGraphKernelNodeGetParams_v2(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS *output) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(cuGraphKernelNodeGetParams(node, (CUDA_KERNEL_NODE_PARAMS_v1 *)output));
  output->kern = NULL;
  output->ctx = node->work.context;
  return CUDA_SUCCESS;
}

API cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID id,
                                  const CUkernelNodeAttrValue *value) {
  REQUIRE_DRIVER;
  struct launch_attribute attribute = {(enum launch_attribute_id)id};
  RETURN_IF_ERROR(value ? check_node_type(node, CU_GRAPH_NODE_TYPE_KERNEL)
                        : CUDA_ERROR_INVALID_VALUE);
  memcpy(attribute.value, value, sizeof node->work.kernel.launch.cluster);
  if (attribute.id == ATTRIBUTE_PRIORITY) node->work.kernel.priority = attribute.value[0];
  return apply_launch_attributes(&node->work.kernel.launch, &attribute, 1);
}

API cuGraphKernelNodeGetAttribute(CUgraphNode node, CUkernelNodeAttrID id,
                                  CUkernelNodeAttrValue *value) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(value ? check_node_type(node, CU_GRAPH_NODE_TYPE_KERNEL)
                        : CUDA_ERROR_INVALID_VALUE);
  const struct launch *launch = &node->work.kernel.launch;
  switch ((enum launch_attribute_id)id) {
    case ATTRIBUTE_COOPERATIVE: return SET_OUTPUT((int *)value, launch->is_cooperative);
    case ATTRIBUTE_PRIORITY: return SET_OUTPUT((int *)value, node->work.kernel.priority);
    case ATTRIBUTE_CLUSTER_DIMENSION:
      memcpy(value, launch->cluster, sizeof launch->cluster);
      return CUDA_SUCCESS;
    default:
      return REPORT_UNSUPPORTED(NO_SITE, "the emulator does not store kernel node attribute %d",
                                (int)id);
  }
}

API cuGraphKernelNodeCopyAttributes(CUgraphNode destination, CUgraphNode source) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_node_type(destination, CU_GRAPH_NODE_TYPE_KERNEL)
                      ?: check_node_type(source, CU_GRAPH_NODE_TYPE_KERNEL));
  copy_kernel_attributes(&destination->work, &source->work);
  return CUDA_SUCCESS;
}
