// Runs the scenarios that its arguments name. Each prints one line of values.
#include <cuda.h>
#include <cuda_fp16.h>
#include <dlfcn.h>

#include <cstdio>
#include <map>
#include <string>
#include <vector>

static std::map<std::string, void (*)()> scenarios;
#define SCENARIO(name)                                          \
  static void name();                                           \
  static bool name##_is_registered = (scenarios[#name] = name); \
  static void name()

// Calls a function that the program does not link: one of the driver, or of an older runtime.
#define QUOTE(name) #name
#define DRIVER(name) ((decltype(&name))dlsym(RTLD_DEFAULT, QUOTE(name)))
template <class... Arguments>
static int call_removed(const char *name, Arguments... arguments) {
  return ((int (*)(Arguments...))dlsym(RTLD_DEFAULT, name))(arguments...);
}

using Texture = cudaTextureObject_t;
using Surface = cudaSurfaceObject_t;
static float *output;

static void print_values(std::vector<double> values) {
  for (double value : values) printf("%.9g ", value);
}

static void print_output(int count) {
  std::vector<float> host(count);
  cudaMemcpy(host.data(), output, count * sizeof(float), cudaMemcpyDeviceToHost);
  print_values({host.begin(), host.end()});
}

enum Fetch {
  TEX_1D,
  TEX_2D,
  TEX_3D,
  LAYER_1D,
  LAYER_2D,
  CUBE,
  CUBE_LAYER,
  LEVEL,
  GRADIENT,
  GATHER,
  INDEX,
  INTEGER,
  OFFSET,
  HALF,
  SIZE
};

__global__ void fetch_texel(Texture texture, Fetch fetch, float4 at, float4 *result) {
  float4 &r = *result;
  int4 n;
  unsigned halves[2];
  switch (fetch) {
    case TEX_1D: r = tex1D<float4>(texture, at.x); break;
    case TEX_2D: r = tex2D<float4>(texture, at.x, at.y); break;
    case TEX_3D: r = tex3D<float4>(texture, at.x, at.y, at.z); break;
    case LAYER_1D: r = tex1DLayered<float4>(texture, at.x, at.y); break;
    case LAYER_2D: r = tex2DLayered<float4>(texture, at.x, at.y, at.z); break;
    case CUBE: r = texCubemap<float4>(texture, at.x, at.y, at.z); break;
    case CUBE_LAYER: r = texCubemapLayered<float4>(texture, at.x, at.y, at.z, at.w); break;
    case LEVEL: r = tex2DLod<float4>(texture, at.x, at.y, at.z); break;
    case GRADIENT: r = tex2DGrad<float4>(texture, at.x, at.y, {at.z, 0}, {0, 0}); break;
    case GATHER: r = tex2Dgather<float4>(texture, at.x, at.y, 0); break;
    case INDEX: r = tex1Dfetch<float4>(texture, at.x); break;
    case INTEGER: n = tex1Dfetch<int4>(texture, at.x), r = {1.f * n.x, 1.f * n.y}; break;
    case OFFSET:
      asm("tex.2d.v4.f32.f32 {%0, _, _, _}, [%1, {%2, %3}], {-1, 2};"
          : "=f"(r.x)
          : "l"(texture), "f"(at.x), "f"(at.y));
      break;
    case HALF:
      asm("tex.2d.v2.f16x2.f32 {%0, %1}, [%2, {%3, %4}];"
          : "=r"(halves[0]), "=r"(halves[1])
          : "l"(texture), "f"(at.x), "f"(at.y));
      r.x = __low2float(*(half2 *)halves);
      break;
    case SIZE:
      asm("txq.width.b32 %0, [%3]; txq.level.height.b32 %1, [%3], 1; txq.depth.b32 %2, [%3];"
          : "=r"(n.x), "=r"(n.y), "=r"(n.z)
          : "l"(texture));
      r = {1.f * n.x, 1.f * n.y, 1.f * n.z};
  }
}

static void print_fetches(Texture texture, Fetch fetch, std::vector<float4> positions,
                          int channel_count = 1) {
  for (float4 position : positions) {
    fetch_texel<<<1, 1>>>(texture, fetch, position, (float4 *)output);
    print_output(channel_count);
  }
}

// Sets each texel to `first` plus its index.
static void fill_array(cudaArray_t array, float first = 0) {
  cudaExtent extent;
  cudaArrayGetInfo(nullptr, &extent, nullptr, array);
  extent.height += !extent.height, extent.depth += !extent.depth;
  std::vector<float> texels(extent.width * extent.height * extent.depth);
  for (float &texel : texels) texel = first++;
  cudaMemcpy3DParms copy{};
  copy.srcPtr = {texels.data(), extent.width * sizeof(float), extent.width, extent.height};
  copy.dstArray = array, copy.extent = extent, copy.kind = cudaMemcpyHostToDevice;
  cudaMemcpy3D(&copy);
}

static cudaArray_t allocate_array(cudaExtent extent, unsigned flags = 0,
                                  cudaChannelFormatDesc format = cudaCreateChannelDesc<float>()) {
  cudaArray_t array = nullptr;
  cudaMalloc3DArray(&array, &format, extent, flags);
  return array;
}

static cudaArray_t create_array(cudaExtent extent, unsigned flags = 0) {
  cudaArray_t array = allocate_array(extent, flags);
  fill_array(array);
  return array;
}

static cudaResourceDesc describe_resource(cudaArray_t array) {
  return {cudaResourceTypeArray, {{array}}};
}

template <class T>
static T *upload_values(std::vector<T> values) {
  T *data;
  cudaMalloc(&data, values.size() * sizeof(T));
  cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyDefault);
  return data;
}

template <class T>
static cudaResourceDesc describe_resource(
    T *data, size_t count, cudaChannelFormatDesc format = cudaCreateChannelDesc<T>()) {
  cudaResourceDesc resource{cudaResourceTypeLinear};
  resource.res.linear = {data, format, count * sizeof(T)};
  return resource;
}

static Texture create_texture(cudaResourceDesc resource, cudaTextureDesc sampler = {},
                              const cudaResourceViewDesc *view = nullptr) {
  Texture texture = 0;
  cudaCreateTextureObject(&texture, &resource, &sampler, view);
  return texture;
}

static Texture create_texture(cudaArray_t array, cudaTextureDesc sampler = {}) {
  return create_texture(describe_resource(array), sampler);
}

static Surface create_surface(cudaArray_t array) {
  Surface surface = 0;
  cudaResourceDesc resource = describe_resource(array);
  cudaCreateSurfaceObject(&surface, &resource);
  return surface;
}

static const cudaTextureDesc LINEAR_FILTER = {{}, cudaFilterModeLinear};
static const cudaTextureDesc NORMALIZED_READ = {
    {}, cudaFilterModePoint, cudaReadModeNormalizedFloat};

SCENARIO(address_modes) {
  for (auto mode :
       {cudaAddressModeWrap, cudaAddressModeClamp, cudaAddressModeMirror, cudaAddressModeBorder})
    print_fetches(create_texture(create_array({4, 2}), {{mode, mode}, {}, {}, 0, {9}, 1}), TEX_2D,
                  {{-0.3f, 0.7f}, {1.3f, 0.2f}});
}

SCENARIO(unnormalized_wrap) {
  print_fetches(create_texture(create_array({4})), TEX_1D, {{-1}, {2.9f}, {5}, {NAN}, {INFINITY}});
}

SCENARIO(filter_fraction) {
  print_fetches(create_texture(create_array({4}), LINEAR_FILTER), TEX_1D,
                {{0.501f}, {0.503f}, {0.8f}, {1.499f}, {9}});
}

SCENARIO(filter_2d_and_3d) {
  print_fetches(create_texture(create_array({4, 4}), LINEAR_FILTER), TEX_2D, {{1.75f, 2}});
  print_fetches(create_texture(create_array({4, 4, 4}), LINEAR_FILTER), TEX_3D,
                {{1.75f, 2, 1.25f}});
  const auto border = cudaAddressModeBorder;
  print_fetches(create_texture(create_array({4, 4}), {{border, border}, cudaFilterModeLinear}),
                TEX_2D, {{4, 3.5f}});
}

SCENARIO(layers) {
  print_fetches(create_texture(create_array({4, 0, 3}, cudaArrayLayered), LINEAR_FILTER), LAYER_1D,
                {{1, 2}});
  print_fetches(create_texture(create_array({2, 2, 3}, cudaArrayLayered)), LAYER_2D,
                {{1, 0, 1}, {0, 1, 7}});
}

SCENARIO(cubemaps) {
  print_fetches(create_texture(create_array({2, 2, 6}, cudaArrayCubemap)), CUBE,
                {{2, 1, 1}, {-2, 1, 1}, {1, 2, 1}, {1, -2, 1}, {1, 1, 2}, {1, 1, -2}});
  print_fetches(create_texture(create_array({2, 2, 12}, cudaArrayCubemap | cudaArrayLayered)),
                CUBE_LAYER, {{-2, 1, 1, 1}});
}

SCENARIO(mipmaps) {
  cudaResourceDesc resource{cudaResourceTypeMipmappedArray};
  auto format = cudaCreateChannelDesc<float>();
  cudaMallocMipmappedArray(&resource.res.mipmap.mipmap, &format, {8, 4}, 99);
  cudaArray_t array;
  for (int level = 0; !cudaGetMipmappedArrayLevel(&array, resource.res.mipmap.mipmap, level);
       level++)
    fill_array(array, 100 * level);
  cudaTextureDesc sampler{.normalizedCoords = 1, .maxMipmapLevelClamp = 9};
  print_fetches(create_texture(resource, sampler), LEVEL,
                {{0, 0, 1.4f}, {0.6f, 0, 1.6f}, {0, 0, 8}});
  sampler.mipmapFilterMode = cudaFilterModeLinear;
  print_fetches(create_texture(resource, sampler), LEVEL, {{0, 0, 1.25f}});
  print_fetches(create_texture(resource, sampler), GRADIENT, {{0, 0, 0.5f}});
  print_fetches(create_texture(resource, sampler), SIZE, {{}}, 3);
  const cudaResourceViewDesc view{cudaResViewFormatFloat1, 8, 4, 0, 2, 3};
  print_fetches(create_texture(resource, sampler, &view), LEVEL, {{}});
}

SCENARIO(gather_offset_and_half) {
  Texture texture = create_texture(create_array({4, 4}, cudaArrayTextureGather));
  print_fetches(texture, GATHER, {{2, 1}}, 4);
  print_fetches(texture, OFFSET, {{2, 1}});
  print_fetches(texture, HALF, {{2, 1}});
}

SCENARIO(formats) {
  print_fetches(create_texture(describe_resource(upload_values<char2>({{-3, 4}}), 1)), INTEGER,
                {{}}, 2);
  print_fetches(create_texture(describe_resource(upload_values<ushort2>({{65535, 7}}), 1)), INTEGER,
                {{}}, 2);
  print_fetches(create_texture(describe_resource(upload_values<ushort2>({{0x3e00, 0xc000}}), 1,
                                                 cudaCreateChannelDescHalf2())),
                INDEX, {{}}, 3);
  print_fetches(
      create_texture(describe_resource(upload_values<uchar2>({{255, 51}}), 1), NORMALIZED_READ),
      INDEX, {{}}, 2);
  print_fetches(create_texture(describe_resource(upload_values<short2>({{-32768, 32767}}), 1),
                               NORMALIZED_READ),
                INDEX, {{}}, 2);
}

SCENARIO(linear_and_pitched_memory) {
  float *data = upload_values<float>({1, 2, 3, 4, 5, 6, 7, 8, 9, 10});
  print_fetches(create_texture(describe_resource(data, 2)), INDEX, {{1}, {2}, {-1}});
  cudaResourceDesc resource{cudaResourceTypePitch2D};
  resource.res.pitch2D = {data, cudaCreateChannelDesc<float>(), 2, 2, 32};
  Texture texture = create_texture(resource, LINEAR_FILTER);
  print_fetches(texture, TEX_2D, {{1, 1}, {5, 5}});
  cudaTextureDesc sampler;
  cudaGetTextureObjectResourceDesc(&(resource = {}), texture);
  cudaGetTextureObjectTextureDesc(&sampler, texture);
  print_values({1. * resource.res.pitch2D.pitchInBytes, 1. * resource.res.pitch2D.desc.x,
                1. * sampler.filterMode});
}

SCENARIO(array_copies) {
  cudaArray_t source = create_array({4, 4}), destination = create_array({3, 2});
  cudaMemcpy2DArrayToArray(destination, 4, 0, source, 8, 2, 8, 2);
  cudaMemcpy2DFromArray(output, 12, destination, 0, 0, 12, 2, cudaMemcpyDeviceToDevice);
  print_output(6);
  cudaMemcpyFromArray(output, source, 12, 1, 8, cudaMemcpyDefault);
  print_output(2);
  cudaMemcpy3DParms copy{create_array({4, 4, 4}), {1, 2, 2}};
  copy.dstPtr = {output, 8, 2, 1}, copy.extent = {2, 1, 2}, copy.kind = cudaMemcpyDefault;
  cudaMemcpy3D(&copy);
  print_output(4);
}

SCENARIO(refused_calls) {
  Texture texture;
  cudaArray_t array = allocate_array({4, 4}, 0, cudaCreateChannelDesc<int>()), unused;
  cudaResourceDesc resource = describe_resource(array);
  auto format = cudaCreateChannelDesc<float>(),
       three_channels = cudaCreateChannelDesc(8, 8, 8, 0, cudaChannelFormatKindSigned);
  for (cudaError_t error :
       {cudaMallocArray(&unused, &three_channels, 4, 4),
        cudaMalloc3DArray(&unused, &format, {16385, 1, 1}),
        cudaMalloc3DArray(&unused, &format, {4, 2, 6}, cudaArrayCubemap),
        cudaCreateTextureObject(&texture, &resource, &LINEAR_FILTER, nullptr),
        cudaCreateTextureObject(&texture, &resource, &NORMALIZED_READ, nullptr),
        cudaMemcpy2DToArray(array, 0, 0, output, 8, 16, 2, cudaMemcpyDefault),
        cudaMemcpy2DToArray(array, 0, 0, output, 16, 16, 2, cudaMemcpyDeviceToHost)})
    printf("%d ", error);
}

SCENARIO(limits) {
  cudaDeviceProp properties;
  int depth;
  cudaGetDeviceProperties(&properties, 0);
  cudaDeviceGetAttribute(&depth, cudaDevAttrMaxTexture3DDepth, 0);
  printf("%d %d %d %d", depth, properties.maxTexture2D[0], properties.maxTexture2D[1],
         properties.maxSurfaceCubemapLayered[1]);
}

enum SurfaceAccess {
  READ_TRAP,
  READ_CLAMP,
  READ_ZERO,
  WRITE_TRAP,
  WRITE_ZERO,
  WRITE_3D,
  WRITE_FACE,
  WRITE_FORMATTED,
  REDUCE,
  MINIMIZE,
  WIDTH
};

__global__ void access_surface(Surface surface, SurfaceAccess access, int3 at, float *result) {
  const float value = 100 + threadIdx.x;
  int width;
  switch (access) {
    case READ_TRAP: *result = 2 * surf2Dread<float>(surface, at.x, at.y); break;
    case READ_CLAMP: *result = surf2Dread<float>(surface, at.x, at.y, cudaBoundaryModeClamp); break;
    case READ_ZERO: *result = surf2Dread<float>(surface, at.x, at.y, cudaBoundaryModeZero); break;
    case WRITE_TRAP: surf2Dwrite(value, surface, at.x, at.y); break;
    case WRITE_ZERO: surf2Dwrite(value, surface, at.x, at.y, cudaBoundaryModeZero); break;
    case WRITE_3D: surf3Dwrite(float2{value, -value}, surface, at.x, at.y, at.z); break;
    case WRITE_FACE: surfCubemapwrite(value, surface, at.x, at.y, at.z); break;
    case WRITE_FORMATTED:
      asm("sust.p.1d.v2.b32.trap [%0, {%1}], {-300, 5};" ::"l"(surface), "r"(at.x));
      break;
    case REDUCE: asm("sured.b.add.1d.u32.trap [%0, {%1}], 2;" ::"l"(surface), "r"(at.x)); break;
    case MINIMIZE: asm("sured.p.min.1d.b32.trap [%0, {%1}], -7;" ::"l"(surface), "r"(at.x)); break;
    case WIDTH: asm("suq.width.b32 %0, [%1];" : "=r"(width) : "l"(surface)); *result = width;
  }
}

static void run_access(cudaArray_t array, SurfaceAccess access, int3 at, int thread_count = 1,
                       cudaStream_t stream = 0) {
  access_surface<<<1, thread_count, 0, stream>>>(create_surface(array), access, at, output);
}

SCENARIO(surface_boundary_modes) {
  cudaArray_t array = create_array({4, 2}, cudaArraySurfaceLoadStore);
  run_access(array, WRITE_TRAP, {8, 1});
  run_access(array, WRITE_ZERO, {16, 0});
  for (auto [access, at] : {std::pair{READ_TRAP, int3{8, 1}},
                            {READ_CLAMP, {-4, 1}},
                            {READ_CLAMP, {40, 5}},
                            {READ_ZERO, {4, 2}},
                            {WIDTH, {}}}) {
    run_access(array, access, at);
    print_output(1);
  }
}

SCENARIO(surface_slices) {
  cudaArray_t volume = create_array({4, 2, 3}), cubemap = create_array({2, 2, 6}, cudaArrayCubemap);
  run_access(volume, WRITE_3D, {8, 1, 2});
  print_fetches(create_texture(volume), TEX_3D, {{1, 1, 2}, {2, 1, 2}, {3, 1, 2}});
  run_access(cubemap, WRITE_FACE, {4, 0, 1});
  print_fetches(create_texture(cubemap), CUBE, {{-2, 1, 1}});
}

SCENARIO(surface_formats_and_reductions) {
  cudaArray_t bytes = allocate_array({2}, 0, cudaCreateChannelDesc<char2>()),
              counts = allocate_array({2}, 0, cudaCreateChannelDesc<int>());
  int host_counts[2] = {1, 1};
  char2 texel;
  cudaMemcpyToArray(counts, 0, 0, host_counts, sizeof host_counts, cudaMemcpyDefault);
  run_access(bytes, WRITE_FORMATTED, {1});
  run_access(counts, REDUCE, {0}, 40);
  run_access(counts, MINIMIZE, {1});
  cudaMemcpyFromArray(&texel, bytes, 2, 0, sizeof texel, cudaMemcpyDefault);
  cudaMemcpyFromArray(host_counts, counts, 0, 0, sizeof host_counts, cudaMemcpyDefault);
  printf("%d %d %d %d", texel.x, texel.y, host_counts[0], host_counts[1]);
}

// CUDA 12 cannot declare a reference, so this has the PTX and the registration of an older nvcc.
// A declaration must be outside any function, so the first kernel closes its own body.
__global__ void declare_references() {
  asm volatile("ret; } .global .texref old_texture; .global .surfref old_surface; .func rest() {");
}

extern "C" __global__ void use_references(Fetch fetch, float x, float *result) {
  if (fetch == INDEX)
    asm("tex.1d.v4.f32.s32 {%0, _, _, _}, [old_texture, {%1}];" : "=f"(*result) : "r"(int(x)));
  if (fetch == TEX_1D)
    asm("tex.1d.v4.f32.f32 {%0, _, _, _}, [old_texture, {%1}];" : "=f"(*result) : "f"(x));
  if (fetch == SIZE)
    asm("suld.b.1d.b32.trap {%0}, [old_surface, {%1}];" : "=r"(*(int *)result) : "r"(int(x)));
}

static void **fatbin;
extern "C" void __cudaRegisterFatBinaryEnd(void **registered) { fatbin = registered; }
static struct {
  int normalized, filter_mode, other_fields[29];
} old_texture;
static cudaChannelFormatDesc old_surface;

static void print_reference(Fetch fetch, float x) {
  use_references<<<1, 1>>>(fetch, x, output);
  print_output(1);
}

SCENARIO(references) {
  size_t offset;
  auto format = cudaCreateChannelDesc<float>();
  call_removed("cudaBindTexture", &offset, &old_texture, upload_values<float>({5, 6}) + 1, &format,
               size_t{~0u});
  print_reference(INDEX, offset / sizeof(float));
  print_reference(INDEX, 2);
  cudaArray_t array = create_array({4});
  call_removed("cudaBindTextureToArray", &old_texture, array, &format);
  print_reference(TEX_1D, 2.25f);
  old_texture.filter_mode = cudaFilterModeLinear;
  print_reference(TEX_1D, 2.25f);
  call_removed("cudaBindSurfaceToArray", &old_surface, array, &format);
  print_reference(SIZE, 12);
}

SCENARIO(driver_objects) {
  CUarray array;
  CUDA_ARRAY3D_DESCRIPTOR shape{2, 2, 2, CU_AD_FORMAT_UNSIGNED_INT8, 1};
  DRIVER(cuArray3DCreate)(&array, &shape);
  const unsigned char padded[] = {1, 0, 51, 1, 102, 153, 1, 1, 1, 1, 204, 255, 1, 0, 0};
  CUDA_MEMCPY3D copy{.srcXInBytes = 1,
                     .srcMemoryType = CU_MEMORYTYPE_HOST,
                     .srcHost = padded,
                     .srcPitch = 3,
                     .srcHeight = 3,
                     .dstMemoryType = CU_MEMORYTYPE_ARRAY,
                     .dstArray = array,
                     .WidthInBytes = 2,
                     .Height = 2,
                     .Depth = 2};
  DRIVER(cuMemcpy3D)(&copy);
  CUDA_RESOURCE_DESC resource{CU_RESOURCE_TYPE_ARRAY, {{array}}};
  CUDA_TEXTURE_DESC sampler{{CU_TR_ADDRESS_MODE_BORDER}};
  sampler.borderColor[0] = 0.6f;
  CUtexObject texture;
  DRIVER(cuTexObjectCreate)(&texture, &resource, &sampler, nullptr);
  print_fetches(texture, TEX_3D, {{0, 1, 0}, {1, 0, 1}, {2, 0, 0}});

  CUdeviceptr pitched;
  size_t pitch;
  DRIVER(cuMemAllocPitch)(&pitched, &pitch, 8, 2, 4);
  DRIVER(cuMemsetD2D32)(pitched, pitch, 0x40400000, 2, 2);
  CUDA_MEMCPY2D rows{.srcXInBytes = 4,
                     .srcMemoryType = CU_MEMORYTYPE_DEVICE,
                     .srcDevice = pitched,
                     .srcPitch = pitch,
                     .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                     .dstDevice = (CUdeviceptr)output,
                     .WidthInBytes = 4,
                     .Height = 2};
  DRIVER(cuMemcpy2D)(&rows);
  print_output(2);
}

SCENARIO(driver_references) {
  CUmodule module;
  CUfunction function;
  CUtexref reference;
  DRIVER(cuModuleLoadData)(&module, R"(.version 7.0
    .target sm_75
    .address_size 64
    .global .texref image;
    .entry sample(.param .u64 result) { .reg .f32 f; .reg .u64 a;
      ld.param.u64 a, [result]; mov.f32 f, 1.5;
      tex.1d.v4.f32.f32 {f, _, _, _}, [image, {f}]; st.f32 [a], f; })");
  DRIVER(cuModuleGetFunction)(&function, module, "sample");
  DRIVER(cuModuleGetTexRef)(&reference, module, "image");
  DRIVER(cuTexRefSetArray)(reference, (CUarray)create_array({4}), CU_TRSA_OVERRIDE_FORMAT);
  DRIVER(cuTexRefSetFlags)(reference, CU_TRSF_NORMALIZED_COORDINATES);
  DRIVER(cuTexRefSetFilterMode)(reference, CU_TR_FILTER_MODE_LINEAR);
  void *arguments[] = {&output};
  DRIVER(cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, 0, arguments, nullptr);
  print_output(1);
}

// Returns a 4 by 4 array of which only the two left columns are initialized.
static cudaArray_t create_partial_array() {
  cudaArray_t array = allocate_array({4, 4});
  cudaMemcpy2DArrayToArray(array, 0, 0, create_array({4, 4}), 0, 0, 8, 4);
  return array;
}

static cudaStream_t create_stream() {
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  return stream;
}

// Another stream overwrites the two right columns while a kernel reads at `x`.
static void fetch_during_copy(float x) {
  cudaArray_t array = create_array({4, 4});
  Texture texture = create_texture(array, LINEAR_FILTER);
  float *zeros = upload_values(std::vector<float>(8));
  cudaMemcpy2DToArrayAsync(array, 8, 0, zeros, 8, 8, 4, cudaMemcpyDefault, create_stream());
  fetch_texel<<<1, 1, 0, create_stream()>>>(texture, TEX_2D, {x, 2}, (float4 *)output);
  print_output(1);
}

__global__ void update_in_place(Texture texture, float *data, bool fetches_again) {
  data[threadIdx.x] = tex1Dfetch<float>(texture, threadIdx.x) + 1;
  __syncthreads();
  if (fetches_again) data[2] = tex1Dfetch<float>(texture, (int)data[0] - 1);
}

static void run_update(bool fetches_again) {
  float *data = upload_values<float>({1, 2, 3});
  update_in_place<<<1, 2>>>(create_texture(describe_resource(data, 2)), data, fetches_again);
  cudaMemcpy(output, data, 8, cudaMemcpyDefault);
  print_output(2);
}

__global__ void scale_row(float *row) { row[threadIdx.x] *= 3; }
__global__ void sum_pair(const float *row, float *sum) { *sum = row[0] + row[1]; }

// Scales a row of 2 elements and its padding, and then sums 2 elements from `first_summed` on.
static void scale_pitched_row(size_t initialized_size, int first_summed) {
  float *row;
  size_t pitch;
  cudaMallocPitch(&row, &pitch, 8, 1);
  cudaMemcpy(row, upload_values<float>({1, 2}), initialized_size, cudaMemcpyDefault);
  scale_row<<<1, 32>>>(row);
  sum_pair<<<1, 1>>>(row + first_summed, output);
  print_output(1);
}

SCENARIO(scaled_padding) { scale_pitched_row(8, 0); }
SCENARIO(summed_padding) { scale_pitched_row(8, 1); }
SCENARIO(uninitialized_row) { scale_pitched_row(4, 0); }
SCENARIO(unweighted_texel) {
  print_fetches(create_texture(create_partial_array(), LINEAR_FILTER), TEX_2D, {{1.5f, 1}});
}
SCENARIO(uninitialized_texel) {
  print_fetches(create_texture(create_partial_array(), LINEAR_FILTER), TEX_2D, {{1.6f, 1}});
}
SCENARIO(uninitialized_surface) { run_access(create_partial_array(), READ_TRAP, {8, 0}); }
SCENARIO(disjoint_streams) { fetch_during_copy(1.5f); }
SCENARIO(copy_during_fetch) { fetch_during_copy(1.6f); }
SCENARIO(fetch_before_write) { run_update(false); }
SCENARIO(fetch_after_write) { run_update(true); }
SCENARIO(surface_out_of_range) { run_access(create_array({4, 4}), WRITE_TRAP, {16, 0}); }
SCENARIO(surface_misaligned) { run_access(create_array({4, 4}), WRITE_ZERO, {1, 0}); }
SCENARIO(surface_race) { run_access(create_array({4, 4}), WRITE_TRAP, {0, 0}, 2); }
SCENARIO(unbound_reference) { print_reference(INDEX, 0); }
SCENARIO(other_geometry) { print_fetches(create_texture(create_array({4, 4})), LAYER_2D, {{}}); }
SCENARIO(beyond_allocation) {
  print_fetches(create_texture(describe_resource(upload_values<float>({1}), 2)), INDEX, {{1}});
}
SCENARIO(misaligned_memory) { create_texture(describe_resource(output + 1, 2)); }
SCENARIO(copy_out_of_range) {
  cudaMemcpy2DToArray(create_array({4, 4}), 12, 0, output, 8, 8, 2, cudaMemcpyDefault);
}
SCENARIO(compressed_format) {
  allocate_array({4, 4}, 0, cudaCreateChannelDesc<cudaChannelFormatKindUnsignedBlockCompressed1>());
}

SCENARIO(surface_stream_race) {
  cudaArray_t array = create_array({4, 4});
  run_access(array, WRITE_TRAP, {}, 1, create_stream());
  run_access(array, READ_TRAP, {}, 1, create_stream());
}

SCENARIO(destroyed_object) {
  Texture texture = create_texture(create_array({4, 4}));
  cudaDestroyTextureObject(texture);
  print_fetches(texture, TEX_2D, {{}});
}

SCENARIO(destroyed_twice) {
  Surface surface = create_surface(create_array({4, 4}));
  cudaDestroySurfaceObject(surface);
  cudaDestroySurfaceObject(surface);
}

SCENARIO(fetch_from_freed_array) {
  cudaArray_t array = create_array({4, 4});
  Texture texture = create_texture(array);
  cudaFreeArray(array);
  print_fetches(texture, TEX_2D, {{}});
}

SCENARIO(copy_to_freed_array) {
  cudaArray_t array = create_array({4, 4});
  cudaFreeArray(array);
  cudaMemcpy2DToArray(array, 0, 0, output, 8, 8, 2, cudaMemcpyDefault);
}

int main(int count, char **arguments) {
  call_removed("__cudaRegisterTexture", fatbin, &old_texture, nullptr, "old_texture", 1, 0, 0);
  call_removed("__cudaRegisterSurface", fatbin, &old_surface, nullptr, "old_surface", 1, 0);
  output = upload_values(std::vector<float>(8));
  for (int index = 1; index < count; index++) {
    scenarios.at(arguments[index])();
    puts("");
  }
  cudaDeviceSynchronize();
}
