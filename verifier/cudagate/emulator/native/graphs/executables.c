/* Executable graphs, and their updates. Each has a private copy of its graph. */

struct CUgraphExec_st {
  struct handle handle;
  CUgraph graph, source_graph;
  cuuint64_t flags;
  struct vector_clock clock; /* the end of the latest launch, which the next one waits for */
};

static struct handle_pool exec_pool = {"executable graph", 0x6c69766565786563,
                                       sizeof(struct CUgraphExec_st)};

static CUresult check_exec(CUgraphExec exec) { return check_object(&exec_pool, exec); }

static bool has_live_exec(CUgraph graph) {
  CUgraphExec exec = graph->last_exec;
  return exec && exec->handle.state == exec_pool.live_state && exec->source_graph == graph;
}

API cuGraphInstantiateWithFlags(CUgraphExec *exec, CUgraph graph, unsigned long long flags) {
  REQUIRE_CONTEXT;
  RETURN_IF_ERROR(exec ? check_graph(graph) : CUDA_ERROR_INVALID_VALUE);
  if (flags & ~(CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH |
                CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD | CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY))
    return REPORT_UNSUPPORTED(NO_SITE,
                              "the emulator does not support the instantiation flags %#llx, such "
                              "as that of a launch from the device",
                              flags);
  if (has_live_exec(graph) && has_node_type(graph, UNIQUE_NODES)) return CUDA_ERROR_NOT_SUPPORTED;
  CUgraph copy = clone_graph(graph, true);
  if (!schedule_graph(copy)) {
    destroy_graph(copy);
    return CUDA_ERROR_INVALID_VALUE;
  }
  *exec = graph->last_exec = create_handle(&exec_pool);
  (*exec)->graph = copy;
  (*exec)->source_graph = graph;
  (*exec)->flags = flags & ~CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
  return CUDA_SUCCESS;
}

API cuGraphInstantiate_v2(CUgraphExec *exec, CUgraph graph, CUgraphNode *error_node, char *log,
                          size_t log_size) {
  if (error_node) *error_node = NULL;
  if (log && log_size) *log = 0;
  return cuGraphInstantiateWithFlags(exec, graph, 0);
}

API cuGraphInstantiate(CUgraphExec *exec, CUgraph graph, CUgraphNode *error_node, char *log,
                       size_t log_size) {
  return cuGraphInstantiate_v2(exec, graph, error_node, log, log_size);
}

API cuGraphInstantiateWithParams(CUgraphExec *exec, CUgraph graph,
                                 CUDA_GRAPH_INSTANTIATE_PARAMS *parameters) {
  if (!parameters) return CUDA_ERROR_INVALID_VALUE;
  CUresult result = cuGraphInstantiateWithFlags(exec, graph, parameters->flags);
  parameters->hErrNode_out = NULL;
  parameters->result_out = result ? CUDA_GRAPH_INSTANTIATE_ERROR : CUDA_GRAPH_INSTANTIATE_SUCCESS;
  return result;
}

API cuGraphExecGetFlags(CUgraphExec exec, cuuint64_t *flags) {
  REQUIRE_DRIVER;
  return check_exec(exec) ?: SET_OUTPUT(flags, exec->flags);
}

API cuGraphUpload(CUgraphExec exec, CUstream stream) {
  REQUIRE_STREAM(stream);
  return check_exec(exec);
}

API cuGraphExecDestroy(CUgraphExec exec) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_exec(exec));
  destroy_handle(&exec_pool, exec);
  destroy_graph(exec->graph);
  return CUDA_SUCCESS;
}

/* Returns the device that owns `address`, or -1 for host memory. */
static int find_owning_device(uint64_t address) {
  const struct region *region = is_device_address(address) ? find_region(address) : NULL;
  return region ? region->device : -1;
}

static bool has_same_owner(struct pitched_pointer left, struct pitched_pointer right) {
  return find_owning_device(left.address) == find_owning_device(right.address);
}

/* Applies the restrictions that cuda.h documents for cuGraphExecUpdate, to one node. */
static CUgraphExecUpdateResult compare_work(const struct node_work *old,
                                            const struct node_work *new) {
  bool is_compatible = true;
  if (old->type != new->type) return CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
  if (old->type == CU_GRAPH_NODE_TYPE_KERNEL) {
    if (old->context != new->context) return CU_GRAPH_EXEC_UPDATE_ERROR_UNSUPPORTED_FUNCTION_CHANGE;
    if (old->kernel.launch.is_cooperative != new->kernel.launch.is_cooperative)
      return CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED;
  } else if (old->type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    is_compatible = has_same_owner(old->copy.source, new->copy.source) &&
                    has_same_owner(old->copy.destination, new->copy.destination);
  } else if (old->type == CU_GRAPH_NODE_TYPE_MEMSET) {
    const struct memory_fill *before = &old->fill, *after = &new->fill;
    is_compatible =
        has_same_owner(before->destination, after->destination) &&
        before->extent.height == after->extent.height &&
        (before->extent.height == 1 || (before->extent.width == after->extent.width &&
                                        before->element_size == after->element_size &&
                                        before->destination.pitch == after->destination.pitch));
  } else if (old->type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
    is_compatible =
        old->condition.type == new->condition.type && old->graph_count == new->graph_count;
  }
  return is_compatible ? CU_GRAPH_EXEC_UPDATE_SUCCESS
                       : CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED;
}

/* Returns the nodes without dependents. The caller frees `nodes`. */
static struct node_list list_exit_nodes(CUgraph graph) {
  AUTO_FREE bool *has_dependent = allocate_zeroed(graph->nodes.count);
  struct node_list exit_nodes = {0};
  FOR_EACH_NODE(node, graph->nodes) {
    FOR_EACH_NODE(dependency, node->dependencies) has_dependent[dependency->index] = true;
  }
  FOR_EACH_NODE(node, graph->nodes) {
    if (!has_dependent[node->index]) append_node(&exit_nodes, node);
  }
  return exit_nodes;
}

/* Sets `partners[index]` to the node of `old` that corresponds to that node of `new`: exit nodes
   pair by their order, and other nodes by the order of edges. */
static CUgraphExecUpdateResultInfo pair_nodes(CUgraph old, CUgraph new, CUgraphNode *partners) {
  CUgraphExecUpdateResultInfo mismatch = {CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED};
  const struct node_list old_exits = list_exit_nodes(old), new_exits = list_exit_nodes(new);
  const bool has_same_size =
      old->nodes.count == new->nodes.count && old_exits.count == new_exits.count;
  for (size_t index = 0; has_same_size && index < new_exits.count; index++)
    partners[new_exits.nodes[index]->index] = old_exits.nodes[index];
  free(old_exits.nodes);
  free(new_exits.nodes);
  if (!has_same_size) return mismatch;
  for (size_t position = new->schedule.count; position--;) {
    CUgraphNode node = mismatch.errorNode = new->schedule.nodes[position];
    const struct node_list *old_dependencies = &partners[node->index]->dependencies;
    if (node->dependencies.count != old_dependencies->count) return mismatch;
    for (size_t index = 0; index < old_dependencies->count; index++) {
      CUgraphNode dependency = node->dependencies.nodes[index];
      CUgraphNode *partner = &partners[dependency->index];
      if (*partner && *partner != old_dependencies->nodes[index])
        return (CUgraphExecUpdateResultInfo){mismatch.result, node, dependency};
      *partner = old_dependencies->nodes[index];
    }
  }
  return (CUgraphExecUpdateResultInfo){0};
}

/* Checks that `copy`, a scheduled clone of `new`, can replace `old`. Its nodes take over the
   identities of those of `old`, by which later calls refer to them. */
static CUgraphExecUpdateResultInfo prepare_replacement(CUgraph old, CUgraph new, CUgraph copy) {
  AUTO_FREE CUgraphNode *partners = allocate_zeroed(copy->nodes.count * sizeof *partners);
  CUgraphExecUpdateResultInfo info = pair_nodes(old, copy, partners);
  if (info.errorNode) info.errorNode = new->nodes.nodes[info.errorNode->index];
  if (info.errorFromNode) info.errorFromNode = new->nodes.nodes[info.errorFromNode->index];
  for (size_t index = 0; !info.result && index < copy->nodes.count; index++) {
    CUgraphNode partner = partners[index], node = copy->nodes.nodes[index];
    if ((info.result = compare_work(&partner->work, &node->work)))
      info.errorNode = new->nodes.nodes[index];
    node->source_id = partner->source_id;
    node->is_disabled = partner->is_disabled;
    for (unsigned body = 0; !info.result && body < node->work.graph_count; body++)
      info =
          prepare_replacement(partner->work.graphs[body],
                              new->nodes.nodes[index]->work.graphs[body], node->work.graphs[body]);
  }
  return info;
}

API cuGraphExecUpdate_v2(CUgraphExec exec, CUgraph graph, CUgraphExecUpdateResultInfo *info) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(SET_OUTPUT(info, (CUgraphExecUpdateResultInfo){CU_GRAPH_EXEC_UPDATE_ERROR})
                      ?: check_exec(exec) ?: check_graph(graph));
  CUgraph copy = clone_graph(graph, true), old = exec->graph;
  if (schedule_graph(copy)) *info = prepare_replacement(old, graph, copy);
  if (!info->result) exec->graph = copy;
  destroy_graph(info->result ? copy : old);
  return info->result ? CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE : CUDA_SUCCESS;
}

API cuGraphExecUpdate(CUgraphExec exec, CUgraph graph, CUgraphNode *error_node,
                      CUgraphExecUpdateResult *update_result) {
  CUgraphExecUpdateResultInfo info = {CU_GRAPH_EXEC_UPDATE_ERROR};
  CUresult result = cuGraphExecUpdate_v2(exec, graph, &info);
  if (error_node) *error_node = info.errorNode;
  if (update_result) *update_result = info.result;
  return result;
}

/* Replaces `*node` by its copy in `exec`. */
static CUresult resolve_exec_node(CUgraphExec exec, CUgraphNode *node) {
  RETURN_IF_ERROR(check_exec(exec) ?: check_node(*node));
  return (*node = find_cloned_node(exec->graph, *node)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult resolve_switchable_node(CUgraphExec exec, CUgraphNode *node) {
  RETURN_IF_ERROR(resolve_exec_node(exec, node));
  return (*node)->work.type <= CU_GRAPH_NODE_TYPE_MEMSET ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API cuGraphNodeSetEnabled(CUgraphExec exec, CUgraphNode node, unsigned is_enabled) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(resolve_switchable_node(exec, &node));
  node->is_disabled = !is_enabled;
  return CUDA_SUCCESS;
}

API cuGraphNodeGetEnabled(CUgraphExec exec, CUgraphNode node, unsigned *is_enabled) {
  REQUIRE_DRIVER;
  return resolve_switchable_node(exec, &node) ?: SET_OUTPUT(is_enabled, !node->is_disabled);
}
