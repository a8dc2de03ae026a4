/* Computes the addresses of `suld`, `sust` and `sured`. lowering/surfaces.py passes them to an
   ordinary load, store or atomic, which has all the checks of one. */

/* The operands are those of a fetch up to the coordinates, and these follow the geometry. */
enum surface_immediate {
  IMMEDIATE_BOUNDARY_MODE = 3,
  IMMEDIATE_ACCESS_SIZE,
  IMMEDIATE_IS_X_SCALED
};
enum boundary_mode { BOUNDARY_TRAP, BOUNDARY_CLAMP, BOUNDARY_ZERO };

static const struct texture *require_surface(struct warp *warp, const struct site *site,
                                             uint32_t lane) {
  const uint64_t handle = read_lane(get_operand(warp, site, OPERAND_HANDLE), lane, 8);
  const struct texture *surface = require_texture(warp, site, lane, handle, true);
  struct texture_geometry geometry = surface->geometry;
  if (geometry.is_cubemap) geometry = (struct texture_geometry){2, .is_layered = true};
  require_geometry(site, read_geometry(get_immediates(site)), geometry);
  return surface;
}

/* Returns the address of an access of `size` bytes, or 0 if the boundary mode discards it. */
static uint64_t locate_lane(struct warp *warp, const struct site *site, uint32_t lane,
                            const struct texture *surface, int64_t size) {
  const struct texture_level *level = surface->levels;
  const enum boundary_mode mode = get_immediates(site)[IMMEDIATE_BOUNDARY_MODE];
  const int64_t row_size = (int64_t)level->size[0] * get_texel_size(surface->format);
  const int64_t slice_count = level->size[2] * surface->layer_count *
                              (surface->geometry.is_cubemap ? CUBEMAP_FACE_COUNT : 1);
  const int64_t limits[3] = {row_size / size * size - size, level->size[1] - 1, slice_count - 1};
  int64_t position[3];
  for (unsigned axis = 0; axis < 3; axis++)
    position[axis] = (int32_t)get_words(warp, site, OPERAND_COORDINATES + axis)[lane];
  position[2] += get_words(warp, site, OPERAND_LAYER)[lane];
  if (get_immediates(site)[IMMEDIATE_IS_X_SCALED]) position[0] *= size;
  if (position[0] % size)
    abort_launch(warp, site, lane, "misaligned", RESULT_MISALIGNED_ADDRESS,
                 "surface access of %" PRId64 " bytes at byte %" PRId64
                 " of a row; x counts bytes, not elements",
                 size, position[0]);
  for (unsigned axis = 0; axis < 3; axis++) {
    if (position[axis] >= 0 && position[axis] <= limits[axis]) continue;
    if (mode == BOUNDARY_TRAP)
      abort_launch(warp, site, lane, "out-of-bounds", RESULT_ILLEGAL_ADDRESS,
                   "surface access of %" PRId64 " bytes at (%" PRId64 ",%" PRId64 ",%" PRId64
                   "), and the surface has %" PRId64 " bytes by %u rows by %" PRId64 " slices",
                   size, position[0], position[1], position[2], row_size, level->size[1],
                   slice_count);
    if (mode == BOUNDARY_ZERO || limits[axis] < 0) return 0;
    position[axis] = position[axis] < 0 ? 0 : limits[axis];
  }
  const uint64_t offset =
      position[2] * level->slice_pitch + position[1] * level->pitch + position[0];
  if (offset % size)
    abort_unsupported(site, "a surface access of %" PRId64 " bytes to rows of %" PRId64 " bytes",
                      size, row_size);
  return level->address + offset;
}

/* Results: the address, and whether the surface has signed channels. */
RUNTIME_CALL(locate_surface_element) {
  FOR_EACH_LANE(lane, mask) {
    const struct texture *surface = require_surface(warp, site, lane);
    write_lane(get_result(warp, site, 0), lane, 8,
               locate_lane(warp, site, lane, surface, get_immediates(site)[IMMEDIATE_ACCESS_SIZE]));
    write_predicate(get_result(warp, site, 1), 1u << lane,
                    -(surface->format.type == CHANNEL_SIGNED));
  }
  return 0;
}

/* `sust.p`. Four channel values follow the coordinates. */
RUNTIME_CALL(store_formatted_texel) {
  FOR_EACH_LANE(lane, mask) {
    const struct texture *surface = require_surface(warp, site, lane);
    const struct texel_format format = surface->format;
    const uint64_t address = locate_lane(warp, site, lane, surface, get_texel_size(format));
    uint32_t texel[4];
    if (!address) continue;
    for (unsigned channel = 0; channel < format.channel_count; channel++) {
      const uint32_t value = get_words(warp, site, OPERAND_COORDINATES + 3 + channel)[lane];
      store_bytes((uint8_t *)texel + channel * format.channel_size, format.channel_size,
                  encode_channel(format, value));
    }
    access_lane(warp, site, lane, SPACE_GLOBAL, address, get_texel_size(format), WRITE, texel);
  }
  return 0;
}
