/* CUDA arrays. Each array, and each level of a mipmapped one, is a device allocation with its
   texels in row-major order and no padding. */

struct CUarray_st {
  struct handle handle;
  CUDA_ARRAY3D_DESCRIPTOR descriptor;
  struct texel_format format;
  struct texture_level level;
  size_t slice_count;
  bool is_mipmap_level;
};

struct CUmipmappedArray_st {
  struct handle handle;
  unsigned level_count;
  CUarray levels[MAX_MIPMAP_LEVELS];
};

static struct handle_pool array_pool = {"array", 0x6c69766561727261, sizeof(struct CUarray_st)},
                          mipmap_pool = {"mipmapped array", 0x6c6976656d69706d,
                                         sizeof(struct CUmipmappedArray_st)};

static CUresult check_array(CUarray array) { return check_handle(&array_pool, array, NO_SITE); }

#define REQUIRE_HANDLE(pool, pointer)                            \
  REQUIRE_CONTEXT;                                               \
  CUresult handle_error = check_handle(&pool, pointer, NO_SITE); \
  if (handle_error) return handle_error

/* In the order of CUresourceViewFormat, where each has 1, 2 and 4 channels. */
static const struct channel_format {
  CUarray_format name;
  enum channel_type type;
  unsigned size;
} channel_formats[] = {
    {CU_AD_FORMAT_UNSIGNED_INT8, CHANNEL_UNSIGNED, 1},
    {CU_AD_FORMAT_SIGNED_INT8, CHANNEL_SIGNED, 1},
    {CU_AD_FORMAT_UNSIGNED_INT16, CHANNEL_UNSIGNED, 2},
    {CU_AD_FORMAT_SIGNED_INT16, CHANNEL_SIGNED, 2},
    {CU_AD_FORMAT_UNSIGNED_INT32, CHANNEL_UNSIGNED, 4},
    {CU_AD_FORMAT_SIGNED_INT32, CHANNEL_SIGNED, 4},
    {CU_AD_FORMAT_HALF, CHANNEL_FLOAT, 2},
    {CU_AD_FORMAT_FLOAT, CHANNEL_FLOAT, 4},
};

static bool is_normalized_format(CUarray_format name) {
  return name >= CU_AD_FORMAT_UNORM_INT8X1 && name <= CU_AD_FORMAT_SNORM_INT16X4;
}

static CUresult parse_texel_format(CUarray_format name, unsigned channel_count,
                                   struct texel_format *format) {
  if (is_normalized_format(name)) { /* unsigned and signed; 8 and 16 bits; 1, 2 and 4 channels */
    const unsigned index = name - CU_AD_FORMAT_UNORM_INT8X1;
    *format = (struct texel_format){index / 6, 1 + index / 3 % 2, 1 << index % 3, true};
    return channel_count == format->channel_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  }
  for (size_t index = 0; index < ARRAY_LENGTH(channel_formats); index++) {
    if (channel_formats[index].name != name) continue;
    *format = (struct texel_format){channel_formats[index].type, channel_formats[index].size,
                                    channel_count};
    return channel_count == 1 || channel_count == 2 || channel_count == 4
               ? CUDA_SUCCESS
               : CUDA_ERROR_INVALID_VALUE;
  }
  if (name < CU_AD_FORMAT_FLOAT) return CUDA_ERROR_INVALID_VALUE;
  return REPORT_UNSUPPORTED(
      NO_SITE, "the emulator does not support the compressed, packed or video format %#x",
      (unsigned)name);
}

static struct texture_geometry get_array_geometry(const CUDA_ARRAY3D_DESCRIPTOR *descriptor) {
  const bool is_layered = descriptor->Flags & CUDA_ARRAY3D_LAYERED,
             is_cubemap = descriptor->Flags & CUDA_ARRAY3D_CUBEMAP;
  const bool has_depth = descriptor->Depth && !is_layered && !is_cubemap;
  return (struct texture_geometry){has_depth            ? 3
                                   : descriptor->Height ? 2
                                                        : 1,
                                   is_layered, is_cubemap};
}

static bool is_within_limit(size_t size, enum texture_limit limit) {
  return size <= (size_t)get_texture_limit(limit, machine.arch);
}

/* Returns whether `descriptor` has a valid shape, within the limits of the GPU. */
static bool is_valid_array_shape(const CUDA_ARRAY3D_DESCRIPTOR *descriptor, bool is_mipmapped) {
  const size_t width = descriptor->Width, height = descriptor->Height, depth = descriptor->Depth;
  const struct texture_geometry geometry = get_array_geometry(descriptor);
  const bool has_gather = descriptor->Flags & CUDA_ARRAY3D_TEXTURE_GATHER;
  if (!width || (has_gather && (!height || depth))) return false;
  if (geometry.is_cubemap)
    return width == height && is_within_limit(width, MAX_TEXTURECUBEMAP_WIDTH) &&
           (geometry.is_layered
                ? depth && depth % CUBEMAP_FACE_COUNT == 0 &&
                      is_within_limit(depth / CUBEMAP_FACE_COUNT, MAX_TEXTURECUBEMAP_LAYERED_LAYERS)
                : depth == CUBEMAP_FACE_COUNT);
  if (geometry.is_layered)
    return depth && is_within_limit(width, MAX_TEXTURE2D_LAYERED_WIDTH) &&
           is_within_limit(height, MAX_TEXTURE2D_LAYERED_HEIGHT) &&
           is_within_limit(depth, MAX_TEXTURE2D_LAYERED_LAYERS);
  if (depth) {
    const size_t side = width > height ? width : height;
    return height && ((is_within_limit(side, MAX_TEXTURE3D_WIDTH) &&
                       is_within_limit(depth, MAX_TEXTURE3D_DEPTH)) ||
                      (is_within_limit(side, MAX_TEXTURE3D_WIDTH_ALTERNATE) &&
                       is_within_limit(depth, MAX_TEXTURE3D_DEPTH_ALTERNATE)));
  }
  if (is_mipmapped || has_gather) /* these two have equal limits */
    return is_within_limit(width, MAX_TEXTURE2D_MIPMAPPED_WIDTH) &&
           is_within_limit(height, MAX_TEXTURE2D_MIPMAPPED_HEIGHT);
  return is_within_limit(width, MAX_TEXTURE2D_WIDTH) &&
         is_within_limit(height, MAX_TEXTURE2D_HEIGHT);
}

API cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *descriptor) {
  const unsigned supported_flags = CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_SURFACE_LDST |
                                   CUDA_ARRAY3D_CUBEMAP | CUDA_ARRAY3D_TEXTURE_GATHER;
  REQUIRE_CONTEXT;
  if (!array || !descriptor || !is_valid_array_shape(descriptor, false))
    return CUDA_ERROR_INVALID_VALUE;
  if (descriptor->Flags & ~supported_flags)
    return REPORT_UNSUPPORTED(NO_SITE, "the emulator does not support the array flags %#x",
                              descriptor->Flags & ~supported_flags);
  struct texel_format format;
  CUresult result = parse_texel_format(descriptor->Format, descriptor->NumChannels, &format);
  if (result) return result;
  const size_t height = descriptor->Height ?: 1, slice_count = descriptor->Depth ?: 1;
  const size_t pitch = descriptor->Width * get_texel_size(format);
  const size_t depth = get_array_geometry(descriptor).dimension_count == 3 ? slice_count : 1;
  CUdeviceptr address;
  if ((result = cuMemAlloc_v2(&address, pitch * height * slice_count))) return result;
  find_region(address)->is_array = true;
  *array = create_handle(&array_pool);
  **array =
      (struct CUarray_st){(*array)->handle,
                          *descriptor,
                          format,
                          {address, pitch, pitch * height, {descriptor->Width, height, depth}},
                          slice_count};
  return CUDA_SUCCESS;
}

API cuArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *descriptor) {
  if (!descriptor) return CUDA_ERROR_INVALID_VALUE;
  return cuArray3DCreate_v2(
      array, &(CUDA_ARRAY3D_DESCRIPTOR){descriptor->Width, descriptor->Height, 0,
                                        descriptor->Format, descriptor->NumChannels});
}

API cuArray3DGetDescriptor_v2(CUDA_ARRAY3D_DESCRIPTOR *descriptor, CUarray array) {
  REQUIRE_HANDLE(array_pool, array);
  return SET_OUTPUT(descriptor, array->descriptor);
}

API cuArrayGetDescriptor_v2(CUDA_ARRAY_DESCRIPTOR *descriptor, CUarray array) {
  REQUIRE_HANDLE(array_pool, array);
  const CUDA_ARRAY3D_DESCRIPTOR *full = &array->descriptor;
  if (full->Depth) return CUDA_ERROR_INVALID_VALUE;
  return SET_OUTPUT(descriptor, ((CUDA_ARRAY_DESCRIPTOR){full->Width, full->Height, full->Format,
                                                         full->NumChannels}));
}

static CUresult destroy_array(CUarray array) {
  free_memory(array->level.address);
  return destroy_handle(&array_pool, array);
}

/* A level belongs to its mipmapped array, so destroying it has no effect. */
API cuArrayDestroy(CUarray array) {
  REQUIRE_IDLE_DEVICES;
  return check_array(array) ?: array->is_mipmap_level ? CUDA_SUCCESS : destroy_array(array);
}

API cuMipmappedArrayDestroy(CUmipmappedArray mipmap) {
  REQUIRE_IDLE_DEVICES;
  CUresult result = destroy_handle(&mipmap_pool, mipmap);
  for (unsigned level = 0; !result && level < mipmap->level_count; level++)
    destroy_array(mipmap->levels[level]);
  return result;
}

static size_t halve_size(size_t size) { return size > 1 ? size / 2 : size; }

/* `level_count` is clamped to the range from 1 to the level that has one texel. */
API cuMipmappedArrayCreate(CUmipmappedArray *output, const CUDA_ARRAY3D_DESCRIPTOR *descriptor,
                           unsigned level_count) {
  REQUIRE_CONTEXT;
  if (!output || !descriptor || !is_valid_array_shape(descriptor, true))
    return CUDA_ERROR_INVALID_VALUE;
  const bool has_depth = get_array_geometry(descriptor).dimension_count == 3;
  CUmipmappedArray mipmap = create_handle(&mipmap_pool);
  for (CUDA_ARRAY3D_DESCRIPTOR level = *descriptor;;) {
    CUresult result = cuArray3DCreate_v2(&mipmap->levels[mipmap->level_count], &level);
    if (result) {
      cuMipmappedArrayDestroy(mipmap);
      return result;
    }
    mipmap->levels[mipmap->level_count++]->is_mipmap_level = true;
    if (mipmap->level_count >= level_count ||
        (level.Width | level.Height | has_depth * level.Depth) == 1)
      return SET_OUTPUT(output, mipmap);
    level.Width = halve_size(level.Width);
    level.Height = halve_size(level.Height);
    if (has_depth) level.Depth = halve_size(level.Depth);
  }
}

API cuMipmappedArrayGetLevel(CUarray *array, CUmipmappedArray mipmap, unsigned level) {
  REQUIRE_HANDLE(mipmap_pool, mipmap);
  return level < mipmap->level_count ? SET_OUTPUT(array, mipmap->levels[level])
                                     : CUDA_ERROR_INVALID_VALUE;
}
