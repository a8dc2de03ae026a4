/* Graphs and nodes: their creation, copies and destruction. */

struct node_list {
  CUgraphNode *nodes;
  size_t count, capacity;
};

#define FOR_EACH_NODE(node, list)                     \
  for (CUgraphNode node, *node##_link = (list).nodes; \
       node##_link < (list).nodes + (list).count && (node = *node##_link); node##_link++)

/* Immutable bytes that the copies of a node share. */
struct payload {
  size_t reference_count, size;
  _Alignas(64) char bytes[];
};

/* What a node does. A library call has the type of a kernel, and no `kernel.function`. */
struct node_work {
  CUgraphNodeType type;
  CUcontext context; /* null if the node can run in any */
  union {
    struct {
      CUfunction function;
      struct launch launch; /* its arguments are in `payload` */
      int priority;
      void (*run_library_call)(const void *payload, void *stream);
    } kernel;
    struct memory_copy copy; /* `payload` has the caller's parameters, unless it was captured */
    struct memory_fill fill;
    CUDA_HOST_NODE_PARAMS host;
    CUevent event;
    CUDA_MEM_ALLOC_NODE_PARAMS allocation; /* its access descriptors are in `payload` */
    CUdeviceptr freed_address;
    struct {
      CUgraphConditionalHandle handle;
      CUgraphConditionalNodeType type;
    } condition;
  };
  struct payload *payload; /* may be null */
  CUgraph *graphs;         /* the child graph, or the bodies of a conditional node */
  unsigned graph_count;
};

struct CUgraphNode_st {
  struct handle handle;
  CUgraph graph;
  size_t index;           /* in `graph->nodes` */
  uint64_t id, source_id; /* unique in the process; `source_id` is that of the copied node */
  struct node_list dependencies;
  CUgraphEdgeData *edge_data; /* parallel to `dependencies`; every edge is a full dependency */
  struct node_work work;
  bool is_disabled;
};

struct CUgraph_st {
  struct handle handle;
  struct node_list nodes;    /* in the order of creation */
  struct node_list schedule; /* set by `schedule_graph` */
  struct user_reference *user_references;
  bool is_owned;         /* by a node, a capture or an executable graph */
  unsigned launch_count; /* of unfinished launches, whose host nodes release the driver's lock */
  bool is_destruction_pending;
  CUgraphExec last_exec;
};

static struct handle_pool graph_pool = {"graph", 0x6c69766567726170, sizeof(struct CUgraph_st)},
                          node_pool = {"graph node", 0x6c6976656e6f6465,
                                       sizeof(struct CUgraphNode_st)};

static CUresult check_graph(CUgraph graph) { return check_object(&graph_pool, graph); }
static CUresult check_node(CUgraphNode node) { return check_object(&node_pool, node); }

static void append_node(struct node_list *list, CUgraphNode node) {
  if (list->count == list->capacity)
    list->nodes = require_allocation(
        realloc(list->nodes, (list->capacity = list->capacity * 2 + 2) * sizeof node));
  list->nodes[list->count++] = node;
}

/* Returns `list->count` if `list` does not have `node`. */
static size_t find_node_index(const struct node_list *list, CUgraphNode node) {
  size_t index = 0;
  while (index < list->count && list->nodes[index] != node) index++;
  return index;
}

static bool contains_node(const struct node_list *list, CUgraphNode node) {
  return find_node_index(list, node) < list->count;
}

static void merge_nodes(struct node_list *list, const CUgraphNode *nodes, size_t count) {
  for (size_t index = 0; index < count; index++)
    if (!contains_node(list, nodes[index])) append_node(list, nodes[index]);
}

static void remove_node_at(struct node_list *list, size_t index) {
  memmove(list->nodes + index, list->nodes + index + 1, (--list->count - index) * sizeof(void *));
}

/* `data` may be null. */
static void add_edge(CUgraphNode from, CUgraphNode to, const CUgraphEdgeData *data) {
  append_node(&to->dependencies, from);
  to->edge_data =
      require_allocation(realloc(to->edge_data, to->dependencies.capacity * sizeof *data));
  to->edge_data[to->dependencies.count - 1] = data ? *data : (CUgraphEdgeData){0};
}

/* Returns false if there is no such edge. */
static bool remove_edge(CUgraphNode from, CUgraphNode to) {
  const size_t index = find_node_index(&to->dependencies, from);
  if (index == to->dependencies.count) return false;
  remove_node_at(&to->dependencies, index);
  memmove(to->edge_data + index, to->edge_data + index + 1,
          (to->dependencies.count - index) * sizeof *to->edge_data);
  return true;
}

/* `bytes` may be null. */
static struct payload *create_payload(const void *bytes, size_t size) {
  struct payload *payload = require_allocation(
      aligned_alloc(_Alignof(struct payload), (sizeof *payload + size + 63) & -64));
  *payload = (struct payload){1, size};
  if (bytes) memcpy(payload->bytes, bytes, size);
  return payload;
}

static CUgraph create_graph(bool is_owned) {
  CUgraph graph = create_handle(&graph_pool);
  graph->is_owned = is_owned;
  return graph;
}

/* The node takes over what `work` owns. */
static CUgraphNode create_node(CUgraph graph, struct node_work work) {
  static uint64_t last_id;
  CUgraphNode node = create_handle(&node_pool);
  node->graph = graph;
  node->index = graph->nodes.count;
  node->id = ++last_id;
  node->work = work;
  append_node(&graph->nodes, node);
  return node;
}

static CUgraph clone_graph(CUgraph original, bool is_owned) {
  CUgraph clone = create_graph(is_owned);
  FOR_EACH_NODE(node, original->nodes) {
    struct node_work work = node->work;
    if (work.payload) work.payload->reference_count++;
    if (work.graphs) work.graphs = allocate_zeroed(work.graph_count * sizeof *work.graphs);
    for (unsigned index = 0; index < work.graph_count; index++)
      work.graphs[index] = clone_graph(node->work.graphs[index], true);
    create_node(clone, work)->source_id = node->id;
  }
  FOR_EACH_NODE(node, original->nodes) {
    for (size_t index = 0; index < node->dependencies.count; index++)
      add_edge(clone->nodes.nodes[node->dependencies.nodes[index]->index],
               clone->nodes.nodes[node->index], &node->edge_data[index]);
  }
  copy_user_references(&clone->user_references, original->user_references);
  return clone;
}

static void destroy_graph(CUgraph graph);

static void release_work(struct node_work work) {
  if (work.payload && !--work.payload->reference_count) free(work.payload);
  for (unsigned index = 0; index < work.graph_count; index++) destroy_graph(work.graphs[index]);
  free(work.graphs);
}

static void destroy_node(CUgraphNode node) {
  release_work(node->work);
  free(node->dependencies.nodes);
  free(node->edge_data);
  destroy_handle(&node_pool, node);
}

static void destroy_graph(CUgraph graph) {
  if ((graph->is_destruction_pending = graph->launch_count > 0)) return;
  struct user_reference *user_references = graph->user_references;
  FOR_EACH_NODE(node, graph->nodes) destroy_node(node);
  free(graph->nodes.nodes);
  free(graph->schedule.nodes);
  destroy_handle(&graph_pool, graph);
  release_user_references(user_references);
}

enum {
  MEMORY_NODES = 1 << CU_GRAPH_NODE_TYPE_MEM_ALLOC | 1 << CU_GRAPH_NODE_TYPE_MEM_FREE,
  /* A graph with one of these cannot be cloned, and has one executable graph at a time. */
  UNIQUE_NODES = MEMORY_NODES | 1 << CU_GRAPH_NODE_TYPE_CONDITIONAL,
};

/* `type_mask` has bit `1 << type` for each type. Includes the nodes of nested graphs. */
static bool has_node_type(CUgraph graph, unsigned type_mask) {
  FOR_EACH_NODE(node, graph->nodes) {
    if (type_mask >> node->work.type & 1) return true;
    for (unsigned index = 0; index < node->work.graph_count; index++)
      if (has_node_type(node->work.graphs[index], type_mask)) return true;
  }
  return false;
}

/* Returns the copy of `original` in `clone` or in its nested graphs, or null. */
static CUgraphNode find_cloned_node(CUgraph clone, CUgraphNode original) {
  FOR_EACH_NODE(node, clone->nodes) {
    CUgraphNode found = node->source_id == original->id ? node : NULL;
    for (unsigned index = 0; !found && index < node->work.graph_count; index++)
      found = find_cloned_node(node->work.graphs[index], original);
    if (found) return found;
  }
  return NULL;
}

/* Sets the `schedule` of `graph` and of its nested graphs: the order of creation, except that a
   node follows its dependencies. Returns false if there is a cycle. */
static bool schedule_graph(CUgraph graph) {
  const size_t count = graph->nodes.count;
  AUTO_FREE CUgraphNode *stack = allocate_zeroed(count * sizeof *stack);
  AUTO_FREE struct {
    size_t visited_dependency_count;
    enum { UNVISITED, ON_STACK, SCHEDULED } state;
  } *visits = allocate_zeroed(count * sizeof *visits);
  graph->schedule.count = 0;
  FOR_EACH_NODE(start, graph->nodes) {
    for (unsigned index = 0; index < start->work.graph_count; index++)
      if (!schedule_graph(start->work.graphs[index])) return false;
    size_t depth = 0;
    if (visits[start->index].state == UNVISITED) stack[depth++] = start;
    while (depth) {
      CUgraphNode node = stack[depth - 1];
      __auto_type visit = &visits[node->index];
      visit->state = ON_STACK;
      if (visit->visited_dependency_count == node->dependencies.count) {
        visit->state = SCHEDULED;
        append_node(&graph->schedule, stack[--depth]);
        continue;
      }
      CUgraphNode dependency = node->dependencies.nodes[visit->visited_dependency_count++];
      if (visits[dependency->index].state == ON_STACK) return false;
      if (visits[dependency->index].state == UNVISITED) stack[depth++] = dependency;
    }
  }
  return true;
}
