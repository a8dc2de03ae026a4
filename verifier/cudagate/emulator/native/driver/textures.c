/* Texture and surface objects: converts their descriptors to the executor's `struct texture`. */

struct texture_object {
  struct texture texture; /* first, so that the result of `find_texture` can be cast */
  CUDA_RESOURCE_DESC resource;
  CUDA_TEXTURE_DESC sampler;
  CUDA_RESOURCE_VIEW_DESC view;
  bool has_view;
  bool is_always_normalized; /* by its format, whatever the sampler's flags */
};

static void bind_levels(struct texture *texture, const CUarray *levels, unsigned level_count) {
  const CUarray base = levels[0];
  texture->geometry = get_array_geometry(&base->descriptor);
  texture->format = base->format;
  if (texture->geometry.is_layered)
    texture->layer_count =
        base->slice_count / (texture->geometry.is_cubemap ? CUBEMAP_FACE_COUNT : 1);
  texture->level_count = level_count;
  for (unsigned index = 0; index < level_count; index++)
    texture->levels[index] = levels[index]->level;
}

/* The memory is checked when a kernel reads it, since a texture may extend beyond what is used. */
static CUresult check_texture_address(CUdeviceptr address) {
  const struct region *region = find_region(address);
  if (!region || !region->storage.data) {
    return REPORT_FAULT(region ? KIND_USE_AFTER_FREE : KIND_OUT_OF_BOUNDS, CUDA_ERROR_INVALID_VALUE,
                        NO_SITE,
                        "the host binds a texture to address %#llx, which is in %s allocation",
                        address, region ? "a freed" : "no");
  }
  if (address % TEXTURE_ALIGNMENT == 0) return CUDA_SUCCESS;
  return REPORT_FAULT(KIND_MISALIGNED, CUDA_ERROR_INVALID_VALUE, NO_SITE,
                      "the host binds a texture to address %#llx, which is not a multiple of %d",
                      address, TEXTURE_ALIGNMENT);
}

static CUresult bind_linear_memory(struct texture *texture, const CUDA_RESOURCE_DESC *resource) {
  const typeof(resource->res.linear) *memory = &resource->res.linear;
  CUresult result = parse_texel_format(memory->format, memory->numChannels, &texture->format)
                        ?: check_texture_address(memory->devPtr);
  if (result) return result;
  const size_t width = memory->sizeInBytes / get_texel_size(texture->format);
  if (!is_within_limit(width, MAX_TEXTURE1D_LINEAR_WIDTH)) return CUDA_ERROR_INVALID_VALUE;
  texture->geometry.dimension_count = 1;
  texture->is_linear_memory = true;
  texture->levels[0] = (struct texture_level){memory->devPtr, .size = {width, 1, 1}};
  return CUDA_SUCCESS;
}

static CUresult bind_pitched_memory(struct texture *texture, const CUDA_RESOURCE_DESC *resource) {
  const typeof(resource->res.pitch2D) *memory = &resource->res.pitch2D;
  CUresult result = parse_texel_format(memory->format, memory->numChannels, &texture->format)
                        ?: check_texture_address(memory->devPtr);
  if (result) return result;
  if (memory->pitchInBytes % TEXTURE_PITCH_ALIGNMENT)
    return REPORT_FAULT(
        KIND_MISALIGNED, CUDA_ERROR_INVALID_VALUE, NO_SITE,
        "the host binds a texture with a pitch of %zu bytes, which is not a multiple of %d",
        memory->pitchInBytes, TEXTURE_PITCH_ALIGNMENT);
  if (!memory->width || !memory->height ||
      !is_within_limit(memory->width, MAX_TEXTURE2D_LINEAR_WIDTH) ||
      !is_within_limit(memory->height, MAX_TEXTURE2D_LINEAR_HEIGHT) ||
      !is_within_limit(memory->pitchInBytes, MAX_TEXTURE2D_LINEAR_PITCH) ||
      memory->width * get_texel_size(texture->format) > memory->pitchInBytes)
    return CUDA_ERROR_INVALID_VALUE;
  texture->geometry.dimension_count = 2;
  texture->levels[0] = (struct texture_level){
      memory->devPtr, memory->pitchInBytes, 0, {memory->width, memory->height, 1}};
  return CUDA_SUCCESS;
}

/* Sets the fields of `texture` that describe its memory, and clears the others. */
static CUresult bind_resource(struct texture *texture, const CUDA_RESOURCE_DESC *resource) {
  const CUmipmappedArray mipmap = resource->res.mipmap.hMipmappedArray;
  CUresult result = CUDA_ERROR_INVALID_VALUE;
  *texture = (struct texture){.layer_count = 1, .level_count = 1};
  switch (resource->resType) {
    case CU_RESOURCE_TYPE_LINEAR: return bind_linear_memory(texture, resource);
    case CU_RESOURCE_TYPE_PITCH2D: return bind_pitched_memory(texture, resource);
    case CU_RESOURCE_TYPE_ARRAY:
      if (!(result = check_array(resource->res.array.hArray)))
        bind_levels(texture, &resource->res.array.hArray, 1);
      break;
    case CU_RESOURCE_TYPE_MIPMAPPED_ARRAY:
      texture->is_mipmapped = true;
      if (!(result = check_handle(&mipmap_pool, mipmap, NO_SITE)))
        bind_levels(texture, mipmap->levels, mipmap->level_count);
  }
  return result;
}

/* Restricts `texture` to the levels and layers of `view`, and gives it the view's format. */
static CUresult apply_view(struct texture *texture, const CUDA_RESOURCE_VIEW_DESC *view) {
  if (view->format > CU_RES_VIEW_FORMAT_FLOAT_4X32)
    return REPORT_UNSUPPORTED(NO_SITE,
                              "the emulator does not support the compressed view format %#x",
                              (unsigned)view->format);
  if (view->format != CU_RES_VIEW_FORMAT_NONE) {
    const struct channel_format *channel = &channel_formats[(view->format - 1) / 3];
    const struct texel_format format = {channel->type, channel->size, 1 << (view->format - 1) % 3};
    if (get_texel_size(format) != get_texel_size(texture->format)) return CUDA_ERROR_INVALID_VALUE;
    texture->format = format;
  }
  if (view->width != texture->levels[0].size[0] || view->firstMipmapLevel > view->lastMipmapLevel ||
      view->lastMipmapLevel >= texture->level_count || view->firstLayer > view->lastLayer ||
      view->lastLayer >= texture->layer_count)
    return CUDA_ERROR_INVALID_VALUE;
  const size_t first_slice =
      view->firstLayer * (texture->geometry.is_cubemap ? CUBEMAP_FACE_COUNT : 1);
  texture->level_count = view->lastMipmapLevel - view->firstMipmapLevel + 1;
  texture->layer_count = view->lastLayer - view->firstLayer + 1;
  for (unsigned index = 0; index < texture->level_count; index++) {
    texture->levels[index] = texture->levels[view->firstMipmapLevel + index];
    texture->levels[index].address += first_slice * texture->levels[index].slice_pitch;
  }
  return CUDA_SUCCESS;
}

static bool is_valid_sampler(const CUDA_TEXTURE_DESC *sampler) {
  const CUaddress_mode *modes = sampler->addressMode;
  return (unsigned)(modes[0] | modes[1] | modes[2]) <= CU_TR_ADDRESS_MODE_BORDER &&
         (unsigned)(sampler->filterMode | sampler->mipmapFilterMode) <= CU_TR_FILTER_MODE_LINEAR;
}

/* Sets the fields of the texture that come from `object->sampler`. */
static void apply_sampler(struct texture_object *object) {
  const CUDA_TEXTURE_DESC *sampler = &object->sampler;
  struct texture *texture = &object->texture;
  struct texel_format *format = &texture->format;
  const bool is_normalized = sampler->flags & CU_TRSF_NORMALIZED_COORDINATES;
  format->is_normalized =
      object->is_always_normalized || (!(sampler->flags & CU_TRSF_READ_AS_INTEGER) &&
                                       format->type != CHANNEL_FLOAT && format->channel_size < 4);
  texture->is_srgb = sampler->flags & CU_TRSF_SRGB && format->is_normalized &&
                     format->type == CHANNEL_UNSIGNED && format->channel_size == 1;
  texture->is_seamless = sampler->flags & CU_TRSF_SEAMLESS_CUBEMAP && texture->geometry.is_cubemap;
  texture->has_normalized_coordinates =
      is_normalized || texture->is_mipmapped || texture->geometry.is_cubemap;
  for (unsigned axis = 0; axis < 3; axis++) { /* wrap and mirror need normalized coordinates */
    const CUaddress_mode mode = sampler->addressMode[axis];
    const bool is_applicable =
        !texture->is_seamless && (is_normalized || mode == CU_TR_ADDRESS_MODE_BORDER);
    texture->address_modes[axis] = is_applicable ? mode : CU_TR_ADDRESS_MODE_CLAMP;
  }
  texture->filters_texels = sampler->filterMode == CU_TR_FILTER_MODE_LINEAR;
  texture->filters_levels =
      sampler->mipmapFilterMode == CU_TR_FILTER_MODE_LINEAR && texture->is_mipmapped;
  texture->is_anisotropic = sampler->maxAnisotropy > 1;
  texture->level_bias = sampler->mipmapLevelBias;
  texture->min_level = sampler->minMipmapLevelClamp;
  texture->max_level = sampler->maxMipmapLevelClamp;
  set_border_color(texture, sampler->borderColor);
}

/* Builds the texture of `object` from its descriptors. On failure, the texture is not bound. */
static CUresult build_texture(struct texture_object *object, bool is_surface) {
  struct texture *texture = &object->texture;
  CUresult result = bind_resource(texture, &object->resource);
  if (!result && object->has_view) result = apply_view(texture, &object->view);
  if (result) texture->level_count = 0;
  texture->is_surface = is_surface;
  object->is_always_normalized = texture->format.is_normalized;
  if (!result) apply_sampler(object);
  return result;
}

static uint64_t create_texture_handle(struct texture_object *object) {
  const uint64_t handle = register_texture(&object->texture);
  if (!handle) require_allocation(NULL);
  return handle;
}

static CUresult create_object(CUtexObject *handle, struct texture_object object, bool is_surface) {
  CUresult result = build_texture(&object, is_surface);
  return result
             ?: SET_OUTPUT(handle, create_texture_handle(memcpy(allocate_zeroed(sizeof object),
                                                                &object, sizeof object)));
}

/* A null handle is not reported, like a null event. */
static CUresult find_object(CUtexObject handle, bool is_surface, struct texture_object **object) {
  *object = (struct texture_object *)find_texture(handle);
  if (*object && (*object)->texture.is_surface == is_surface) return CUDA_SUCCESS;
  if (!handle) return CUDA_ERROR_INVALID_VALUE;
  return REPORT_REJECTION(
      KIND_INVALID_HANDLE, CUDA_ERROR_INVALID_VALUE, NO_SITE,
      "the host code uses the %s object %#llx, which was %s", is_surface ? "surface" : "texture",
      handle, *object ? "created as the other kind of object" : describe_invalid_texture(handle));
}

static CUresult destroy_object(CUtexObject handle, bool is_surface) {
  REQUIRE_CONTEXT;
  struct texture_object *object;
  if (!handle) return CUDA_SUCCESS;
  CUresult result = find_object(handle, is_surface, &object);
  if (result) return result;
  unregister_texture(handle);
  free(object);
  return CUDA_SUCCESS;
}

API cuTexObjectCreate(CUtexObject *handle, const CUDA_RESOURCE_DESC *resource,
                      const CUDA_TEXTURE_DESC *sampler, const CUDA_RESOURCE_VIEW_DESC *view) {
  REQUIRE_CONTEXT;
  if (!resource || !sampler || !is_valid_sampler(sampler) ||
      (view && resource->resType > CU_RESOURCE_TYPE_MIPMAPPED_ARRAY))
    return CUDA_ERROR_INVALID_VALUE;
  struct texture_object object = {.resource = *resource, .sampler = *sampler, .has_view = view};
  if (view) object.view = *view;
  return create_object(handle, object, false);
}

/* A GPU does not need the array's flag CUDA_ARRAY3D_SURFACE_LDST, and NVIDIA's samples omit it. */
API cuSurfObjectCreate(CUsurfObject *handle, const CUDA_RESOURCE_DESC *resource) {
  REQUIRE_CONTEXT;
  if (!resource || resource->resType != CU_RESOURCE_TYPE_ARRAY) return CUDA_ERROR_INVALID_VALUE;
  return create_object(
      handle,
      (struct texture_object){.resource = *resource, .sampler.flags = CU_TRSF_READ_AS_INTEGER},
      true);
}

API cuTexObjectDestroy(CUtexObject handle) { return destroy_object(handle, false); }
API cuSurfObjectDestroy(CUsurfObject handle) { return destroy_object(handle, true); }

API cuTexObjectGetResourceDesc(CUDA_RESOURCE_DESC *resource, CUtexObject handle) {
  REQUIRE_CONTEXT;
  struct texture_object *object;
  return find_object(handle, false, &object) ?: SET_OUTPUT(resource, object->resource);
}

API cuTexObjectGetTextureDesc(CUDA_TEXTURE_DESC *sampler, CUtexObject handle) {
  REQUIRE_CONTEXT;
  struct texture_object *object;
  return find_object(handle, false, &object) ?: SET_OUTPUT(sampler, object->sampler);
}

API cuTexObjectGetResourceViewDesc(CUDA_RESOURCE_VIEW_DESC *view, CUtexObject handle) {
  REQUIRE_CONTEXT;
  struct texture_object *object;
  return find_object(handle, false, &object)
             ?: object->has_view ? SET_OUTPUT(view, object->view)
                                 : CUDA_ERROR_INVALID_VALUE;
}

API cuSurfObjectGetResourceDesc(CUDA_RESOURCE_DESC *resource, CUsurfObject handle) {
  REQUIRE_CONTEXT;
  struct texture_object *object;
  return find_object(handle, true, &object) ?: SET_OUTPUT(resource, object->resource);
}

API cuDeviceGetTexture1DLinearMaxWidth(size_t *width, CUarray_format name, unsigned channel_count,
                                       CUdevice device) {
  REQUIRE_DEVICE(device);
  struct texel_format format;
  return parse_texel_format(name, channel_count, &format)
             ?: SET_OUTPUT(width, get_texture_limit(MAX_TEXTURE1D_LINEAR_WIDTH, machine.arch));
}
