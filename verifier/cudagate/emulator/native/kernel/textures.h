/* The executor's description of a texture or a surface. The driver creates and owns it. */
#pragma once

#define MAX_MIPMAP_LEVELS 16
#define CUBEMAP_FACE_COUNT 6

enum channel_type { CHANNEL_UNSIGNED, CHANNEL_SIGNED, CHANNEL_FLOAT };

struct texel_format {
  uint8_t type, channel_size, channel_count;
  bool is_normalized; /* an integer channel is read as a float in [0, 1] or [-1, 1] */
};

static inline unsigned get_texel_size(struct texel_format format) {
  return format.channel_size * format.channel_count;
}

/* The values of CUaddress_mode. */
enum address_mode { ADDRESS_WRAP, ADDRESS_CLAMP, ADDRESS_MIRROR, ADDRESS_BORDER };

/* A slice is a plane of a 3-D texture, a layer, or a face of a cubemap. */
struct texture_level {
  uint64_t address, pitch, slice_pitch;
  uint32_t size[3]; /* in texels; 1 along an axis that the texture lacks */
};

struct texture_geometry {
  uint8_t dimension_count; /* 2 for a cubemap */
  bool is_layered, is_cubemap;
};

struct texture {
  struct texture_geometry geometry;
  bool is_surface, is_linear_memory, is_mipmapped;
  struct texel_format format;
  uint32_t layer_count;
  uint32_t level_count; /* 0 for a reference that is not bound */
  struct texture_level levels[MAX_MIPMAP_LEVELS];

  uint8_t address_modes[3];
  bool has_normalized_coordinates, filters_texels, filters_levels;
  bool is_srgb, is_seamless, is_anisotropic;
  float level_bias, min_level, max_level;
  uint32_t border_texel[4]; /* in `format` */
};

/* Returns a handle for kernels, which is never reused; 0 if the host is out of memory. The PTX
   variable of a texture or surface reference contains a handle too. */
uint64_t register_texture(struct texture *texture);
void unregister_texture(uint64_t handle);
/* Returns null unless `handle` is registered. */
struct texture *find_texture(uint64_t handle);
/* Returns "destroyed" or "never created", for a handle that is not registered. */
const char *describe_invalid_texture(uint64_t handle);
/* Call this after setting the `format` and `is_srgb` of `texture`. */
void set_border_color(struct texture *texture, const float color[4]);
