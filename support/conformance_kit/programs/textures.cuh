// Textures and surfaces. Each case prints the bits of its results, so any difference shows.
#pragma once
#include "harness.cuh"

constexpr int SAMPLE_COUNT = 64;

// Returns a reproducible value in [0, 1).
__host__ __device__ static float get_random_value(unsigned index) {
  index = (index + 1) * 2654435761u;
  return ((index ^ index >> 15) * 2246822519u >> 16) / 65536.0f;
}

template <class T>
static void fill_array(cudaArray_t array, float scale) {
  cudaExtent extent;
  cudaArrayGetInfo(nullptr, &extent, nullptr, array);
  extent.height += !extent.height, extent.depth += !extent.depth;
  std::vector<T> texels(extent.width * extent.height * extent.depth);
  for (size_t i = 0; i < texels.size(); i++) texels[i] = T(get_random_value(i + 1000) * scale);
  cudaMemcpy3DParms copy{};
  copy.srcPtr = {texels.data(), extent.width * sizeof(T), extent.width, extent.height};
  copy.dstArray = array, copy.extent = extent, copy.kind = cudaMemcpyHostToDevice;
  cudaMemcpy3D(&copy);
}

template <class T = float>
static cudaResourceDesc create_array(cudaExtent extent, unsigned flags = 0, float scale = 256) {
  cudaResourceDesc resource{cudaResourceTypeArray};
  auto format = cudaCreateChannelDesc<T>();
  cudaMalloc3DArray(&resource.res.array.array, &format, extent, flags);
  fill_array<T>(resource.res.array.array, scale);
  return resource;
}

static cudaTextureDesc describe_sampler(cudaTextureFilterMode filter,
                                        cudaTextureAddressMode mode = cudaAddressModeClamp) {
  cudaTextureDesc sampler{{mode, mode, mode}, filter};
  sampler.normalizedCoords = 1;
  sampler.borderColor[0] = 0.75f;
  return sampler;
}

static void print_bits(const void *device) {
  finish_launch();
  unsigned host[SAMPLE_COUNT];
  cudaMemcpy(host, device, sizeof host, cudaMemcpyDeviceToHost);
  for (unsigned bits : host) printf("%x ", bits);
}

// `fetch` gets three coordinates in [-0.5, 1.5).
#define TEXTURE_KERNEL(name, fetch)                                              \
  __global__ void name(cudaTextureObject_t texture, float *output) {             \
    const int index = threadIdx.x;                                               \
    const float x = 2 * get_random_value(3 * index) - 0.5f;                      \
    [[maybe_unused]] const float y = 2 * get_random_value(3 * index + 1) - 0.5f, \
                                 z = 2 * get_random_value(3 * index + 2) - 0.5f; \
    output[index] = fetch;                                                       \
  }

TEXTURE_KERNEL(fetch_1d, tex1D<float>(texture, x))
TEXTURE_KERNEL(fetch_2d, tex2D<float>(texture, x, y))
TEXTURE_KERNEL(fetch_3d, tex3D<float>(texture, x, y, z))
TEXTURE_KERNEL(fetch_layer, tex2DLayered<float>(texture, x, y, index % 5 - 1))
TEXTURE_KERNEL(fetch_cubemap, texCubemap<float>(texture, x - 0.5f, y - 0.5f, z - 0.5f))
TEXTURE_KERNEL(fetch_level, tex2DLod<float>(texture, x, y, 3 * z))
TEXTURE_KERNEL(fetch_gradient, tex2DGrad<float>(texture, x, y, {z / 4, 0.02f}, {0.01f, x / 8}))
TEXTURE_KERNEL(fetch_by_index, tex1Dfetch<float>(texture, int(x * 32)))
TEXTURE_KERNEL(gather_2d,
               tex2Dgather<float4>(texture, x, y).x + 256 * tex2Dgather<float4>(texture, x, y).z)

static void print_samples(void (*kernel)(cudaTextureObject_t, float *), cudaResourceDesc resource,
                          cudaTextureDesc sampler) {
  cudaTextureObject_t texture = 0;
  SHOW(cudaCreateTextureObject(&texture, &resource, &sampler, nullptr));
  float *output = upload_sequence<float>(SAMPLE_COUNT);
  kernel<<<1, SAMPLE_COUNT>>>(texture, output);
  print_bits(output);
}

CASE(ok_texture_address_modes) {
  for (auto mode :
       {cudaAddressModeWrap, cudaAddressModeClamp, cudaAddressModeMirror, cudaAddressModeBorder})
    for (auto filter : {cudaFilterModePoint, cudaFilterModeLinear})
      print_samples(fetch_2d, create_array({13, 8}), describe_sampler(filter, mode));
}

CASE(ok_texture_1d_and_3d) {
  auto sampler = describe_sampler(cudaFilterModeLinear, cudaAddressModeBorder);
  print_samples(fetch_1d, create_array({13}), sampler);
  print_samples(fetch_3d, create_array({7, 4, 5}), sampler);
}

CASE(ok_texture_normalized_reads) {
  for (auto filter : {cudaFilterModePoint, cudaFilterModeLinear}) {
    auto sampler = describe_sampler(filter);
    sampler.readMode = cudaReadModeNormalizedFloat;
    print_samples(fetch_2d, create_array<unsigned char>({13, 8}), sampler);
    print_samples(fetch_2d, create_array<signed char>({13, 8}, 0, -128), sampler);
    print_samples(fetch_2d, create_array<short>({13, 8}, 0, -32768), sampler);
  }
}

CASE(ok_texture_layers_and_gather) {
  auto sampler = describe_sampler(cudaFilterModeLinear);
  print_samples(fetch_layer, create_array({6, 5, 3}, cudaArrayLayered), sampler);
  print_samples(fetch_cubemap, create_array({8, 8, 6}, cudaArrayCubemap), sampler);
  print_samples(gather_2d, create_array({13, 8}, cudaArrayTextureGather), sampler);
}

static void print_mipmap_samples(void (*kernel)(cudaTextureObject_t, float *)) {
  cudaResourceDesc resource{cudaResourceTypeMipmappedArray};
  auto format = cudaCreateChannelDesc<float>();
  cudaMallocMipmappedArray(&resource.res.mipmap.mipmap, &format, {16, 8}, 4);
  cudaArray_t array;
  for (int level = 0; level < 4; level++) {
    cudaGetMipmappedArrayLevel(&array, resource.res.mipmap.mipmap, level);
    fill_array<float>(array, 256 >> level);
  }
  for (auto filter : {cudaFilterModePoint, cudaFilterModeLinear}) {
    auto sampler = describe_sampler(cudaFilterModeLinear);
    sampler.mipmapFilterMode = filter, sampler.maxMipmapLevelClamp = 3;
    print_samples(kernel, resource, sampler);
  }
}

CASE(ok_texture_mipmap_levels) { print_mipmap_samples(fetch_level); }
CASE(ok_texture_mipmap_gradients) { print_mipmap_samples(fetch_gradient); }

CASE(ok_texture_linear_memory) {
  cudaResourceDesc resource{cudaResourceTypeLinear};
  resource.res.linear = {upload_sequence<float>(64), cudaCreateChannelDesc<float>(), 32 * 4};
  print_samples(fetch_by_index, resource, {});
}

__global__ void read_surface(cudaSurfaceObject_t surface, int *output) {
  const int x = 4 * (threadIdx.x % 8) - 8, y = threadIdx.x / 8 % 4 * 2 - 1;
  output[threadIdx.x] = threadIdx.x < 32 ? surf2Dread<int>(surface, x, y, cudaBoundaryModeClamp)
                                         : surf2Dread<int>(surface, x, y, cudaBoundaryModeZero);
}

__global__ void write_surface(cudaSurfaceObject_t surface, int x) {
  surf2Dwrite(-1, surface, x, 1);
}

static void print_surface(int written_x) {
  cudaResourceDesc resource = create_array<int>({4, 4}, cudaArraySurfaceLoadStore);
  cudaSurfaceObject_t surface = 0;
  SHOW(cudaCreateSurfaceObject(&surface, &resource));
  int *output = upload_sequence(SAMPLE_COUNT);
  write_surface<<<1, 1>>>(surface, written_x);
  finish_launch();
  if (cudaPeekAtLastError()) return;
  read_surface<<<1, SAMPLE_COUNT>>>(surface, output);
  print_bits(output);
}

CASE(ok_surface_boundary_modes) { print_surface(8); }
CASE(bug_surface_out_of_range) { print_surface(16); }
CASE(bug_surface_misaligned) { print_surface(2); }

CASE(api_texture_errors) {
  cudaArray_t array;
  cudaTextureObject_t texture;
  auto format = cudaCreateChannelDesc<float>(),
       three_channels = cudaCreateChannelDesc(8, 8, 8, 0, cudaChannelFormatKindSigned);
  SHOW(cudaMallocArray(&array, &three_channels, 4, 4));
  SHOW(cudaMallocArray(&array, &format, 0, 0));
  SHOW(cudaMallocArray(&array, &format, 1 << 18, 1));
  SHOW(cudaMalloc3DArray(&array, &format, {4, 4, 5}, cudaArrayCubemap));
  cudaResourceDesc resource = create_array<int>({4, 4});
  auto sampler = describe_sampler(cudaFilterModeLinear);
  SHOW(cudaCreateTextureObject(&texture, &resource, &sampler, nullptr));
  sampler.filterMode = cudaFilterModePoint, sampler.readMode = cudaReadModeNormalizedFloat;
  SHOW(cudaCreateTextureObject(&texture, &resource, &sampler, nullptr));
  SHOW(cudaCreateSurfaceObject(&texture, &resource));
  SHOW(cudaDestroyTextureObject(0));
  SHOW(cudaFreeArray(nullptr));
}
