/* The table of textures and surfaces, and `txq` and `suq`. lowering/textures.py emits the calls. */

/* By handle. As on a GPU, handles are small numbers, and 0 is not one. */
static struct {
  struct texture **textures;
  uint64_t count, capacity;
} texture_table = {.count = 1};

uint64_t register_texture(struct texture *texture) {
  if (texture_table.count >= texture_table.capacity) {
    const uint64_t capacity = texture_table.capacity * 2 + 64;
    struct texture **textures = realloc(texture_table.textures, capacity * sizeof *textures);
    if (!textures) return 0;
    texture_table.textures = textures, texture_table.capacity = capacity;
  }
  texture_table.textures[texture_table.count] = texture;
  return texture_table.count++;
}

void unregister_texture(uint64_t handle) { texture_table.textures[handle] = NULL; }

INLINE bool was_registered(uint64_t handle) { return handle && handle < texture_table.count; }

struct texture *find_texture(uint64_t handle) {
  return was_registered(handle) ? texture_table.textures[handle] : NULL;
}

const char *describe_invalid_texture(uint64_t handle) {
  return was_registered(handle) ? "destroyed" : "never created";
}

/* `operand` is a handle, or the address of a reference's variable. */
static const struct texture *require_texture(struct warp *warp, const struct site *site,
                                             uint32_t lane, uint64_t operand, bool is_surface) {
  const char *name = is_surface ? "surface" : "texture";
  const struct texture *texture = find_texture(operand);
  if (!texture) {
    const struct target variable = find_target(warp, SPACE_GLOBAL, operand);
    if (!variable.storage || variable.address != operand || variable.size != sizeof operand)
      abort_launch(warp, site, lane, "invalid-handle", RESULT_ILLEGAL_ADDRESS,
                   "uses the %s object %#" PRIx64 ", which was %s", name, operand,
                   describe_invalid_texture(operand));
    texture = find_texture(load_bytes(variable.storage->data, sizeof operand));
  }
  if (!texture || !texture->level_count)
    abort_launch(warp, site, lane, "invalid-handle", RESULT_ILLEGAL_ADDRESS,
                 "uses a %s reference that is not bound", name);
  if (texture->is_surface != is_surface)
    abort_launch(warp, site, lane, "invalid-handle", RESULT_ILLEGAL_ADDRESS,
                 "expected a %s, got the %s object %#" PRIx64, name,
                 is_surface ? "texture" : "surface", operand);
  return texture;
}

/* Reads a geometry from three immediates. */
INLINE struct texture_geometry read_geometry(const int32_t *immediates) {
  return (struct texture_geometry){immediates[0], immediates[1], immediates[2]};
}

static struct text describe_geometry(struct texture_geometry geometry) {
  const char *layers = geometry.is_layered ? " layered" : "";
  return geometry.is_cubemap ? format_text("cubemap%s", layers)
                             : format_text("%u-D%s", geometry.dimension_count, layers);
}

/* NVIDIA defines no result for an access with another geometry than the array's. A GPU treats a 1-D
   array as a 2-D one with one row, which programs rely on. */
INLINE void require_geometry(const struct site *site, struct texture_geometry access,
                             struct texture_geometry array) {
  const bool are_both_planar =
      !array.is_layered && access.dimension_count < 3 && array.dimension_count < 3;
  if (access.is_layered != array.is_layered || access.is_cubemap != array.is_cubemap ||
      (access.dimension_count != array.dimension_count && !are_both_planar))
    abort_unsupported(site, "a %s access to a %s array, whose result is undefined",
                      describe_geometry(access).characters, describe_geometry(array).characters);
}

/* The number of layers takes the place of the first axis that a texture lacks. */
static uint32_t get_queried_size(const struct texture *texture, uint32_t level, unsigned axis) {
  const struct texture_geometry geometry = texture->geometry;
  if (level >= texture->level_count) return 0;
  if (axis < geometry.dimension_count) return texture->levels[level].size[axis];
  if (geometry.is_layered) return axis == geometry.dimension_count ? texture->layer_count : 0;
  return axis == 1 && !texture->is_linear_memory;
}

/* Operands: the handle and the mipmap level. Immediates: whether it is a surface, and the axis. */
RUNTIME_CALL(query_texture_size) {
  const int32_t *immediates = get_immediates(site);
  FOR_EACH_LANE(lane, mask) {
    const uint64_t handle = read_lane(get_operand(warp, site, 0), lane, 8);
    const struct texture *texture = require_texture(warp, site, lane, handle, immediates[0]);
    write_lane(get_result(warp, site, 0), lane, 4,
               get_queried_size(texture, get_words(warp, site, 1)[lane], immediates[1]));
  }
  return 0;
}
