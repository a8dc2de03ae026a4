/* The texture and surface references of CUDA 8 to 11. Host code identifies one by the address of
   its host variable, and sets a texture's sampler by assigning to that variable. */

static struct registered_texture {
  const struct textureReference *host_variable;
  const struct registered_fatbin *fatbin;
  enum cudaTextureReadMode read_mode;
  CUtexref references[MAX_DEVICES]; /* null until the first binding on that device */
  size_t alignment_offset;
  struct registered_texture *next;
} *registered_textures;

EXPORTED void __cudaRegisterTexture(struct registered_fatbin *fatbin,
                                    const struct textureReference *host_variable,
                                    const void **unused, const char *name, int geometry,
                                    int read_mode) {
  struct registered_texture *texture = allocate_zeroed(sizeof *texture);
  *texture = (struct registered_texture){host_variable, fatbin, read_mode};
  PREPEND(&registered_textures, texture);
  register_symbol(fatbin, host_variable, name);
}

EXPORTED void __cudaRegisterSurface(struct registered_fatbin *fatbin,
                                    const struct surfaceReference *host_variable,
                                    const void **unused, const char *name) {
  register_symbol(fatbin, host_variable, name);
}

static cudaError_t find_registered_texture(const void *host_variable,
                                           struct registered_texture **texture) {
  for (*texture = registered_textures; *texture; *texture = (*texture)->next)
    if ((*texture)->host_variable == host_variable && (*texture)->fatbin->image) return cudaSuccess;
  return set_error(cudaErrorInvalidTexture);
}

static CUresult update_sampler(const struct registered_texture *texture, CUtexref reference) {
  const struct textureReference *variable = texture->host_variable;
  CUDA_TEXTURE_DESC sampler = {
      .flags = combine_sampler_flags(texture->read_mode, variable->normalized, variable->sRGB)};
  COPY_SAMPLER_FIELDS(&sampler, variable);
  return set_sampler(reference, sampler);
}

/* Call this before each launch, since host code may assign to a variable after binding it. */
static void update_bound_textures(void) {
  for (const struct registered_texture *texture = registered_textures; texture;
       texture = texture->next) {
    const CUtexref reference = texture->references[get_current_context()->device];
    if (reference && reference->object.texture.level_count && texture->fatbin->image)
      update_sampler(texture, reference);
  }
}

/* `alignment_offset` is the distance from the start of `resource` to the caller's pointer. */
static cudaError_t bind_texture(const struct textureReference *host_variable,
                                CUDA_RESOURCE_DESC resource, size_t alignment_offset) {
  struct registered_texture *texture;
  CUdeviceptr address;
  cudaError_t error = find_registered_texture(host_variable, &texture)
                          ?: find_variable(host_variable, &address, NULL);
  if (error) return error;
  const CUtexref reference = texture->references[get_current_context()->device] =
      get_reference(address);
  texture->alignment_offset = alignment_offset;
  error = convert_result(update_sampler(texture, reference)
                             ?: bind_reference(reference, resource, false))
              ?: check_read_mode(&reference->object);
  if (error) unbind_reference(reference);
  return error;
}

RUNTIME_API cudaUnbindTexture(const struct textureReference *host_variable) {
  ENTER_CONTEXT;
  struct registered_texture *texture;
  cudaError_t error = find_registered_texture(host_variable, &texture);
  const CUtexref reference = error ? NULL : texture->references[get_current_context()->device];
  return reference ? convert_result(unbind_reference(reference)) : error;
}

/* A texture starts at an aligned address. Sets `*offset` to how much earlier that is, and returns
   it. With a null `offset`, `pointer` must be aligned. */
static size_t compute_alignment_offset(size_t *offset, const void *pointer) {
  return offset ? (*offset = (uintptr_t)pointer % TEXTURE_ALIGNMENT) : 0;
}

/* The default `size`, UINT_MAX, means the rest of the allocation. */
RUNTIME_API cudaBindTexture(size_t *offset, const struct textureReference *host_variable,
                            const void *pointer, const struct cudaChannelFormatDesc *channels,
                            size_t size) {
  ENTER_CONTEXT;
  const size_t padding = compute_alignment_offset(offset, pointer);
  if (!pointer) return cudaUnbindTexture(host_variable);
  const struct region *region = find_live_region((uintptr_t)pointer);
  if (region && size == UINT_MAX)
    size = region->address + region->storage.size - (uintptr_t)pointer;
  CUDA_RESOURCE_DESC resource = {
      CU_RESOURCE_TYPE_LINEAR,
      .res.linear = {(uintptr_t)pointer - padding, .sizeInBytes = size + padding}};
  return parse_channel_description(channels, &resource.res.linear.format,
                                   &resource.res.linear.numChannels)
             ?: bind_texture(host_variable, resource, padding);
}

RUNTIME_API cudaBindTexture2D(size_t *offset, const struct textureReference *host_variable,
                              const void *pointer, const struct cudaChannelFormatDesc *channels,
                              size_t width, size_t height, size_t pitch) {
  ENTER_CONTEXT;
  const size_t padding = compute_alignment_offset(offset, pointer);
  CUarray_format format;
  unsigned channel_count;
  cudaError_t error = parse_channel_description(channels, &format, &channel_count);
  if (error) return error;
  width += padding * 8 / (channels->x * channel_count);
  const CUDA_RESOURCE_DESC resource = {
      CU_RESOURCE_TYPE_PITCH2D,
      .res.pitch2D = {(uintptr_t)pointer - padding, format, channel_count, width, height, pitch}};
  return bind_texture(host_variable, resource, padding);
}

RUNTIME_API cudaBindTextureToArray(const struct textureReference *host_variable,
                                   cudaArray_const_t array,
                                   const struct cudaChannelFormatDesc *channels) {
  ENTER_CONTEXT;
  return bind_texture(host_variable, describe_array_resource((CUarray)array), 0);
}

RUNTIME_API cudaBindTextureToMipmappedArray(const struct textureReference *host_variable,
                                            cudaMipmappedArray_const_t mipmap,
                                            const struct cudaChannelFormatDesc *channels) {
  ENTER_CONTEXT;
  const CUDA_RESOURCE_DESC resource = {CU_RESOURCE_TYPE_MIPMAPPED_ARRAY,
                                       .res.mipmap = {(CUmipmappedArray)mipmap}};
  return bind_texture(host_variable, resource, 0);
}

RUNTIME_API cudaGetTextureAlignmentOffset(size_t *offset,
                                          const struct textureReference *host_variable) {
  ENTER_CONTEXT;
  struct registered_texture *texture;
  cudaError_t error = find_registered_texture(host_variable, &texture);
  if (error) return error;
  const CUtexref reference = texture->references[get_current_context()->device];
  if (!reference || !reference->object.texture.level_count)
    return set_error(cudaErrorInvalidTextureBinding);
  return SET_RUNTIME_OUTPUT(offset, texture->alignment_offset);
}

RUNTIME_API cudaGetTextureReference(const struct textureReference **host_variable,
                                    const void *symbol) {
  ENTER_CONTEXT;
  struct registered_texture *texture;
  return find_registered_texture(symbol, &texture) ?: SET_RUNTIME_OUTPUT(host_variable, symbol);
}

RUNTIME_API cudaGetSurfaceReference(const struct surfaceReference **host_variable,
                                    const void *symbol) {
  ENTER_CONTEXT;
  return find_symbol(symbol) ? SET_RUNTIME_OUTPUT(host_variable, symbol)
                             : set_error(cudaErrorInvalidSurface);
}

RUNTIME_API cudaBindSurfaceToArray(const struct surfaceReference *host_variable,
                                   cudaArray_const_t array,
                                   const struct cudaChannelFormatDesc *channels) {
  ENTER_CONTEXT;
  CUdeviceptr address;
  if (!find_symbol(host_variable)) return set_error(cudaErrorInvalidSurface);
  return find_variable(host_variable, &address, NULL)
             ?: convert_result(
                    cuSurfRefSetArray((CUsurfref)get_reference(address), (CUarray)array, 0));
}
