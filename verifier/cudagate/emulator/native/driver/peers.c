/* Which devices can access an allocation. A kernel's access from any other device is a fault, and
   a copy works between any two. */

static CUresult check_location(const CUmemLocation *location) {
  if (!location || !location->type) return CUDA_ERROR_INVALID_VALUE;
  if (location->type != CU_MEM_LOCATION_TYPE_DEVICE)
    return REPORT_UNSUPPORTED(NO_SITE,
                              "the emulator supports pools and virtual memory only on a device, "
                              "and not in a location of type %d",
                              (int)location->type);
  return is_valid_device(location->id) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static CUresult check_allocation_properties(int type, CUmemLocation location,
                                            CUmemAllocationHandleType handle_types) {
  if (!type) return CUDA_ERROR_INVALID_VALUE;
  if (type == CU_MEM_ALLOCATION_TYPE_PINNED &&
      handle_types <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
    return check_location(&location);
  return REPORT_UNSUPPORTED(
      NO_SITE, "the emulator does not support allocation type %d with the handle types %#x", type,
      (unsigned)handle_types);
}

static void note_read_only_access(void) {
  record_message((struct event){.kind = "unchecked"},
                 "a write to memory with read-only access is not detected");
}

/* `accessor_mask` has bit `1 << device` for each device with access. */
static CUresult apply_access_descriptors(uint32_t *accessor_mask,
                                         const CUmemAccessDesc *descriptors, size_t count) {
  if (count && !descriptors) return CUDA_ERROR_INVALID_VALUE;
  for (const CUmemAccessDesc *descriptor = descriptors; count--; descriptor++) {
    RETURN_IF_ERROR(check_location(&descriptor->location));
    if (descriptor->flags == CU_MEM_ACCESS_FLAGS_PROT_READ) note_read_only_access();
    *accessor_mask &= ~(1u << descriptor->location.id);
    *accessor_mask |= (descriptor->flags & 1u) << descriptor->location.id;
  }
  return CUDA_SUCCESS;
}

static CUmemAccess_flags get_access(uint32_t accessor_mask, const CUmemLocation *location) {
  return accessor_mask >> location->id & 1 ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                           : CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

/* Lets `device` access what cuMemAlloc allocates on `peer`, or ends that. */
static void set_peer_access(CUdevice device, CUdevice peer, bool is_enabled) {
  peer_masks[peer] = (peer_masks[peer] & ~(1u << device)) | (unsigned)is_enabled << device;
  FOR_EACH_DEVICE_REGION(region) {
    if (region->device == peer && region->follows_peer_access) apply_peer_access(region);
  }
}

static void reset_peer_access(CUdevice device) {
  for (CUdevice peer = 0; peer < machine.device_count; peer++) {
    set_peer_access(device, peer, false);
    set_peer_access(peer, device, false);
  }
}

static CUresult switch_peer_access(CUdevice peer, bool is_enabled) {
  const CUdevice device = get_current_context()->device;
  if (!is_valid_device(peer) || peer == device) return CUDA_ERROR_INVALID_DEVICE;
  if ((peer_masks[peer] >> device & 1) == is_enabled)
    return is_enabled ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
  set_peer_access(device, peer, is_enabled);
  return CUDA_SUCCESS;
}

static CUresult switch_context_access(CUcontext peer, bool is_enabled) {
  REQUIRE_CONTEXT;
  if (!peer || peer == get_current_context()) return CUDA_ERROR_INVALID_CONTEXT;
  if (peer->device == get_current_context()->device) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  return switch_peer_access(peer->device, is_enabled);
}

API cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return flags ? CUDA_ERROR_INVALID_VALUE : switch_context_access(peer, true);
}

API cuCtxDisablePeerAccess(CUcontext peer) { return switch_context_access(peer, false); }

API cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute attribute, CUdevice source,
                            CUdevice destination) {
  REQUIRE_DEVICE(source);
  if (!is_valid_device(destination) || source == destination) return CUDA_ERROR_INVALID_DEVICE;
  if (!attribute) return CUDA_ERROR_INVALID_VALUE;
  return SET_OUTPUT(value, attribute > CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK &&
                               attribute <= CU_DEVICE_P2P_ATTRIBUTE_CUDA_ARRAY_ACCESS_SUPPORTED);
}

API cuMemcpyPeerAsync(CUdeviceptr destination, CUcontext destination_context, CUdeviceptr source,
                      CUcontext source_context, size_t size, CUstream stream) {
  if (!destination_context || !source_context) return CUDA_ERROR_INVALID_CONTEXT;
  return cuMemcpyDtoDAsync_v2(destination, source, size, stream);
}

API cuMemcpyPeer(CUdeviceptr destination, CUcontext destination_context, CUdeviceptr source,
                 CUcontext source_context, size_t size) {
  return cuMemcpyPeerAsync(destination, destination_context, source, source_context, size,
                           SYNCHRONOUS_CALL);
}
