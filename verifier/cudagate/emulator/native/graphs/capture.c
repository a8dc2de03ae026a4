/* Stream capture: its start and end, its streams and events, and the calls that it forbids. */

/* A stream that takes part in a capture. */
struct capture_member {
  struct capture *capture;
  CUstream stream;               /* null once it is destroyed */
  struct node_list dependencies; /* of its next node */
  CUgraphEdgeData *edge_data;    /* zeros, for the latest query */
  struct capture_member *next;
};

/* The state of a stream when it recorded an event. */
struct captured_event {
  CUevent event;
  struct node_list dependencies;
  struct captured_event *next;
};

static struct capture {
  uint64_t id;
  CUstreamCaptureMode mode;
  pthread_t thread;
  CUgraph graph;
  bool owns_graph, is_invalidated;
  struct capture_member *origin, *members;
  struct captured_event *events;
  struct node_list dropped_nodes; /* replaced as dependencies, so they need no join */
  struct capture *next;
} *active_captures;

static __thread CUstreamCaptureMode thread_capture_mode;

#define REPORT_CAPTURE_ERROR(result, ...) \
  REPORT_REJECTION(KIND_INVALID_HANDLE, CUDA_ERROR_##result, NO_SITE, "the host code " __VA_ARGS__)

/* Only the first error of a capture is reported, since it causes the later ones. */
#define INVALIDATE_CAPTURE(capture, result, ...) \
  ((capture)->is_invalidated                     \
       ? CUDA_ERROR_##result                     \
       : ((capture)->is_invalidated = true, REPORT_CAPTURE_ERROR(result, __VA_ARGS__)))

static CUresult reject_in_capture(CUstream stream, const char *action) {
  return INVALIDATE_CAPTURE(stream->capture->capture, STREAM_CAPTURE_UNSUPPORTED,
                            "%s a stream that is being captured", action);
}

/* Returns a capture for which `stream` would wait implicitly, or null. */
static struct capture *find_implicit_capture(CUstream stream) {
  if (stream->type != STREAM_LEGACY) return NULL;
  for (struct capture *capture = active_captures; capture; capture = capture->next)
    for (struct capture_member *member = capture->members; member; member = member->next)
      if (member->stream && member->stream->device == stream->device && is_blocking(member->stream))
        return capture;
  return NULL;
}

static CUresult check_capture_allows_work(CUstream stream) {
  struct capture *capture = find_implicit_capture(stream);
  if (capture)
    return INVALIDATE_CAPTURE(capture, STREAM_CAPTURE_IMPLICIT,
                              "uses the legacy default stream while a blocking stream is being "
                              "captured; use the captured stream");
  return stream->capture && stream->capture->capture->is_invalidated
             ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
             : CUDA_SUCCESS;
}

/* For a call that takes effect at once, which only some capture modes allow. */
static CUresult check_capture_allows_unsafe_call(const char *action) {
  CUresult result = CUDA_SUCCESS;
  for (struct capture *capture = active_captures; capture; capture = capture->next) {
    const bool is_forbidden = pthread_equal(capture->thread, pthread_self())
                                  ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
                                        thread_capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED
                                  : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                        thread_capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (is_forbidden)
      result = INVALIDATE_CAPTURE(capture, STREAM_CAPTURE_UNSUPPORTED,
                                  "%s during a stream capture whose mode forbids that", action);
  }
  return result;
}

/* Under the emulator, PyTorch runs its own ops on the CPU, and has no pool to keep the tensors of a
   graph allocated. So a capture that needs either is unsupported, and no fault of the program. */
static bool is_torch_adapted;

static void abandon_torch_captures(void) {
  REPORT_UNSUPPORTED(NO_SITE, "the emulator cannot capture PyTorch's own ops or allocations");
  for (struct capture *capture = active_captures; capture; capture = capture->next)
    capture->is_invalidated = true;
}

static CUresult check_capture_allows_allocation(const char *action) {
  if (!is_torch_adapted) return check_capture_allows_unsafe_call(action);
  if (active_captures) abandon_torch_captures();
  return CUDA_SUCCESS;
}

static CUresult check_capture_allows_stream_wait(CUstream stream) {
  if (stream->capture) return reject_in_capture(stream, "waits for or queries");
  return check_capture_allows_work(stream)
             ?: check_capture_allows_unsafe_call("waits for or queries a stream");
}

static CUresult check_capture_allows_device_wait(void) {
  for (struct capture *capture = active_captures; capture; capture = capture->next)
    for (struct capture_member *member = capture->members; member; member = member->next)
      if (member->stream && member->stream->device == get_current_context()->device)
        return reject_in_capture(member->stream, "synchronizes a device with");
  return CUDA_SUCCESS;
}

/* Returns the active capture that recorded `event` last, or null. */
static struct capture *find_event_capture(CUevent event) {
  struct capture *capture = active_captures;
  while (capture && capture->id != event->capture_id) capture = capture->next;
  return capture;
}

static bool is_captured_event(CUevent event) { return find_event_capture(event); }

static CUresult check_capture_allows_event_wait(CUevent event) {
  struct capture *capture = find_event_capture(event);
  return capture ? INVALIDATE_CAPTURE(capture, CAPTURED_EVENT,
                                      "waits for or queries an event that a capture recorded")
                 : check_capture_allows_unsafe_call("waits for or queries an event");
}

static struct capture_member *join_capture(struct capture *capture, CUstream stream) {
  struct capture_member *member = allocate_zeroed(sizeof *member);
  *member = (struct capture_member){capture, stream, .next = capture->members};
  return stream->capture = capture->members = member;
}

/* Adds a node with `work` after the earlier ones of `stream`. */
static CUresult capture_work(struct node_work work, CUstream stream) {
  struct node_list *dependencies = &stream->capture->dependencies;
  CUgraphNode node;
  const struct node_position position = {&node, stream->capture->capture->graph,
                                         dependencies->nodes, dependencies->count};
  CUresult result = check_position(position) ?: insert_node(position, work);
  if (result) {
    release_work(work);
    return result;
  }
  dependencies->count = 0;
  append_node(dependencies, node);
  return CUDA_SUCCESS;
}

static struct node_list *get_event_dependencies(struct capture *capture, CUevent event) {
  struct captured_event **link = &capture->events;
  while (*link && (*link)->event != event) link = &(*link)->next;
  if (!*link) (*link = allocate_zeroed(sizeof **link))->event = event;
  return &(*link)->dependencies;
}

static CUresult capture_event_record(CUevent event, CUstream stream, unsigned flags) {
  struct node_work work;
  if (flags & CU_EVENT_RECORD_EXTERNAL)
    return parse_event_record(event, &work) ?: capture_work(work, stream);
  const struct capture_member *member = stream->capture;
  struct node_list *dependencies = get_event_dependencies(member->capture, event);
  dependencies->count = 0;
  merge_nodes(dependencies, member->dependencies.nodes, member->dependencies.count);
  event->capture_id = member->capture->id;
  event->record_time = (struct timespec){0};
  return CUDA_SUCCESS;
}

/* `stream` is capturing, or `event` is captured. */
static CUresult capture_event_wait(CUevent event, CUstream stream, unsigned flags) {
  struct node_work work;
  if (flags & CU_EVENT_WAIT_EXTERNAL)
    return stream->capture ? parse_event_wait(event, &work) ?: capture_work(work, stream)
                           : CUDA_ERROR_ILLEGAL_STATE;
  struct capture *capture = find_event_capture(event);
  if (!capture && !event->record_time.tv_sec) return CUDA_SUCCESS;
  if (!capture)
    return INVALIDATE_CAPTURE(stream->capture->capture, STREAM_CAPTURE_ISOLATION,
                              "makes a captured stream wait for an event from outside the "
                              "capture; pass cudaEventWaitExternal");
  if (stream->type == STREAM_LEGACY)
    return INVALIDATE_CAPTURE(capture, STREAM_CAPTURE_IMPLICIT,
                              "makes the legacy default stream wait for a captured event");
  if (stream->capture && stream->capture->capture != capture)
    return INVALIDATE_CAPTURE(stream->capture->capture, STREAM_CAPTURE_MERGE,
                              "makes a captured stream wait for an event of another capture");
  const struct node_list *dependencies = get_event_dependencies(capture, event);
  merge_nodes(&(stream->capture ?: join_capture(capture, stream))->dependencies,
              dependencies->nodes, dependencies->count);
  return CUDA_SUCCESS;
}

/* `graph` is null for a new one. */
static CUresult begin_capture(CUstream stream, CUgraph graph, CUstreamCaptureMode mode,
                              const CUgraphNode *dependencies, size_t count) {
  static uint64_t last_id;
  REQUIRE_STREAM(stream);
  if (mode > CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_INVALID_VALUE;
  if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
  if (stream->type == STREAM_LEGACY)
    return REPORT_CAPTURE_ERROR(STREAM_CAPTURE_UNSUPPORTED,
                                "starts a capture of the legacy default stream; create a stream");
  struct capture *capture = allocate_zeroed(sizeof *capture);
  *capture = (struct capture){++last_id,
                              mode,
                              pthread_self(),
                              graph ?: create_graph(true),
                              .owns_graph = !graph,
                              .next = active_captures};
  capture->origin = join_capture(active_captures = capture, stream);
  merge_nodes(&capture->origin->dependencies, dependencies, count);
  return CUDA_SUCCESS;
}

API cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
  return begin_capture(stream, NULL, mode, NULL, 0);
}

API cuStreamBeginCapture(CUstream stream) {
  return cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_RELAXED);
}

API cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *dependencies,
                                const CUgraphEdgeData *edge_data, size_t count,
                                CUstreamCaptureMode mode) {
  REQUIRE_DRIVER;
  return check_graph_nodes(graph, dependencies, count)
             ?: begin_capture(stream, graph, mode, dependencies, count);
}

static void append_live_nodes(struct node_list *list, CUgraph graph, struct node_list nodes) {
  FOR_EACH_NODE(node, nodes) {
    if (node->handle.state == node_pool.live_state && node->graph == graph) append_node(list, node);
  }
}

/* Returns whether the origin stream has waited for the last node of every other stream. */
static bool is_joined(const struct capture *capture) {
  AUTO_FREE bool *is_reached = allocate_zeroed(capture->graph->nodes.count);
  struct node_list pending = {0};
  append_live_nodes(&pending, capture->graph, capture->origin->dependencies);
  append_live_nodes(&pending, capture->graph, capture->dropped_nodes);
  while (pending.count) {
    CUgraphNode node = pending.nodes[--pending.count];
    if (!is_reached[node->index]) append_live_nodes(&pending, capture->graph, node->dependencies);
    is_reached[node->index] = true;
  }
  bool is_complete = true;
  for (const struct capture_member *member = capture->members; member; member = member->next)
    append_live_nodes(&pending, capture->graph, member->dependencies);
  FOR_EACH_NODE(node, pending) is_complete &= is_reached[node->index];
  free(pending.nodes);
  return is_complete;
}

/* Returns the graph, or destroys an invalidated one and returns null. */
static CUgraph finish_capture(struct capture *capture) {
  struct capture **link = &active_captures;
  while (*link != capture) link = &(*link)->next;
  *link = capture->next;
  for (struct capture_member *member; (member = capture->members); free(member)) {
    if (member->stream) member->stream->capture = NULL;
    capture->members = member->next;
    free(member->dependencies.nodes);
    free(member->edge_data);
  }
  for (struct captured_event *event; (event = capture->events); free(event)) {
    capture->events = event->next;
    free(event->dependencies.nodes);
  }
  CUgraph graph = capture->is_invalidated ? NULL : capture->graph;
  if (capture->owns_graph) capture->graph->is_owned = false;
  if (capture->owns_graph && !graph) destroy_graph(capture->graph);
  free(capture->dropped_nodes.nodes);
  free(capture);
  return graph;
}

/* Call this before `stream` is destroyed. */
static void remove_from_capture(CUstream stream) {
  struct capture_member *member = stream->capture;
  if (!member) return;
  member->stream = NULL;
  stream->capture = NULL;
  if (member != member->capture->origin) return;
  member->capture->is_invalidated = true;
  finish_capture(member->capture);
}

static CUresult check_capture_result(struct capture *capture) {
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
      !pthread_equal(capture->thread, pthread_self()))
    return INVALIDATE_CAPTURE(capture, STREAM_CAPTURE_WRONG_THREAD,
                              "ends a capture in another thread than the one that started it");
  if (capture->is_invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  RETURN_IF_ERROR(check_graph(capture->graph));
  if (is_joined(capture)) return CUDA_SUCCESS;
  return INVALIDATE_CAPTURE(capture, STREAM_CAPTURE_UNJOINED,
                            "ends a capture before its origin stream waits for every other stream");
}

/* A fault of the context does not keep a capture from ending. */
API cuStreamEndCapture(CUstream stream, CUgraph *output) {
  REQUIRE_DRIVER;
  if (output) *output = NULL;
  RETURN_IF_ERROR(context_depth ? resolve_stream(&stream, NO_SITE) : CUDA_ERROR_INVALID_CONTEXT);
  if (!stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
  struct capture *capture = stream->capture->capture;
  if (stream->capture != capture->origin)
    return INVALIDATE_CAPTURE(capture, STREAM_CAPTURE_UNMATCHED,
                              "ends a capture in another stream than the one that started it");
  CUresult result = check_capture_result(capture);
  capture->is_invalidated = result != CUDA_SUCCESS;
  CUgraph graph = finish_capture(capture);
  if (output) *output = graph;
  return result;
}

API cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                              CUgraph *graph, const CUgraphNode **dependencies,
                              const CUgraphEdgeData **edge_data, size_t *count) {
  REQUIRE_STREAM(stream);
  if (find_implicit_capture(stream)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  struct capture_member *member = stream->capture;
  if (!member) return SET_OUTPUT(status, CU_STREAM_CAPTURE_STATUS_NONE);
  if (id) *id = member->capture->id;
  if (member->capture->is_invalidated)
    return SET_OUTPUT(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
  if (graph) *graph = member->capture->graph;
  if (dependencies) *dependencies = member->dependencies.nodes;
  if (count) *count = member->dependencies.count;
  if (edge_data) {
    free(member->edge_data);
    *edge_data = member->edge_data =
        allocate_zeroed(member->dependencies.count * sizeof **edge_data);
  }
  return SET_OUTPUT(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

API cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                              CUgraph *graph, const CUgraphNode **dependencies, size_t *count) {
  return cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, NULL, count);
}

API cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id) {
  return cuStreamGetCaptureInfo_v2(stream, status, id, NULL, NULL, NULL);
}

API cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return cuStreamGetCaptureInfo(stream, status, NULL);
}

API cuStreamUpdateCaptureDependencies_v2(CUstream stream, CUgraphNode *dependencies,
                                         const CUgraphEdgeData *edge_data, size_t count,
                                         unsigned flags) {
  REQUIRE_WORK_STREAM(stream);
  struct capture_member *member = stream->capture;
  if (!member) return CUDA_ERROR_ILLEGAL_STATE;
  if (flags & ~CU_STREAM_SET_CAPTURE_DEPENDENCIES) return CUDA_ERROR_INVALID_VALUE;
  RETURN_IF_ERROR(check_graph_nodes(member->capture->graph, dependencies, count));
  /* `dependencies` may be the array that a query returned. */
  const struct node_list old = member->dependencies;
  member->dependencies = (struct node_list){0};
  merge_nodes(flags ? &member->capture->dropped_nodes : &member->dependencies, old.nodes,
              old.count);
  merge_nodes(&member->dependencies, dependencies, count);
  free(old.nodes);
  return CUDA_SUCCESS;
}

API cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode *dependencies, size_t count,
                                      unsigned flags) {
  return cuStreamUpdateCaptureDependencies_v2(stream, dependencies, NULL, count, flags);
}

API cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  if (!mode || *mode > CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_INVALID_VALUE;
  const CUstreamCaptureMode previous_mode = thread_capture_mode;
  thread_capture_mode = *mode;
  return SET_OUTPUT(mode, previous_mode);
}
