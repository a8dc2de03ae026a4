/* Texture and surface references: module variables that the host binds to memory. Each variable
   contains the handle of one object, which the calls below modify. */

struct CUtexref_st {
  struct texture_object object;
  CUdeviceptr variable;
  CUarray_format format; /* for linear memory */
  unsigned channel_count;
  CUtexref next;
};

/* Returns the reference in the variable at `address`. It is never freed, like its module. */
static CUtexref get_reference(CUdeviceptr address) {
  static CUtexref references;
  for (CUtexref reference = references; reference; reference = reference->next)
    if (reference->variable == address) return reference;
  CUtexref reference = allocate_zeroed(sizeof *reference);
  *reference = (struct CUtexref_st){.variable = address, CU_AD_FORMAT_FLOAT, 1, references};
  const uint64_t handle = create_texture_handle(&reference->object);
  memcpy(translate_range(address, sizeof handle), &handle, sizeof handle);
  return references = reference;
}

API cuModuleGetTexRef(CUtexref *reference, CUmodule module, const char *name) {
  REQUIRE_CONTEXT;
  CUdeviceptr address;
  size_t size;
  CUresult result = cuModuleGetGlobal_v2(&address, &size, module, name);
  return result
             ?: size == sizeof(CUtexObject) ? SET_OUTPUT(reference, get_reference(address))
                                            : CUDA_ERROR_NOT_FOUND;
}

API cuModuleGetSurfRef(CUsurfref *reference, CUmodule module, const char *name) {
  return cuModuleGetTexRef((CUtexref *)reference, module, name);
}

#define REQUIRE_REFERENCE(reference) \
  REQUIRE_CONTEXT;                   \
  if (!reference) return CUDA_ERROR_INVALID_VALUE

static CUresult bind_reference(CUtexref reference, CUDA_RESOURCE_DESC resource, bool is_surface) {
  REQUIRE_REFERENCE(reference);
  reference->object.resource = resource;
  return build_texture(&reference->object, is_surface);
}

static CUresult unbind_reference(CUtexref reference) {
  reference->object.resource = (CUDA_RESOURCE_DESC){0};
  reference->object.texture.level_count = 0;
  return CUDA_SUCCESS;
}

static CUDA_RESOURCE_DESC describe_array_resource(CUarray array) {
  return (CUDA_RESOURCE_DESC){CU_RESOURCE_TYPE_ARRAY, .res.array = {array}};
}

API cuTexRefSetArray(CUtexref reference, CUarray array, unsigned flags) {
  return bind_reference(reference, describe_array_resource(array), false);
}

API cuSurfRefSetArray(CUsurfref reference, CUarray array, unsigned flags) {
  REQUIRE_REFERENCE(reference);
  ((CUtexref)reference)->object.sampler.flags = CU_TRSF_READ_AS_INTEGER;
  return bind_reference((CUtexref)reference, describe_array_resource(array), true);
}

API cuTexRefSetMipmappedArray(CUtexref reference, CUmipmappedArray mipmap, unsigned flags) {
  return bind_reference(
      reference, (CUDA_RESOURCE_DESC){CU_RESOURCE_TYPE_MIPMAPPED_ARRAY, .res.mipmap = {mipmap}},
      false);
}

/* A texture starts at an aligned address, and `*offset` is how much earlier that is. */
API cuTexRefSetAddress_v2(size_t *offset, CUtexref reference, CUdeviceptr address, size_t size) {
  REQUIRE_REFERENCE(reference);
  const size_t padding = offset ? (*offset = address % TEXTURE_ALIGNMENT) : 0;
  if (!address) return unbind_reference(reference);
  const CUDA_RESOURCE_DESC resource = {CU_RESOURCE_TYPE_LINEAR,
                                       .res.linear = {address - padding, reference->format,
                                                      reference->channel_count, size + padding}};
  return bind_reference(reference, resource, false);
}

API cuTexRefSetAddress2D_v3(CUtexref reference, const CUDA_ARRAY_DESCRIPTOR *shape,
                            CUdeviceptr address, size_t pitch) {
  if (!shape) return CUDA_ERROR_INVALID_VALUE;
  const CUDA_RESOURCE_DESC resource = {CU_RESOURCE_TYPE_PITCH2D,
                                       .res.pitch2D = {address, shape->Format, shape->NumChannels,
                                                       shape->Width, shape->Height, pitch}};
  return bind_reference(reference, resource, false);
}

API cuTexRefSetFormat(CUtexref reference, CUarray_format format, int channel_count) {
  REQUIRE_REFERENCE(reference);
  CUDA_RESOURCE_DESC resource = reference->object.resource;
  CUresult result = parse_texel_format(format, channel_count, &(struct texel_format){0});
  if (result) return result;
  reference->format = resource.res.linear.format = format;
  reference->channel_count = resource.res.linear.numChannels = channel_count;
  const bool is_bound_to_memory =
      resource.resType == CU_RESOURCE_TYPE_LINEAR && find_live_region(resource.res.linear.devPtr);
  return is_bound_to_memory ? bind_reference(reference, resource, false) : CUDA_SUCCESS;
}

static CUresult set_sampler(CUtexref reference, CUDA_TEXTURE_DESC sampler) {
  if (!is_valid_sampler(&sampler)) return CUDA_ERROR_INVALID_VALUE;
  reference->object.sampler = sampler;
  apply_sampler(&reference->object);
  return CUDA_SUCCESS;
}

/* Defines the calls that set and get one field of a reference's sampler. */
#define DEFINE_SAMPLER_CALLS(name, field, Value, Output)       \
  API cuTexRefSet##name(CUtexref reference, Value value) {     \
    REQUIRE_REFERENCE(reference);                              \
    CUDA_TEXTURE_DESC sampler = reference->object.sampler;     \
    sampler.field = value;                                     \
    return set_sampler(reference, sampler);                    \
  }                                                            \
  API cuTexRefGet##name(Output *value, CUtexref reference) {   \
    REQUIRE_REFERENCE(reference);                              \
    return SET_OUTPUT(value, reference->object.sampler.field); \
  }

DEFINE_SAMPLER_CALLS(FilterMode, filterMode, CUfilter_mode, CUfilter_mode)
DEFINE_SAMPLER_CALLS(MipmapFilterMode, mipmapFilterMode, CUfilter_mode, CUfilter_mode)
DEFINE_SAMPLER_CALLS(MipmapLevelBias, mipmapLevelBias, float, float)
DEFINE_SAMPLER_CALLS(MaxAnisotropy, maxAnisotropy, unsigned, int)
DEFINE_SAMPLER_CALLS(Flags, flags, unsigned, unsigned)

API cuTexRefSetAddressMode(CUtexref reference, int axis, CUaddress_mode mode) {
  REQUIRE_REFERENCE(reference);
  CUDA_TEXTURE_DESC sampler = reference->object.sampler;
  if (axis < 0 || axis > 2) return CUDA_ERROR_INVALID_VALUE;
  sampler.addressMode[axis] = mode;
  return set_sampler(reference, sampler);
}

API cuTexRefSetMipmapLevelClamp(CUtexref reference, float min_level, float max_level) {
  REQUIRE_REFERENCE(reference);
  CUDA_TEXTURE_DESC sampler = reference->object.sampler;
  sampler.minMipmapLevelClamp = min_level, sampler.maxMipmapLevelClamp = max_level;
  return set_sampler(reference, sampler);
}

API cuTexRefSetBorderColor(CUtexref reference, float *color) {
  REQUIRE_REFERENCE(reference);
  CUDA_TEXTURE_DESC sampler = reference->object.sampler;
  if (!color) return CUDA_ERROR_INVALID_VALUE;
  memcpy(sampler.borderColor, color, sizeof sampler.borderColor);
  return set_sampler(reference, sampler);
}

API cuTexRefGetAddressMode(CUaddress_mode *mode, CUtexref reference, int axis) {
  REQUIRE_REFERENCE(reference);
  return axis < 0 || axis > 2 ? CUDA_ERROR_INVALID_VALUE
                              : SET_OUTPUT(mode, reference->object.sampler.addressMode[axis]);
}

API cuTexRefGetMipmapLevelClamp(float *min_level, float *max_level, CUtexref reference) {
  REQUIRE_REFERENCE(reference);
  const CUDA_TEXTURE_DESC *sampler = &reference->object.sampler;
  return SET_OUTPUT(min_level, sampler->minMipmapLevelClamp)
             ?: SET_OUTPUT(max_level, sampler->maxMipmapLevelClamp);
}

API cuTexRefGetBorderColor(float *color, CUtexref reference) {
  REQUIRE_REFERENCE(reference);
  if (!color) return CUDA_ERROR_INVALID_VALUE;
  memcpy(color, reference->object.sampler.borderColor,
         sizeof reference->object.sampler.borderColor);
  return CUDA_SUCCESS;
}

static bool is_bound_to(CUtexref reference, CUresourcetype type) {
  return reference->object.texture.level_count && reference->object.resource.resType == type;
}

/* Either output may be null. */
API cuTexRefGetFormat(CUarray_format *format, int *channel_count, CUtexref reference) {
  REQUIRE_REFERENCE(reference);
  if (format) *format = reference->format;
  if (channel_count) *channel_count = reference->channel_count;
  return CUDA_SUCCESS;
}

API cuTexRefGetAddress_v2(CUdeviceptr *address, CUtexref reference) {
  REQUIRE_REFERENCE(reference);
  if (!is_bound_to(reference, CU_RESOURCE_TYPE_LINEAR) &&
      !is_bound_to(reference, CU_RESOURCE_TYPE_PITCH2D))
    return CUDA_ERROR_INVALID_VALUE;
  return SET_OUTPUT(address, reference->object.texture.levels[0].address);
}

API cuTexRefGetArray(CUarray *array, CUtexref reference) {
  REQUIRE_REFERENCE(reference);
  if (!is_bound_to(reference, CU_RESOURCE_TYPE_ARRAY)) return CUDA_ERROR_INVALID_VALUE;
  return SET_OUTPUT(array, reference->object.resource.res.array.hArray);
}

API cuTexRefGetMipmappedArray(CUmipmappedArray *mipmap, CUtexref reference) {
  REQUIRE_REFERENCE(reference);
  if (!is_bound_to(reference, CU_RESOURCE_TYPE_MIPMAPPED_ARRAY)) return CUDA_ERROR_INVALID_VALUE;
  return SET_OUTPUT(mipmap, reference->object.resource.res.mipmap.hMipmappedArray);
}

API cuSurfRefGetArray(CUarray *array, CUsurfref reference) {
  return cuTexRefGetArray(array, (CUtexref)reference);
}
