/* The runtime's 3-D copies, and its copies to and from arrays. */

/* An array is on the device, so `kind` must not say that its side is the host. */
static cudaError_t parse_array_copy_kind(struct copy_operand destination,
                                         struct copy_operand source, enum cudaMemcpyKind kind,
                                         enum copy_flags *flags) {
  const enum copy_flags array_flags =
      destination.is_array * COPY_TO_DEVICE | source.is_array * COPY_FROM_DEVICE;
  cudaError_t error = parse_copy_kind(kind, flags);
  return error
             ?: kind != cudaMemcpyDefault && array_flags & ~*flags
                ? set_error(cudaErrorInvalidMemcpyDirection)
                : cudaSuccess;
}

static bool has_valid_pitch(struct copy_operand operand, struct pitched_extent extent) {
  return operand.is_array || extent.width <= operand.pitch ||
         (extent.height <= 1 && extent.depth <= 1);
}

static cudaError_t describe_copy(struct copy_operand destination, struct copy_operand source,
                                 struct pitched_extent extent, enum cudaMemcpyKind kind,
                                 struct memory_copy *copy) {
  *copy = (struct memory_copy){.extent = extent};
  if (!has_valid_pitch(destination, extent) || !has_valid_pitch(source, extent))
    return set_error(cudaErrorInvalidPitchValue);
  return parse_array_copy_kind(destination, source, kind, &copy->flags)
             ?: convert_result(locate_operands(destination, source, copy));
}

/* Exactly one of `array` and `memory` must be set. In an array, `position.x` counts texels. */
static CUresult parse_volume_operand(CUarray array, struct cudaPitchedPtr memory,
                                     struct cudaPos position, struct copy_operand *operand,
                                     size_t *texel_size) {
  *operand = (struct copy_operand){array,      array,      (uintptr_t)memory.ptr, position.x,
                                   position.y, position.z, memory.pitch,          memory.ysize};
  if (!array == !memory.ptr) return CUDA_ERROR_INVALID_VALUE;
  if (!array) return CUDA_SUCCESS;
  CUresult result = check_array(array);
  if (result) return result;
  if (*texel_size && *texel_size != get_texel_size(array->format)) return CUDA_ERROR_INVALID_VALUE;
  operand->x *= *texel_size = get_texel_size(array->format);
  return CUDA_SUCCESS;
}

/* The extent's width counts texels if either side is an array, and otherwise bytes. */
static cudaError_t parse_runtime_copy_3d(const struct cudaMemcpy3DParms *parameters,
                                         struct memory_copy *copy) {
  if (!parameters) return set_error(cudaErrorInvalidValue);
  struct pitched_extent extent = {parameters->extent.width, parameters->extent.height,
                                  parameters->extent.depth};
  struct copy_operand destination = {0}, source = {0};
  size_t texel_size = 0;
  CUresult result = CUDA_SUCCESS;
  if (!is_empty_extent(extent))
    result = parse_volume_operand((CUarray)parameters->dstArray, parameters->dstPtr,
                                  parameters->dstPos, &destination, &texel_size)
                 ?: parse_volume_operand((CUarray)parameters->srcArray, parameters->srcPtr,
                                         parameters->srcPos, &source, &texel_size);
  extent.width *= texel_size ?: 1;
  return convert_result(result)
             ?: describe_copy(destination, source, extent, parameters->kind, copy);
}

RUNTIME_API cudaMemcpy3DAsync(const struct cudaMemcpy3DParms *parameters, cudaStream_t stream) {
  ENTER_CONTEXT;
  struct memory_copy copy;
  return parse_runtime_copy_3d(parameters, &copy) ?: convert_result(submit_copy(copy, stream));
}

RUNTIME_API cudaMemcpy3DPeerAsync(const struct cudaMemcpy3DPeerParms *peer, cudaStream_t stream) {
  ENTER_CONTEXT;
  if (!peer) return set_error(cudaErrorInvalidValue);
  if (!is_valid_device(peer->srcDevice) || !is_valid_device(peer->dstDevice))
    return set_error(cudaErrorInvalidDevice);
  const struct cudaMemcpy3DParms parameters = {
      peer->srcArray, peer->srcPos, peer->srcPtr, peer->dstArray,
      peer->dstPos,   peer->dstPtr, peer->extent, cudaMemcpyDeviceToDevice};
  return cudaMemcpy3DAsync(&parameters, stream);
}

RUNTIME_API cudaMemcpy3D(const struct cudaMemcpy3DParms *parameters) {
  SELECT_RUNTIME_VERSION();
  return cudaMemcpy3DAsync(parameters, SYNCHRONOUS_CALL);
}

RUNTIME_API cudaMemcpy3DPeer(const struct cudaMemcpy3DPeerParms *peer) {
  SELECT_RUNTIME_VERSION();
  return cudaMemcpy3DPeerAsync(peer, SYNCHRONOUS_CALL);
}

/* In the calls below, `x` and `width` count bytes. */

static cudaError_t copy_rectangle(struct copy_operand destination, struct copy_operand source,
                                  size_t width, size_t height, enum cudaMemcpyKind kind,
                                  cudaStream_t stream) {
  ENTER_CONTEXT;
  struct memory_copy copy;
  return describe_copy(destination, source, (struct pitched_extent){width, height, 1}, kind, &copy)
             ?: convert_result(submit_copy(copy, stream));
}

static cudaError_t copy_consecutive_bytes(struct copy_operand destination,
                                          struct copy_operand source, size_t size,
                                          enum cudaMemcpyKind kind, cudaStream_t stream) {
  ENTER_CONTEXT;
  enum copy_flags flags;
  return parse_array_copy_kind(destination, source, kind, &flags)
             ?: convert_result(copy_array_bytes(destination, source, size, flags, stream));
}

RUNTIME_API cudaMemcpy2DToArrayAsync(cudaArray_t array, size_t x, size_t y, const void *source,
                                     size_t pitch, size_t width, size_t height,
                                     enum cudaMemcpyKind kind, cudaStream_t stream) {
  SELECT_RUNTIME_VERSION();
  return copy_rectangle(ARRAY_OPERAND(array, x, y), LINEAR_OPERAND(source, pitch), width, height,
                        kind, stream);
}

RUNTIME_API cudaMemcpy2DToArray(cudaArray_t array, size_t x, size_t y, const void *source,
                                size_t pitch, size_t width, size_t height,
                                enum cudaMemcpyKind kind) {
  SELECT_RUNTIME_VERSION();
  return cudaMemcpy2DToArrayAsync(array, x, y, source, pitch, width, height, kind,
                                  SYNCHRONOUS_CALL);
}

RUNTIME_API cudaMemcpy2DFromArrayAsync(void *destination, size_t pitch, cudaArray_const_t array,
                                       size_t x, size_t y, size_t width, size_t height,
                                       enum cudaMemcpyKind kind, cudaStream_t stream) {
  SELECT_RUNTIME_VERSION();
  return copy_rectangle(LINEAR_OPERAND(destination, pitch), ARRAY_OPERAND(array, x, y), width,
                        height, kind, stream);
}

RUNTIME_API cudaMemcpy2DFromArray(void *destination, size_t pitch, cudaArray_const_t array,
                                  size_t x, size_t y, size_t width, size_t height,
                                  enum cudaMemcpyKind kind) {
  SELECT_RUNTIME_VERSION();
  return cudaMemcpy2DFromArrayAsync(destination, pitch, array, x, y, width, height, kind,
                                    SYNCHRONOUS_CALL);
}

RUNTIME_API cudaMemcpy2DArrayToArray(cudaArray_t destination, size_t destination_x,
                                     size_t destination_y, cudaArray_const_t source,
                                     size_t source_x, size_t source_y, size_t width, size_t height,
                                     enum cudaMemcpyKind kind) {
  SELECT_RUNTIME_VERSION();
  return copy_rectangle(ARRAY_OPERAND(destination, destination_x, destination_y),
                        ARRAY_OPERAND(source, source_x, source_y), width, height, kind,
                        SYNCHRONOUS_CALL);
}

RUNTIME_API cudaMemcpyToArrayAsync(cudaArray_t array, size_t x, size_t y, const void *source,
                                   size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  SELECT_RUNTIME_VERSION();
  return copy_consecutive_bytes(ARRAY_OPERAND(array, x, y), LINEAR_OPERAND(source, 0), size, kind,
                                stream);
}

RUNTIME_API cudaMemcpyToArray(cudaArray_t array, size_t x, size_t y, const void *source,
                              size_t size, enum cudaMemcpyKind kind) {
  SELECT_RUNTIME_VERSION();
  return cudaMemcpyToArrayAsync(array, x, y, source, size, kind, SYNCHRONOUS_CALL);
}

RUNTIME_API cudaMemcpyFromArrayAsync(void *destination, cudaArray_const_t array, size_t x, size_t y,
                                     size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  SELECT_RUNTIME_VERSION();
  return copy_consecutive_bytes(LINEAR_OPERAND(destination, 0), ARRAY_OPERAND(array, x, y), size,
                                kind, stream);
}

RUNTIME_API cudaMemcpyFromArray(void *destination, cudaArray_const_t array, size_t x, size_t y,
                                size_t size, enum cudaMemcpyKind kind) {
  SELECT_RUNTIME_VERSION();
  return cudaMemcpyFromArrayAsync(destination, array, x, y, size, kind, SYNCHRONOUS_CALL);
}

RUNTIME_API cudaMemcpyArrayToArray(cudaArray_t destination, size_t destination_x,
                                   size_t destination_y, cudaArray_const_t source, size_t source_x,
                                   size_t source_y, size_t size, enum cudaMemcpyKind kind) {
  SELECT_RUNTIME_VERSION();
  return copy_consecutive_bytes(ARRAY_OPERAND(destination, destination_x, destination_y),
                                ARRAY_OPERAND(source, source_x, source_y), size, kind,
                                SYNCHRONOUS_CALL);
}
