/* The attributes of streams, and the persisting L2 cache. They affect only performance. */

/* Returns null if a stream has no attribute `id`. */
static uint32_t *find_stream_attribute(CUstream stream, enum launch_attribute_id id) {
  switch (id) {
    case ATTRIBUTE_ACCESS_POLICY_WINDOW: return stream->attributes[0];
    case ATTRIBUTE_SYNCHRONIZATION_POLICY: return stream->attributes[1];
    case ATTRIBUTE_MEM_SYNC_DOMAIN_MAP: return stream->attributes[2];
    case ATTRIBUTE_MEM_SYNC_DOMAIN: return stream->attributes[3];
    case ATTRIBUTE_PRIORITY: return (uint32_t *)&stream->priority;
    default: return NULL;
  }
}

static CUresult copy_stream_attribute(void *destination, const void *source,
                                      enum launch_attribute_id id) {
  if (!destination || !source) return CUDA_ERROR_INVALID_VALUE;
  memcpy(destination, source,
         id == ATTRIBUTE_ACCESS_POLICY_WINDOW ? ACCESS_POLICY_WINDOW_SIZE : sizeof(uint32_t));
  return CUDA_SUCCESS;
}

API cuStreamGetAttribute(CUstream stream, CUstreamAttrID id, CUstreamAttrValue *value) {
  REQUIRE_STREAM(stream);
  return copy_stream_attribute(value, find_stream_attribute(stream, (int)id), (int)id);
}

API cuStreamSetAttribute(CUstream stream, CUstreamAttrID id, const CUstreamAttrValue *value) {
  REQUIRE_STREAM(stream);
  return copy_stream_attribute(find_stream_attribute(stream, (int)id), value, (int)id);
}

API cuStreamCopyAttributes(CUstream destination, CUstream source) {
  REQUIRE_STREAM(destination);
  RETURN_IF_ERROR(resolve_stream(&source, NO_SITE));
  memmove(destination->attributes, source->attributes, sizeof source->attributes);
  destination->priority = source->priority;
  return CUDA_SUCCESS;
}

API cuCtxResetPersistingL2Cache(void) {
  REQUIRE_CONTEXT;
  return CUDA_SUCCESS;
}
