/* The largest textures and surfaces, from the CUDA Programming Guide. */
#pragma once

#define TEXTURE_PITCH_ALIGNMENT 32

/* Each limit: its name after CU_DEVICE_ATTRIBUTE_MAXIMUM_, that attribute's number, and its values
   before sm_60 and from sm_60 on. The order is that of the fields of cudaDeviceProp. */
#define TEXTURE_LIMITS(X)                           \
  X(TEXTURE1D_WIDTH, 21, 65536, 131072)             \
  X(TEXTURE1D_MIPMAPPED_WIDTH, 77, 16384, 32768)    \
  X(TEXTURE1D_LINEAR_WIDTH, 69, 1 << 27, 1 << 28)   \
  X(TEXTURE2D_WIDTH, 22, 65536, 131072)             \
  X(TEXTURE2D_HEIGHT, 23, 65536, 65536)             \
  X(TEXTURE2D_MIPMAPPED_WIDTH, 73, 16384, 32768)    \
  X(TEXTURE2D_MIPMAPPED_HEIGHT, 74, 16384, 32768)   \
  X(TEXTURE2D_LINEAR_WIDTH, 70, 65000, 131072)      \
  X(TEXTURE2D_LINEAR_HEIGHT, 71, 65000, 65000)      \
  X(TEXTURE2D_LINEAR_PITCH, 72, 1048544, 2097120)   \
  X(TEXTURE2D_GATHER_WIDTH, 45, 16384, 32768)       \
  X(TEXTURE2D_GATHER_HEIGHT, 46, 16384, 32768)      \
  X(TEXTURE3D_WIDTH, 24, 4096, 16384)               \
  X(TEXTURE3D_HEIGHT, 25, 4096, 16384)              \
  X(TEXTURE3D_DEPTH, 26, 4096, 16384)               \
  X(TEXTURE3D_WIDTH_ALTERNATE, 47, 2048, 8192)      \
  X(TEXTURE3D_HEIGHT_ALTERNATE, 48, 2048, 8192)     \
  X(TEXTURE3D_DEPTH_ALTERNATE, 49, 16384, 32768)    \
  X(TEXTURECUBEMAP_WIDTH, 52, 16384, 32768)         \
  X(TEXTURE1D_LAYERED_WIDTH, 42, 16384, 32768)      \
  X(TEXTURE1D_LAYERED_LAYERS, 43, 2048, 2048)       \
  X(TEXTURE2D_LAYERED_WIDTH, 27, 16384, 32768)      \
  X(TEXTURE2D_LAYERED_HEIGHT, 28, 16384, 32768)     \
  X(TEXTURE2D_LAYERED_LAYERS, 29, 2048, 2048)       \
  X(TEXTURECUBEMAP_LAYERED_WIDTH, 53, 16384, 32768) \
  X(TEXTURECUBEMAP_LAYERED_LAYERS, 54, 2046, 2046)  \
  X(SURFACE1D_WIDTH, 55, 16384, 32768)              \
  X(SURFACE2D_WIDTH, 56, 65536, 131072)             \
  X(SURFACE2D_HEIGHT, 57, 65536, 65536)             \
  X(SURFACE3D_WIDTH, 58, 4096, 16384)               \
  X(SURFACE3D_HEIGHT, 59, 4096, 16384)              \
  X(SURFACE3D_DEPTH, 60, 4096, 16384)               \
  X(SURFACE1D_LAYERED_WIDTH, 61, 16384, 32768)      \
  X(SURFACE1D_LAYERED_LAYERS, 62, 2048, 2048)       \
  X(SURFACE2D_LAYERED_WIDTH, 63, 16384, 32768)      \
  X(SURFACE2D_LAYERED_HEIGHT, 64, 16384, 32768)     \
  X(SURFACE2D_LAYERED_LAYERS, 65, 2048, 2048)       \
  X(SURFACECUBEMAP_WIDTH, 66, 16384, 32768)         \
  X(SURFACECUBEMAP_LAYERED_WIDTH, 67, 16384, 32768) \
  X(SURFACECUBEMAP_LAYERED_LAYERS, 68, 2046, 2046)

#define TEXTURE_LIMIT_CONSTANT(name, attribute, old_value, value) MAX_##name = attribute,
enum texture_limit { TEXTURE_LIMITS(TEXTURE_LIMIT_CONSTANT) };

/* Returns -1 if `attribute` is not an `enum texture_limit`. */
static inline int get_texture_limit(int attribute, int arch) {
#define TEXTURE_LIMIT_CASE(name, number, old_value, value) \
  case number: return arch < 60 ? old_value : value;
  switch (attribute) { TEXTURE_LIMITS(TEXTURE_LIMIT_CASE) }
  return -1;
}
