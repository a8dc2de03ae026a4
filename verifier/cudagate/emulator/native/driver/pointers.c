/* Calls that describe an address, and that register host memory. */

/* Writes `attribute` of `address`, which is in `region`, to `value`. Without a region it is 0. */
static CUresult get_pointer_attribute(void *value, CUpointer_attribute attribute,
                                      CUdeviceptr address, const struct region *region) {
  if (!value) return CUDA_ERROR_INVALID_VALUE;
  const struct region empty_region = {0}, *source = region ?: &empty_region;
  const bool is_managed = source->kind == REGION_MANAGED;
  const bool is_host_memory = source->kind != REGION_DEVICE && !is_managed;
  CUcontext context = get_current_context();
  if (!context || context->device != source->device) context = &primary_contexts[source->device];
#define WRITE_VALUE(Type, expression) \
  (*(Type *)value = region ? (Type)(expression) : 0, CUDA_SUCCESS)
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return WRITE_VALUE(CUcontext, context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return WRITE_VALUE(unsigned, is_host_memory ? 1 : 2);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return WRITE_VALUE(CUdeviceptr, address);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return WRITE_VALUE(void *, source->kind == REGION_DEVICE ? 0 : address);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return WRITE_VALUE(unsigned, is_managed);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return WRITE_VALUE(int, source->device);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return WRITE_VALUE(CUdeviceptr, source->address);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return WRITE_VALUE(size_t, source->storage.size);
    default:
      return REPORT_UNSUPPORTED(NO_SITE, "the emulator does not support pointer attribute %d",
                                (int)attribute);
  }
#undef WRITE_VALUE
}

API cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  REQUIRE_DRIVER;
  const struct region *region = find_live_region(address);
  if (!region || (attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER && region->kind == REGION_DEVICE))
    return CUDA_ERROR_INVALID_VALUE;
  return get_pointer_attribute(value, attribute, address, region);
}

API cuPointerGetAttributes(unsigned attribute_count, CUpointer_attribute *attributes, void **values,
                           CUdeviceptr address) {
  REQUIRE_DRIVER;
  const struct region *region = find_live_region(address);
  CUresult result = attributes && values ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  for (unsigned index = 0; !result && index < attribute_count; index++)
    result = get_pointer_attribute(values[index], attributes[index], address, region);
  return result;
}

API cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
  REQUIRE_CONTEXT;
  const struct region *region = find_live_region(address);
  if (!region) return CUDA_ERROR_NOT_FOUND;
  if (start) *start = region->address;
  if (size) *size = region->storage.size;
  return CUDA_SUCCESS;
}

API cuMemHostRegister_v2(void *pointer, size_t size, unsigned flags) {
  REQUIRE_CONTEXT;
  if (!pointer || !size || is_device_address((uintptr_t)pointer)) return CUDA_ERROR_INVALID_VALUE;
  const struct region *overlapping = find_overlapping_host_region((uintptr_t)pointer, size);
  if (overlapping && overlapping->kind == REGION_REGISTERED)
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  if (overlapping)
    return REPORT_UNSUPPORTED(NO_SITE, "the emulator cannot register memory that CUDA allocated");
  require_allocation(create_region(REGION_REGISTERED, size, pointer));
  return CUDA_SUCCESS;
}

API cuMemHostUnregister(void *pointer) {
  REQUIRE_CONTEXT;
  struct region *region = find_region((uintptr_t)pointer);
  if (!region || region->kind != REGION_REGISTERED) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  if (region->address != (uintptr_t)pointer) return CUDA_ERROR_INVALID_VALUE;
  wait_for_device(ALL_DEVICES);
  forget_accesses(region);
  destroy_region(region);
  return CUDA_SUCCESS;
}

API cuMemcpyAsync(CUdeviceptr destination, CUdeviceptr source, size_t size, CUstream stream) {
  return copy_memory(destination, source, size, 0, stream);
}

API cuMemcpy(CUdeviceptr destination, CUdeviceptr source, size_t size) {
  bool is_within_device = is_device_address(destination) && is_device_address(source);
  return (is_within_device ? CUDA_SUCCESS : deliver_fault())
             ?: cuMemcpyAsync(destination, source, size, SYNCHRONOUS_CALL);
}
