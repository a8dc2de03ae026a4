/* The conditions of conditional nodes. A handle is the device address of a `struct condition`. */

#define CONDITION_LIVE 0x636f6e64
struct condition {
  uint32_t value; /* first, since cudaGraphSetConditional stores to the handle */
  uint32_t state, default_value, has_default;
};

/* Returns null if `handle` is not that of a live condition. */
static struct condition *find_condition(CUgraphConditionalHandle handle) {
  const struct region *region = find_live_region(handle);
  if (!region || region->address != handle || region->storage.size != sizeof(struct condition))
    return NULL;
  struct condition *condition = (struct condition *)region->storage.data;
  return condition->state == CONDITION_LIVE ? condition : NULL;
}

static void free_condition(void *address) {
  LOCK_DRIVER;
  free_memory((uintptr_t)address);
}

API cuGraphConditionalHandleCreate(CUgraphConditionalHandle *handle, CUgraph graph,
                                   CUcontext context, unsigned default_value, unsigned flags) {
  REQUIRE_CONTEXT;
  CUdeviceptr address;
  CUuserObject owner;
  if (!handle || flags & ~CU_GRAPH_COND_ASSIGN_DEFAULT) return CUDA_ERROR_INVALID_VALUE;
  RETURN_IF_ERROR(check_graph(graph)
                      ?: allocate_memory(&address, sizeof(struct condition), REGION_DEVICE));
  *(struct condition *)find_region(address)->storage.data =
      (struct condition){default_value, CONDITION_LIVE, default_value, flags};
  *handle = address;
  return cuUserObjectCreate(&owner, (void *)address, free_condition, 1,
                            CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
             ?: cuGraphRetainUserObject(graph, owner, 1, CU_GRAPH_USER_OBJECT_MOVE);
}

/* Call this at the start of each launch. */
static void reset_conditions(CUgraph graph) {
  FOR_EACH_NODE(node, graph->nodes) {
    for (unsigned index = 0; index < node->work.graph_count; index++)
      reset_conditions(node->work.graphs[index]);
    if (node->work.type != CU_GRAPH_NODE_TYPE_CONDITIONAL) continue;
    struct condition *condition = find_condition(node->work.condition.handle);
    if (condition && condition->has_default) condition->value = condition->default_value;
  }
}
