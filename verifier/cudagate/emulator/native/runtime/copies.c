/* The runtime's copies and fills, with the driver's bounds checks. */

/* A synchronous copy returns the fault of an earlier launch, unless it is from device to device. */
static cudaError_t wait_before_copy(enum cudaMemcpyKind kind) {
  return kind == cudaMemcpyDeviceToDevice ? cudaSuccess
                                          : check_context() ?: convert_result(deliver_fault());
}

/* Sets `*flags` to those of a direction. The first four have the values of the driver's flags. */
static cudaError_t parse_copy_kind(enum cudaMemcpyKind kind, enum copy_flags *flags) {
  *flags = kind == cudaMemcpyDefault ? 0 : (enum copy_flags)kind;
  return (unsigned)kind > cudaMemcpyDefault ? set_error(cudaErrorInvalidMemcpyDirection)
                                            : cudaSuccess;
}

RUNTIME_API cudaMemcpy2DAsync(void *destination, size_t destination_pitch, const void *source,
                              size_t source_pitch, size_t width, size_t height,
                              enum cudaMemcpyKind kind, cudaStream_t stream) {
  ENTER_CONTEXT;
  if (width > destination_pitch || width > source_pitch)
    return set_error(cudaErrorInvalidPitchValue);
  struct memory_copy copy = {{(uintptr_t)destination, destination_pitch},
                             {(uintptr_t)source, source_pitch},
                             {width, height, 1}};
  return parse_copy_kind(kind, &copy.flags) ?: convert_result(copy_pitched_memory(copy, stream));
}

RUNTIME_API cudaMemcpyAsync(void *destination, const void *source, size_t size,
                            enum cudaMemcpyKind kind, cudaStream_t stream) {
  SELECT_RUNTIME_VERSION();
  return cudaMemcpy2DAsync(destination, size, source, size, size, 1, kind, stream);
}

RUNTIME_API cudaMemcpy(void *destination, const void *source, size_t size,
                       enum cudaMemcpyKind kind) {
  SELECT_RUNTIME_VERSION();
  return wait_before_copy(kind)
             ?: cudaMemcpyAsync(destination, source, size, kind, SYNCHRONOUS_CALL);
}

RUNTIME_API cudaMemcpy2D(void *destination, size_t destination_pitch, const void *source,
                         size_t source_pitch, size_t width, size_t height,
                         enum cudaMemcpyKind kind) {
  return wait_before_copy(kind)
             ?: cudaMemcpy2DAsync(destination, destination_pitch, source, source_pitch, width,
                                  height, kind, SYNCHRONOUS_CALL);
}

RUNTIME_API cudaMemcpyPeerAsync(void *destination, int destination_device, const void *source,
                                int source_device, size_t size, cudaStream_t stream) {
  ENTER_DEVICE(destination_device);
  if (!is_valid_device(source_device)) return set_error(cudaErrorInvalidDevice);
  return cudaMemcpyAsync(destination, source, size, cudaMemcpyDeviceToDevice, stream);
}

RUNTIME_API cudaMemcpyPeer(void *destination, int destination_device, const void *source,
                           int source_device, size_t size) {
  return cudaMemcpyPeerAsync(destination, destination_device, source, source_device, size,
                             SYNCHRONOUS_CALL);
}

RUNTIME_API cudaMemsetAsync(void *pointer, int value, size_t size, cudaStream_t stream) {
  ENTER_CONTEXT;
  return convert_result(cuMemsetD8Async((uintptr_t)pointer, value, size, stream));
}

RUNTIME_API cudaMemset2DAsync(void *pointer, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
  ENTER_CONTEXT;
  return convert_result(cuMemsetD2D8Async((uintptr_t)pointer, pitch, value, width, height, stream));
}

RUNTIME_API cudaMemset3DAsync(struct cudaPitchedPtr volume, int value, struct cudaExtent extent,
                              cudaStream_t stream) {
  ENTER_CONTEXT;
  struct memory_fill fill = {{(uintptr_t)volume.ptr, volume.pitch, volume.pitch * volume.ysize},
                             {extent.width, extent.height, extent.depth},
                             value,
                             1};
  return convert_result(fill_pitched_memory(fill, stream));
}

RUNTIME_API cudaMemset(void *pointer, int value, size_t size) {
  return cudaMemsetAsync(pointer, value, size, SYNCHRONOUS_CALL);
}
RUNTIME_API cudaMemset2D(void *pointer, size_t pitch, int value, size_t width, size_t height) {
  return cudaMemset2DAsync(pointer, pitch, value, width, height, SYNCHRONOUS_CALL);
}
RUNTIME_API cudaMemset3D(struct cudaPitchedPtr volume, int value, struct cudaExtent extent) {
  return cudaMemset3DAsync(volume, value, extent, SYNCHRONOUS_CALL);
}
