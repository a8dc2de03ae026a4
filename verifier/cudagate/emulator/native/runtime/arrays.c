/* The runtime's arrays. Their handles and flags are the driver's. */

/* A texture reference calls this as its library loads, whether or not it is ever used. */
EXPORTED struct cudaChannelFormatDesc cudaCreateChannelDesc(int x, int y, int z, int w,
                                                            enum cudaChannelFormatKind kind) {
  return (struct cudaChannelFormatDesc){x, y, z, w, kind};
}

/* Indexed by `enum channel_type`. */
static const enum cudaChannelFormatKind channel_kinds[] = {
    cudaChannelFormatKindUnsigned, cudaChannelFormatKindSigned, cudaChannelFormatKindFloat};

static cudaError_t parse_channel_description(const struct cudaChannelFormatDesc *description,
                                             CUarray_format *format, unsigned *channel_count) {
  if (!description) return set_error(cudaErrorInvalidValue);
  const int width = description->x, kind = description->f;
  const bool is_normalized = kind >= cudaChannelFormatKindUnsignedNormalized8X1 &&
                             kind <= cudaChannelFormatKindSignedNormalized16X4;
  if (kind > cudaChannelFormatKindNone && !is_normalized)
    return REPORT_RUNTIME_UNSUPPORTED(
        "the emulator does not support the compressed, packed or video channel kind %d", kind);
  *channel_count = description->w ? 4 : description->y ? 2 : 1;
  if (description->y != (*channel_count > 1 ? width : 0) ||
      description->z != (*channel_count > 2 ? width : 0) || description->w != description->z)
    return set_error(cudaErrorInvalidChannelDescriptor);
  if (is_normalized)
    return SET_RUNTIME_OUTPUT(
        format, CU_AD_FORMAT_UNORM_INT8X1 + kind - cudaChannelFormatKindUnsignedNormalized8X1);
  for (size_t index = 0; index < ARRAY_LENGTH(channel_formats); index++) {
    const struct channel_format *channel = &channel_formats[index];
    if (channel_kinds[channel->type] == description->f && 8 * (int)channel->size == width)
      return SET_RUNTIME_OUTPUT(format, channel->name);
  }
  return set_error(cudaErrorInvalidChannelDescriptor);
}

/* `name` and `channel_count` must be valid. */
static struct cudaChannelFormatDesc describe_channels(CUarray_format name, unsigned channel_count) {
  struct texel_format format = {0};
  parse_texel_format(name, channel_count, &format);
  const int width = 8 * format.channel_size, upper_width = channel_count > 2 ? width : 0;
  return cudaCreateChannelDesc(width, channel_count > 1 ? width : 0, upper_width, upper_width,
                               format.is_normalized ? cudaChannelFormatKindUnsignedNormalized8X1 +
                                                          name - CU_AD_FORMAT_UNORM_INT8X1
                                                    : channel_kinds[format.type]);
}

RUNTIME_API cudaMalloc3DArray(cudaArray_t *array, const struct cudaChannelFormatDesc *channels,
                              struct cudaExtent extent, unsigned flags) {
  ENTER_CONTEXT;
  CUDA_ARRAY3D_DESCRIPTOR descriptor = {extent.width, extent.height, extent.depth, .Flags = flags};
  return parse_channel_description(channels, &descriptor.Format, &descriptor.NumChannels)
             ?: convert_result(cuArray3DCreate_v2((CUarray *)array, &descriptor));
}

RUNTIME_API cudaMallocArray(cudaArray_t *array, const struct cudaChannelFormatDesc *channels,
                            size_t width, size_t height, unsigned flags) {
  SELECT_RUNTIME_VERSION();
  return cudaMalloc3DArray(array, channels, (struct cudaExtent){width, height}, flags);
}

RUNTIME_API cudaMallocMipmappedArray(cudaMipmappedArray_t *mipmap,
                                     const struct cudaChannelFormatDesc *channels,
                                     struct cudaExtent extent, unsigned level_count,
                                     unsigned flags) {
  ENTER_CONTEXT;
  CUDA_ARRAY3D_DESCRIPTOR descriptor = {extent.width, extent.height, extent.depth, .Flags = flags};
  return parse_channel_description(channels, &descriptor.Format, &descriptor.NumChannels)
             ?: convert_result(
                    cuMipmappedArrayCreate((CUmipmappedArray *)mipmap, &descriptor, level_count));
}

RUNTIME_API cudaFreeArray(cudaArray_t array) {
  ENTER_CONTEXT;
  return array ? convert_result(cuArrayDestroy((CUarray)array)) : cudaSuccess;
}

RUNTIME_API cudaFreeMipmappedArray(cudaMipmappedArray_t mipmap) {
  ENTER_CONTEXT;
  return mipmap ? convert_result(cuMipmappedArrayDestroy((CUmipmappedArray)mipmap)) : cudaSuccess;
}

RUNTIME_API cudaGetMipmappedArrayLevel(cudaArray_t *array, cudaMipmappedArray_const_t mipmap,
                                       unsigned level) {
  ENTER_CONTEXT;
  return convert_result(
      cuMipmappedArrayGetLevel((CUarray *)array, (CUmipmappedArray)mipmap, level));
}

/* Any output may be null. */
RUNTIME_API cudaArrayGetInfo(struct cudaChannelFormatDesc *channels, struct cudaExtent *extent,
                             unsigned *flags, cudaArray_t array) {
  ENTER_CONTEXT;
  CUDA_ARRAY3D_DESCRIPTOR descriptor;
  CUresult result = cuArray3DGetDescriptor_v2(&descriptor, (CUarray)array);
  if (result) return convert_result(result);
  if (channels) *channels = describe_channels(descriptor.Format, descriptor.NumChannels);
  if (extent) *extent = (struct cudaExtent){descriptor.Width, descriptor.Height, descriptor.Depth};
  if (flags) *flags = descriptor.Flags;
  return cudaSuccess;
}

RUNTIME_API cudaGetChannelDesc(struct cudaChannelFormatDesc *channels, cudaArray_const_t array) {
  ENTER_CONTEXT;
  return channels ? cudaArrayGetInfo(channels, NULL, NULL, (cudaArray_t)array)
                  : set_error(cudaErrorInvalidValue);
}

RUNTIME_API cudaDeviceGetTexture1DLinearMaxWidth(size_t *width,
                                                 const struct cudaChannelFormatDesc *channels,
                                                 int device) {
  ENTER_DEVICE(device);
  CUarray_format format;
  unsigned channel_count;
  return parse_channel_description(channels, &format, &channel_count)
             ?: convert_result(
                    cuDeviceGetTexture1DLinearMaxWidth(width, format, channel_count, device));
}
