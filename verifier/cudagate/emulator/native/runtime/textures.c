/* The runtime's texture and surface objects: converts their descriptors to and from the driver's. */

/* The flags of the int fields that follow `maxMipmapLevelClamp` in a newer cudaTextureDesc. */
static const unsigned trailing_sampler_flags[] = {CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION,
                                                  CU_TRSF_SEAMLESS_CUBEMAP};

/* CUDA 11.0 added the first field and 11.6 the second, which in 11.8 only the _v2 calls have. */
static size_t count_trailing_fields(void) {
  const int version =
      runtime_version / 1000 == 11 ? find_loaded_version(11) ?: runtime_version : runtime_version;
  return version < 11000 ? 0 : version < 11060 || version == 11080 ? 1 : 2;
}

static int *get_trailing_fields(const struct cudaTextureDesc *description) {
  return (int *)(&description->maxMipmapLevelClamp + 1);
}

/* Copies the fields that cudaTextureDesc, textureReference and CUDA_TEXTURE_DESC have in common. */
#define COPY_SAMPLER_FIELDS(destination, source)                                            \
  do {                                                                                      \
    memcpy((destination)->addressMode, (source)->addressMode, sizeof(source)->addressMode); \
    (destination)->filterMode = (int)(source)->filterMode;                                  \
    (destination)->maxAnisotropy = (source)->maxAnisotropy;                                 \
    (destination)->mipmapFilterMode = (int)(source)->mipmapFilterMode;                      \
    (destination)->mipmapLevelBias = (source)->mipmapLevelBias;                             \
    (destination)->minMipmapLevelClamp = (source)->minMipmapLevelClamp;                     \
    (destination)->maxMipmapLevelClamp = (source)->maxMipmapLevelClamp;                     \
  } while (0)

static unsigned combine_sampler_flags(enum cudaTextureReadMode read_mode,
                                      bool has_normalized_coordinates, bool is_srgb) {
  return (read_mode == cudaReadModeElementType) * CU_TRSF_READ_AS_INTEGER |
         has_normalized_coordinates * CU_TRSF_NORMALIZED_COORDINATES | is_srgb * CU_TRSF_SRGB;
}

/* The runtime refuses a filter or a read mode that does not suit the format. */
static cudaError_t check_read_mode(const struct texture_object *object) {
  const struct texel_format format = object->texture.format;
  const bool is_element_read = object->sampler.flags & CU_TRSF_READ_AS_INTEGER;
  if (object->texture.filters_texels && !object->texture.is_linear_memory &&
      format.type != CHANNEL_FLOAT && !format.is_normalized)
    return set_error(cudaErrorInvalidFilterSetting);
  return is_element_read == format.is_normalized ? set_error(cudaErrorInvalidNormSetting)
                                                 : cudaSuccess;
}

static cudaError_t parse_resource(const struct cudaResourceDesc *description,
                                  CUDA_RESOURCE_DESC *resource) {
  if (!description) return set_error(cudaErrorInvalidValue);
  const typeof(description->res) *input = &description->res;
  typeof(resource->res) *output = &resource->res;
  *resource = (CUDA_RESOURCE_DESC){(CUresourcetype)description->resType};
  switch (description->resType) {
    case cudaResourceTypeLinear:
      output->linear.devPtr = (uintptr_t)input->linear.devPtr;
      output->linear.sizeInBytes = input->linear.sizeInBytes;
      return parse_channel_description(&input->linear.desc, &output->linear.format,
                                       &output->linear.numChannels);
    case cudaResourceTypePitch2D:
      output->pitch2D = (typeof(output->pitch2D)){
          (uintptr_t)input->pitch2D.devPtr, 0, 0, input->pitch2D.width, input->pitch2D.height,
          input->pitch2D.pitchInBytes};
      return parse_channel_description(&input->pitch2D.desc, &output->pitch2D.format,
                                       &output->pitch2D.numChannels);
    default: output->array.hArray = (CUarray)input->array.array; return cudaSuccess;
  }
}

static cudaError_t get_object_resource(struct cudaResourceDesc *description, CUtexObject handle,
                                       bool is_surface) {
  struct texture_object *object;
  CUresult result =
      description ? find_object(handle, is_surface, &object) : CUDA_ERROR_INVALID_VALUE;
  if (result) return convert_result(result);
  const typeof(object->resource.res) *input = &object->resource.res;
  typeof(description->res) *output = &description->res;
  switch (description->resType = (enum cudaResourceType)object->resource.resType) {
    case cudaResourceTypeLinear:
      output->linear = (typeof(output->linear)){
          (void *)input->linear.devPtr,
          describe_channels(input->linear.format, input->linear.numChannels),
          input->linear.sizeInBytes};
      break;
    case cudaResourceTypePitch2D:
      output->pitch2D = (typeof(output->pitch2D)){
          (void *)input->pitch2D.devPtr,
          describe_channels(input->pitch2D.format, input->pitch2D.numChannels),
          input->pitch2D.width, input->pitch2D.height, input->pitch2D.pitchInBytes};
      break;
    default: output->array.array = (cudaArray_t)input->array.hArray;
  }
  return cudaSuccess;
}

/* A view starts with the same fields in both APIs. */
#define COMMON_VIEW_SIZE (offsetof(struct cudaResourceViewDesc, lastLayer) + sizeof(unsigned))

static cudaError_t create_texture_object(cudaTextureObject_t *output,
                                         const struct cudaResourceDesc *resource_description,
                                         const struct cudaTextureDesc *description,
                                         size_t trailing_field_count,
                                         const struct cudaResourceViewDesc *view_description) {
  if (!output || !description) return set_error(cudaErrorInvalidValue);
  CUDA_RESOURCE_DESC resource;
  CUDA_RESOURCE_VIEW_DESC view = {0};
  CUDA_TEXTURE_DESC sampler = {.flags = combine_sampler_flags(description->readMode,
                                                              description->normalizedCoords,
                                                              description->sRGB)};
  COPY_SAMPLER_FIELDS(&sampler, description);
  memcpy(sampler.borderColor, description->borderColor, sizeof sampler.borderColor);
  for (size_t index = 0; index < trailing_field_count; index++)
    if (get_trailing_fields(description)[index]) sampler.flags |= trailing_sampler_flags[index];
  if (view_description) memcpy(&view, view_description, COMMON_VIEW_SIZE);
  CUtexObject handle;
  cudaError_t error = parse_resource(resource_description, &resource)
                          ?: convert_result(cuTexObjectCreate(&handle, &resource, &sampler,
                                                              view_description ? &view : NULL));
  if (error) return error;
  if ((error = check_read_mode((struct texture_object *)find_texture(handle))))
    cuTexObjectDestroy(handle);
  return error ?: SET_RUNTIME_OUTPUT(output, handle);
}

static cudaError_t get_object_sampler(struct cudaTextureDesc *description,
                                      size_t trailing_field_count, cudaTextureObject_t handle) {
  CUDA_TEXTURE_DESC sampler;
  CUresult result =
      description ? cuTexObjectGetTextureDesc(&sampler, handle) : CUDA_ERROR_INVALID_VALUE;
  if (result) return convert_result(result);
  COPY_SAMPLER_FIELDS(description, &sampler);
  memcpy(description->borderColor, sampler.borderColor, sizeof sampler.borderColor);
  description->readMode = find_texture(handle)->format.is_normalized ? cudaReadModeNormalizedFloat
                                                                     : cudaReadModeElementType;
  description->normalizedCoords = !!(sampler.flags & CU_TRSF_NORMALIZED_COORDINATES);
  description->sRGB = !!(sampler.flags & CU_TRSF_SRGB);
  for (size_t index = 0; index < trailing_field_count; index++)
    get_trailing_fields(description)[index] = !!(sampler.flags & trailing_sampler_flags[index]);
  return cudaSuccess;
}

RUNTIME_API cudaCreateTextureObject(cudaTextureObject_t *handle,
                                    const struct cudaResourceDesc *resource,
                                    const struct cudaTextureDesc *description,
                                    const struct cudaResourceViewDesc *view) {
  ENTER_CONTEXT;
  return create_texture_object(handle, resource, description, count_trailing_fields(), view);
}

VERSIONED_RUNTIME_API(cudaCreateTextureObject_v2, cudaTextureObject_t *handle,
                      const struct cudaResourceDesc *resource,
                      const struct cudaTextureDesc *description,
                      const struct cudaResourceViewDesc *view) {
  ENTER_CONTEXT;
  return create_texture_object(handle, resource, description, ARRAY_LENGTH(trailing_sampler_flags),
                               view);
}

RUNTIME_API cudaGetTextureObjectTextureDesc(struct cudaTextureDesc *description,
                                            cudaTextureObject_t handle) {
  ENTER_CONTEXT;
  return get_object_sampler(description, count_trailing_fields(), handle);
}

VERSIONED_RUNTIME_API(cudaGetTextureObjectTextureDesc_v2, struct cudaTextureDesc *description,
                      cudaTextureObject_t handle) {
  ENTER_CONTEXT;
  return get_object_sampler(description, ARRAY_LENGTH(trailing_sampler_flags), handle);
}

RUNTIME_API cudaGetTextureObjectResourceDesc(struct cudaResourceDesc *description,
                                             cudaTextureObject_t handle) {
  ENTER_CONTEXT;
  return get_object_resource(description, handle, false);
}

RUNTIME_API cudaGetTextureObjectResourceViewDesc(struct cudaResourceViewDesc *description,
                                                 cudaTextureObject_t handle) {
  ENTER_CONTEXT;
  CUDA_RESOURCE_VIEW_DESC view;
  CUresult result =
      description ? cuTexObjectGetResourceViewDesc(&view, handle) : CUDA_ERROR_INVALID_VALUE;
  if (!result) memcpy(description, &view, COMMON_VIEW_SIZE);
  return convert_result(result);
}

RUNTIME_API cudaDestroyTextureObject(cudaTextureObject_t handle) {
  ENTER_CONTEXT;
  return convert_result(cuTexObjectDestroy(handle));
}

RUNTIME_API cudaCreateSurfaceObject(cudaSurfaceObject_t *handle,
                                    const struct cudaResourceDesc *description) {
  ENTER_CONTEXT;
  CUDA_RESOURCE_DESC resource;
  return parse_resource(description, &resource)
             ?: convert_result(cuSurfObjectCreate(handle, &resource));
}

RUNTIME_API cudaGetSurfaceObjectResourceDesc(struct cudaResourceDesc *description,
                                             cudaSurfaceObject_t handle) {
  ENTER_CONTEXT;
  return get_object_resource(description, handle, true);
}

RUNTIME_API cudaDestroySurfaceObject(cudaSurfaceObject_t handle) {
  ENTER_CONTEXT;
  return convert_result(cuSurfObjectDestroy(handle));
}
