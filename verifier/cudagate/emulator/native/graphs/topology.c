/* The calls that create, connect, query and destroy graphs and their nodes. */

API cuGraphCreate(CUgraph *graph, unsigned flags) {
  REQUIRE_DRIVER;
  return flags ? CUDA_ERROR_INVALID_VALUE : SET_OUTPUT(graph, create_graph(false));
}

API cuGraphDestroy(CUgraph graph) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_graph(graph));
  if (graph->is_owned) return CUDA_ERROR_INVALID_VALUE;
  destroy_graph(graph);
  return CUDA_SUCCESS;
}

API cuGraphClone(CUgraph *clone, CUgraph graph) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_graph(graph));
  if (has_node_type(graph, UNIQUE_NODES)) return CUDA_ERROR_NOT_SUPPORTED;
  return SET_OUTPUT(clone, clone_graph(graph, false));
}

API cuGraphNodeFindInClone(CUgraphNode *output, CUgraphNode original, CUgraph clone) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_node(original) ?: check_graph(clone));
  CUgraphNode node = find_cloned_node(clone, original);
  return node ? SET_OUTPUT(output, node) : CUDA_ERROR_INVALID_VALUE;
}

API cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_graph(graph) ?: check_user_object(object, count));
  if (flags & ~CU_GRAPH_USER_OBJECT_MOVE) return CUDA_ERROR_INVALID_VALUE;
  if (!flags) object->reference_count += count;
  get_user_reference(&graph->user_references, object)->count += count;
  return CUDA_SUCCESS;
}

API cuGraphReleaseUserObject(CUgraph graph, CUuserObject object, unsigned count) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_graph(graph) ?: check_user_object(object, count));
  struct user_reference *reference = get_user_reference(&graph->user_references, object);
  if (count > reference->count) return CUDA_ERROR_INVALID_VALUE;
  reference->count -= count;
  release_user_object(object, count);
  return CUDA_SUCCESS;
}

static CUresult check_graph_nodes(CUgraph graph, const CUgraphNode *nodes, size_t count) {
  RETURN_IF_ERROR(check_graph(graph));
  if (count && !nodes) return CUDA_ERROR_INVALID_VALUE;
  for (size_t index = 0; index < count; index++) {
    RETURN_IF_ERROR(check_node(nodes[index]));
    if (nodes[index]->graph != graph) return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

/* Where a call adds its node. `edge_data` may be null. */
struct node_position {
  CUgraphNode *output;
  CUgraph graph;
  const CUgraphNode *dependencies;
  size_t dependency_count;
  const CUgraphEdgeData *edge_data;
};

static CUresult check_position(struct node_position position) {
  const CUgraphNode *dependencies = position.dependencies;
  RETURN_IF_ERROR(check_graph_nodes(position.graph, dependencies, position.dependency_count));
  for (size_t index = 0; index < position.dependency_count; index++)
    if (contains_node(&(struct node_list){(CUgraphNode *)dependencies, index}, dependencies[index]))
      return CUDA_ERROR_INVALID_VALUE;
  return position.output ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* `position` is valid. */
static CUresult insert_node(struct node_position position, struct node_work work) {
  CUgraphNode node = create_node(position.graph, work);
  for (size_t index = 0; index < position.dependency_count; index++)
    add_edge(position.dependencies[index], node,
             position.edge_data ? &position.edge_data[index] : NULL);
  return SET_OUTPUT(position.output, node);
}

API cuGraphDestroyNode(CUgraphNode node) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_node(node));
  struct node_list *nodes = &node->graph->nodes;
  if (has_node_type(node->graph, MEMORY_NODES)) return CUDA_ERROR_INVALID_VALUE;
  remove_node_at(nodes, node->index);
  for (size_t index = 0; index < nodes->count; index++) {
    nodes->nodes[index]->index = index;
    remove_edge(node, nodes->nodes[index]);
  }
  destroy_node(node);
  return CUDA_SUCCESS;
}

API cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                              const CUgraphEdgeData *edge_data, size_t count) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_graph_nodes(graph, from, count) ?: check_graph_nodes(graph, to, count));
  for (size_t index = 0; index < count; index++) {
    if (from[index] == to[index] || contains_node(&to[index]->dependencies, from[index]))
      return CUDA_ERROR_INVALID_VALUE;
    add_edge(from[index], to[index], edge_data ? &edge_data[index] : NULL);
  }
  return CUDA_SUCCESS;
}

API cuGraphRemoveDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                 const CUgraphEdgeData *edge_data, size_t count) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_graph_nodes(graph, from, count) ?: check_graph_nodes(graph, to, count));
  if (count && has_node_type(graph, MEMORY_NODES)) return CUDA_ERROR_INVALID_VALUE;
  for (size_t index = 0; index < count; index++)
    if (!remove_edge(from[index], to[index])) return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}

API cuGraphAddDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                           size_t count) {
  return cuGraphAddDependencies_v2(graph, from, to, NULL, count);
}

API cuGraphRemoveDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                              size_t count) {
  return cuGraphRemoveDependencies_v2(graph, from, to, NULL, count);
}

/* The output arrays of a query, each with `*size` elements or null. Without any, it only counts. */
struct query {
  size_t *size;
  CUgraphNode *from, *to;
  CUgraphEdgeData *edge_data;
  size_t result_count;
  bool omits_edge_data;
};

static void add_query_result(struct query *query, CUgraphNode from, CUgraphNode to,
                             CUgraphEdgeData data) {
  const size_t index = query->result_count++;
  if (!query->size || !(query->from || query->to) || index >= *query->size) return;
  if (query->from) query->from[index] = from;
  if (query->to) query->to[index] = to;
  if (query->edge_data) query->edge_data[index] = data;
  query->omits_edge_data |= !query->edge_data && read_integer(&data, sizeof data);
}

static CUresult finish_query(struct query *query) {
  const size_t count = query->result_count;
  if (!query->size) return CUDA_ERROR_INVALID_VALUE;
  if (!query->from && !query->to) return SET_OUTPUT(query->size, count);
  while (query->result_count < *query->size)
    add_query_result(query, NULL, NULL, (CUgraphEdgeData){0});
  if (count < *query->size) *query->size = count;
  return query->omits_edge_data ? CUDA_ERROR_LOSSY_QUERY : CUDA_SUCCESS;
}

static CUresult query_nodes(CUgraph graph, struct query query, bool includes_only_roots) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(check_graph(graph));
  FOR_EACH_NODE(node, graph->nodes) {
    if (!includes_only_roots || !node->dependencies.count)
      add_query_result(&query, node, NULL, (CUgraphEdgeData){0});
  }
  return finish_query(&query);
}

API cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  return query_nodes(graph, (struct query){count, nodes}, false);
}

API cuGraphGetRootNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  return query_nodes(graph, (struct query){count, nodes}, true);
}

/* Returns the edges to `targets` that start at `source`, or at any node if it is null. */
static CUresult query_edges(struct node_list targets, CUgraphNode source, struct query query) {
  FOR_EACH_NODE(node, targets) {
    for (size_t index = 0; index < node->dependencies.count; index++)
      if (!source || node->dependencies.nodes[index] == source)
        add_query_result(&query, node->dependencies.nodes[index], node, node->edge_data[index]);
  }
  return finish_query(&query);
}

API cuGraphGetEdges_v2(CUgraph graph, CUgraphNode *from, CUgraphNode *to,
                       CUgraphEdgeData *edge_data, size_t *count) {
  REQUIRE_DRIVER;
  if (!from != !to) return CUDA_ERROR_INVALID_VALUE;
  return check_graph(graph)
             ?: query_edges(graph->nodes, NULL, (struct query){count, from, to, edge_data});
}

API cuGraphNodeGetDependencies_v2(CUgraphNode node, CUgraphNode *dependencies,
                                  CUgraphEdgeData *edge_data, size_t *count) {
  REQUIRE_DRIVER;
  return check_node(node)
             ?: query_edges((struct node_list){&node, 1}, NULL,
                            (struct query){count, dependencies, NULL, edge_data});
}

API cuGraphNodeGetDependentNodes_v2(CUgraphNode node, CUgraphNode *dependents,
                                    CUgraphEdgeData *edge_data, size_t *count) {
  REQUIRE_DRIVER;
  return check_node(node)
             ?: query_edges(node->graph->nodes, node,
                            (struct query){count, NULL, dependents, edge_data});
}

API cuGraphGetEdges(CUgraph graph, CUgraphNode *from, CUgraphNode *to, size_t *count) {
  return cuGraphGetEdges_v2(graph, from, to, NULL, count);
}

API cuGraphNodeGetDependencies(CUgraphNode node, CUgraphNode *dependencies, size_t *count) {
  return cuGraphNodeGetDependencies_v2(node, dependencies, NULL, count);
}

API cuGraphNodeGetDependentNodes(CUgraphNode node, CUgraphNode *dependents, size_t *count) {
  return cuGraphNodeGetDependentNodes_v2(node, dependents, NULL, count);
}

API cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) {
  REQUIRE_DRIVER;
  return check_node(node) ?: SET_OUTPUT(type, node->work.type);
}

/* Node numbers are those of the sanitizer's reports. */
static void print_graph(FILE *file, CUgraph graph) {
  static const char *const type_names[] = {
      "KERNEL",       "MEMCPY", "MEMSET", "HOST",      "GRAPH",    "EMPTY", "EVENT_WAIT",
      "EVENT_RECORD", "",       "",       "MEM_ALLOC", "MEM_FREE", "",      "CONDITIONAL"};
  fprintf(file, "subgraph \"cluster_%p\" {\n", (void *)graph);
  FOR_EACH_NODE(node, graph->nodes) {
    const struct node_work *work = &node->work;
    const bool has_function = work->type == CU_GRAPH_NODE_TYPE_KERNEL && work->kernel.function;
    fprintf(file, "node_%llu [label=\"%zu\\n%s\"];\n", (unsigned long long)node->id,
            node->index + 1,
            has_function ? work->kernel.function->site.kernel : type_names[work->type]);
    FOR_EACH_NODE(dependency, node->dependencies) {
      fprintf(file, "node_%llu -> node_%llu;\n", (unsigned long long)dependency->id,
              (unsigned long long)node->id);
    }
    for (unsigned index = 0; index < work->graph_count; index++)
      print_graph(file, work->graphs[index]);
  }
  fputs("}\n", file);
}

API cuGraphDebugDotPrint(CUgraph graph, const char *path, unsigned flags) {
  REQUIRE_DRIVER;
  RETURN_IF_ERROR(path ? check_graph(graph) : CUDA_ERROR_INVALID_VALUE);
  FILE *file = fopen(path, "we");
  if (!file) return CUDA_ERROR_OPERATING_SYSTEM;
  fputs("digraph dot {\n", file);
  print_graph(file, graph);
  fputs("}\n", file);
  return fclose(file) ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}
