/* Launches an executable graph. Its nodes run one after another inside the call, each with a clock
   that has only what its edges order before it. So a missing edge is a stream race. */

/* A node's operation runs in a branch: an internal stream whose operations so far all precede the
   node. If more nodes are concurrent than there are branches, some are treated as ordered. */
#define BRANCH_COUNT (SLOT_COUNT / 2)

static CUstream select_branch(CUgraphNode node, struct vector_clock *clock) {
  static struct CUstream_st branches[BRANCH_COUNT];
  CUstream branch = branches;
  while (branch < branches + BRANCH_COUNT && slots[branch->slot].owner == branch &&
         slots[branch->slot].last_tick > clock->ticks[branch->slot])
    branch++;
  if (branch == branches + BRANCH_COUNT) {
    branch = &branches[node->index % BRANCH_COUNT];
    join_clock(clock, &branch->clock);
  }
  branch->handle.state = stream_pool.live_state;
  branch->type = STREAM_GRAPH;
  branch->flags = CU_STREAM_NON_BLOCKING;
  branch->device = get_current_context()->device;
  branch->number = node->index + 1;
  branch->clock = *clock;
  return branch;
}

static CUresult run_operation(const struct node_work *work, CUstream branch) {
  switch (work->type) {
    case CU_GRAPH_NODE_TYPE_MEMCPY: return copy_pitched_memory(work->copy, branch);
    case CU_GRAPH_NODE_TYPE_MEMSET: return fill_pitched_memory(work->fill, branch);
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC: return run_allocation_node(work->allocation.dptr, branch);
    case CU_GRAPH_NODE_TYPE_MEM_FREE: return run_free_node(work->freed_address, branch);
    default:
      if (work->kernel.function)
        return launch_function(work->kernel.function, work->kernel.launch, branch, NULL);
      work->kernel.run_library_call(work->payload->bytes, branch);
      return CUDA_SUCCESS;
  }
}

/* A fault also becomes that of the launching context. */
static CUresult run_operation_node(CUgraphNode node, struct vector_clock *clock) {
  CUcontext launching_context = get_current_context();
  CUcontext context = node->work.context ?: launching_context;
  RETURN_IF_ERROR(push_context(context));
  CUstream branch = select_branch(node, clock);
  CUresult result = run_operation(&node->work, branch);
  *clock = branch->clock;
  context_depth--;
  launching_context->pending_fault = context->pending_fault;
  return result;
}

static CUresult run_graph(CUgraph graph, struct vector_clock *clock);

static CUresult run_conditional_node(const struct node_work *work, struct vector_clock *clock) {
  for (;;) {
    const struct condition *condition = find_condition(work->condition.handle);
    if (!condition)
      return REPORT_REJECTION(KIND_INVALID_HANDLE, CUDA_ERROR_INVALID_HANDLE, NO_SITE,
                              "a conditional node uses the handle of a destroyed graph");
    const unsigned body =
        work->condition.type == CU_GRAPH_COND_TYPE_SWITCH ? condition->value : !condition->value;
    if (body >= work->graph_count || get_current_context()->pending_fault) return CUDA_SUCCESS;
    RETURN_IF_ERROR(run_graph(work->graphs[body], clock));
    if (work->condition.type != CU_GRAPH_COND_TYPE_WHILE) return CUDA_SUCCESS;
  }
}

/* Advances `clock` from the start of `node` to its end. */
static CUresult run_node(CUgraphNode node, struct vector_clock *clock) {
  const struct node_work *work = &node->work;
  if (node->is_disabled || get_current_context()->pending_fault) return CUDA_SUCCESS;
  switch (work->type) {
    case CU_GRAPH_NODE_TYPE_EMPTY: return CUDA_SUCCESS;
    case CU_GRAPH_NODE_TYPE_GRAPH: return run_graph(work->graphs[0], clock);
    case CU_GRAPH_NODE_TYPE_CONDITIONAL: return run_conditional_node(work, clock);
    case CU_GRAPH_NODE_TYPE_HOST:
      wait_for_clock(clock);
      call_host_function(work->host.fn, work->host.userData);
      return CUDA_SUCCESS;
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
      RETURN_IF_ERROR(check_event(work->event));
      set_event_clock(work->event, clock);
      return CUDA_SUCCESS;
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
      RETURN_IF_ERROR(check_event(work->event));
      join_clock(clock, &work->event->clock);
      return CUDA_SUCCESS;
    default: return run_operation_node(node, clock);
  }
}

/* Advances `clock` from the start of `graph`, which is scheduled, to its end. */
static CUresult run_graph(CUgraph graph, struct vector_clock *clock) {
  const struct vector_clock start_clock = *clock;
  AUTO_FREE struct vector_clock *node_clocks =
      require_allocation(malloc((graph->nodes.count + 1) * sizeof *node_clocks));
  CUresult result = CUDA_SUCCESS;
  graph->launch_count++;
  FOR_EACH_NODE(node, graph->schedule) {
    struct vector_clock *node_clock = &node_clocks[node->index];
    *node_clock = start_clock;
    FOR_EACH_NODE(dependency, node->dependencies) {
      join_clock(node_clock, &node_clocks[dependency->index]);
    }
    result = run_node(node, node_clock);
    join_clock(clock, node_clock);
    if (result) break;
  }
  if (!--graph->launch_count && graph->is_destruction_pending) destroy_graph(graph);
  return result;
}

API cuGraphLaunch(CUgraphExec exec, CUstream stream) {
  REQUIRE_WORK_STREAM(stream);
  RETURN_IF_ERROR(check_exec(exec));
  if (stream->capture) return reject_in_capture(stream, "launches a graph in");
  join_implicit_clocks(stream);
  join_clock(&stream->clock, &exec->clock);
  RETURN_IF_ERROR(check_unfreed_allocations(
      exec->graph, exec->flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH, stream));
  reset_conditions(exec->graph);
  struct vector_clock clock = stream->clock;
  CUresult result = run_graph(exec->graph, &clock);
  exec->clock = clock;
  wait_in_stream(stream, &clock);
  return result;
}
