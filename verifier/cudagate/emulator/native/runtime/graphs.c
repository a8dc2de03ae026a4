/* The runtime's graph calls whose parameters differ from the driver's. forwarded_calls.py lists the
   others. The parameters of a kernel node have the driver's layout, with a stub as the function. */

#define RUNTIME_GRAPH_CALL(name, expression, ...) \
  VERSIONED_RUNTIME_API(name, __VA_ARGS__) {      \
    ENTER_CONTEXT;                                \
    return convert_result(expression);            \
  }

/* `add` and `set_in_exec` get the same parameters as `set`, after their own. */
#define DEFINE_RUNTIME_NODE_CALLS(add, set, set_in_exec, parse, ...)                        \
  RUNTIME_GRAPH_CALL(add, ADD_NODE(parse), POSITION_PARAMETERS, __VA_ARGS__)                \
  RUNTIME_GRAPH_CALL(set, SET_NODE(parse), CUgraphNode node, __VA_ARGS__)                   \
  RUNTIME_GRAPH_CALL(set_in_exec, SET_EXEC_NODE(parse), CUgraphExec exec, CUgraphNode node, \
                     __VA_ARGS__)

/* Returns the error that a helper of the runtime has set, for `convert_result` to set it again. */
static CUresult recover_result(cudaError_t error) {
  return error ? (CUresult)last_error : CUDA_SUCCESS;
}

static CUresult parse_runtime_kernel(const CUDA_KERNEL_NODE_PARAMS_v1 *parameters,
                                     struct node_work *work) {
  if (!parameters) return CUDA_ERROR_INVALID_VALUE;
  CUDA_KERNEL_NODE_PARAMS_v1 kernel = *parameters;
  return recover_result(find_function(parameters->func, &kernel.func))
             ?: parse_kernel_v1(&kernel, work);
}

static CUresult parse_runtime_copy(const struct cudaMemcpy3DParms *parameters,
                                   struct node_work *work) {
  struct memory_copy copy;
  if (!parameters) return CUDA_ERROR_INVALID_VALUE;
  return recover_result(parse_runtime_copy_3d(parameters, &copy))
             ?: describe_copy_work(copy, parameters, sizeof *parameters, work);
}

static CUresult parse_linear_copy(void *destination, const void *source, size_t size,
                                  enum cudaMemcpyKind kind, struct node_work *work) {
  return parse_runtime_copy(&(struct cudaMemcpy3DParms){.srcPtr = {(void *)source, size, size, 1},
                                                        .dstPtr = {destination, size, size, 1},
                                                        .extent = {size, 1, 1},
                                                        .kind = kind},
                            work);
}

/* Replaces the symbol in `*pointer` by the address at `offset` in its variable. */
static CUresult resolve_symbol(const void **pointer, size_t offset) {
  CUdeviceptr address;
  RETURN_IF_ERROR(recover_result(find_variable(*pointer, &address, NULL)));
  return SET_OUTPUT(pointer, (const char *)address + offset);
}

DEFINE_RUNTIME_NODE_CALLS(cudaGraphAddKernelNode, cudaGraphKernelNodeSetParams,
                          cudaGraphExecKernelNodeSetParams, parse_runtime_kernel(parameters, &work),
                          const CUDA_KERNEL_NODE_PARAMS_v1 *parameters)
DEFINE_RUNTIME_NODE_CALLS(cudaGraphAddMemcpyNode, cudaGraphMemcpyNodeSetParams,
                          cudaGraphExecMemcpyNodeSetParams, parse_runtime_copy(parameters, &work),
                          const struct cudaMemcpy3DParms *parameters)
DEFINE_RUNTIME_NODE_CALLS(cudaGraphAddMemcpyNode1D, cudaGraphMemcpyNodeSetParams1D,
                          cudaGraphExecMemcpyNodeSetParams1D,
                          parse_linear_copy(destination, source, size, kind, &work),
                          void *destination, const void *source, size_t size,
                          enum cudaMemcpyKind kind)
DEFINE_RUNTIME_NODE_CALLS(cudaGraphAddMemcpyNodeToSymbol, cudaGraphMemcpyNodeSetParamsToSymbol,
                          cudaGraphExecMemcpyNodeSetParamsToSymbol,
                          resolve_symbol(&symbol, offset)
                              ?: parse_linear_copy((void *)symbol, source, size, kind, &work),
                          const void *symbol, const void *source, size_t size, size_t offset,
                          enum cudaMemcpyKind kind)
DEFINE_RUNTIME_NODE_CALLS(cudaGraphAddMemcpyNodeFromSymbol, cudaGraphMemcpyNodeSetParamsFromSymbol,
                          cudaGraphExecMemcpyNodeSetParamsFromSymbol,
                          resolve_symbol(&symbol, offset)
                              ?: parse_linear_copy(destination, symbol, size, kind, &work),
                          void *destination, const void *symbol, size_t size, size_t offset,
                          enum cudaMemcpyKind kind)

RUNTIME_GRAPH_CALL(cudaGraphAddMemsetNode, ADD_NODE(parse_fill(parameters, &work)),
                   POSITION_PARAMETERS, const CUDA_MEMSET_NODE_PARAMS *parameters)
RUNTIME_GRAPH_CALL(cudaGraphExecMemsetNodeSetParams, SET_EXEC_NODE(parse_fill(parameters, &work)),
                   CUgraphExec exec, CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS *parameters)
RUNTIME_GRAPH_CALL(cudaGraphConditionalHandleCreate,
                   cuGraphConditionalHandleCreate(handle, graph, NULL, default_value, flags),
                   CUgraphConditionalHandle *handle, CUgraph graph, unsigned default_value,
                   unsigned flags)

/* A cudaGraphNodeParams has the driver's layout, except for the parameters of a copy. */
static CUresult parse_any_runtime_node(CUgraphNodeParams *parameters, CUgraph graph,
                                       struct node_work *work) {
  if (parameters && parameters->type == CU_GRAPH_NODE_TYPE_KERNEL)
    return parse_runtime_kernel((void *)&parameters->kernel, work);
  if (parameters && parameters->type == CU_GRAPH_NODE_TYPE_MEMCPY)
    return parse_runtime_copy((void *)&parameters->memcpy.copyParams, work);
  return parse_any_node(parameters, graph, work);
}

RUNTIME_GRAPH_CALL(cudaGraphNodeSetParams,
                   SET_NODE(parse_any_runtime_node(parameters, NULL, &work)), CUgraphNode node,
                   CUgraphNodeParams *parameters)
RUNTIME_GRAPH_CALL(cudaGraphExecNodeSetParams,
                   SET_EXEC_NODE(parse_any_runtime_node(parameters, NULL, &work)), CUgraphExec exec,
                   CUgraphNode node, CUgraphNodeParams *parameters)
RUNTIME_GRAPH_CALL(cudaGraphAddNode_v2,
                   ADD_NODE(parse_any_runtime_node(parameters, graph, &work), edge_data),
                   CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                   const CUgraphEdgeData *edge_data, size_t count, CUgraphNodeParams *parameters)

/* The edge data is a parameter from CUDA 13. */
VERSIONED_RUNTIME_API(cudaGraphAddNode, CUgraphNode *node, CUgraph graph,
                      const CUgraphNode *dependencies, uintptr_t fourth, uintptr_t fifth,
                      void *sixth) {
  SELECT_RUNTIME_VERSION();
  return runtime_version < 13000
             ? versioned_cudaGraphAddNode_v2(node, graph, dependencies, NULL, fourth, (void *)fifth)
             : versioned_cudaGraphAddNode_v2(node, graph, dependencies, (void *)fourth, fifth,
                                             sixth);
}

VERSIONED_RUNTIME_API(cudaGraphKernelNodeGetParams, CUgraphNode node,
                      CUDA_KERNEL_NODE_PARAMS_v1 *output) {
  ENTER_CONTEXT;
  CUresult result = cuGraphKernelNodeGetParams(node, output);
  if (result) return convert_result(result);
  output->func = (CUfunction)output->func->host_stub;
  return output->func ? cudaSuccess : set_error(cudaErrorInvalidDeviceFunction);
}

static struct cudaPitchedPtr format_pitched_pointer(struct pitched_pointer pointer,
                                                    struct pitched_extent extent) {
  const size_t pitch = pointer.pitch ?: extent.width;
  return (struct cudaPitchedPtr){(void *)pointer.address, pitch, extent.width,
                                 pointer.slice_pitch / pitch ?: extent.height};
}

static struct cudaMemcpy3DParms format_runtime_copy(const struct node_work *work) {
  if (work->payload && work->payload->size == sizeof(struct cudaMemcpy3DParms))
    return *(const struct cudaMemcpy3DParms *)work->payload->bytes;
  const struct memory_copy *copy = &work->copy;
  return (struct cudaMemcpy3DParms){
      .srcPtr = format_pitched_pointer(copy->source, copy->extent),
      .dstPtr = format_pitched_pointer(copy->destination, copy->extent),
      .extent = {copy->extent.width, copy->extent.height, copy->extent.depth},
      .kind = copy->flags ? (enum cudaMemcpyKind)copy->flags : cudaMemcpyDefault};
}

RUNTIME_GRAPH_CALL(cudaGraphMemcpyNodeGetParams,
                   check_node_type(node, CU_GRAPH_NODE_TYPE_MEMCPY)
                       ?: SET_OUTPUT(output, format_runtime_copy(&node->work)),
                   CUgraphNode node, struct cudaMemcpy3DParms *output)

/* Destructors call this, also after a fault, so it needs no context. */
VERSIONED_RUNTIME_API(cudaThreadExchangeStreamCaptureMode, CUstreamCaptureMode *mode) {
  return convert_result(cuThreadExchangeStreamCaptureMode(mode));
}
