/* Reads the texels of one fetch from one mipmap level: address modes, filtering and checks. */

#define MAX_COORDINATE 0x1p40 /* in texels; keeps a fixed-point coordinate within 64 bits */
#define BORDER_INDEX (-1)

/* The state of one `tex` or `tld4` instruction, as it goes through its lanes. */
struct fetch {
  struct warp *warp;
  const struct site *site;
  const struct texture *texture;
  uint32_t lane;
  const struct texture_level *level; /* the next three fields belong to this level */
  struct storage *storage;
  uint64_t level_offset;
  struct race_check race_check;
  uint32_t undefined_channels; /* a mask, of the texels that `lane` has read */
};

/* Where a lane samples, in any level. */
struct sample_position {
  float coordinates[3];
  int32_t offsets[3]; /* in texels */
  uint32_t slice;     /* of the layer or the face */
};

static void open_level(struct fetch *fetch, const struct texture_level *level) {
  const struct target target = find_target(fetch->warp, SPACE_GLOBAL, level->address);
  const unsigned texel_size = get_texel_size(fetch->texture->format);
  if (!target.storage)
    abort_access(fetch->warp, fetch->site, fetch->lane, SPACE_GLOBAL, level->address, texel_size,
                 READ);
  fetch->level = level;
  fetch->storage = target.storage;
  fetch->level_offset = level->address - target.address;
  if (fetch->site->flags & CHECKS_RACES)
    fetch->race_check =
        begin_race_check(fetch->warp, fetch->site, target.storage, SPACE_GLOBAL, READ, texel_size);
}

INLINE void select_level(struct fetch *fetch, uint32_t index) {
  const struct texture_level *level = &fetch->texture->levels[index];
  if (level != fetch->level) open_level(fetch, level);
}

/* The texture cache is not coherent with the writes of the running launch, even ordered ones. */
COLD void check_coherence(const struct fetch *fetch, uint64_t offset) {
  const struct race_check *check = &fetch->race_check;
  const struct shadow *shadow = &fetch->storage->shadow;
  const uint32_t stamp = shadow->writes[offset >> shadow->granule_shift];
  if (stamp < check->history->first_stamp || stamp & STAMP_IS_SILENT ||
      is_reported(fetch->site, "data-race"))
    return;
  report(fetch->warp, fetch->site, fetch->lane, "data-race",
         "texture fetch at %s may miss the write at %s, since the texture cache is not coherent "
         "within a launch",
         describe_location(fetch->warp->block, fetch->storage, offset).characters,
         describe_site(get_record_site(get_record(check->history, stamp))).characters);
}

COLD void find_undefined_channels(struct fetch *fetch, uint64_t offset) {
  const struct texel_format format = fetch->texture->format;
  for (unsigned channel = 0; channel < format.channel_count; channel++)
    fetch->undefined_channels |=
        check_loaded_element(fetch->warp, fetch->site, fetch->storage,
                             offset + channel * format.channel_size, format.channel_size)
        << channel;
}

/* Returns a texel of the selected level, or the border color if an index is BORDER_INDEX. */
INLINE const uint8_t *read_texel(struct fetch *fetch, struct texel_format format, int64_t x,
                                 int64_t y, int64_t slice) {
  if ((x | y | slice) < 0) return (const uint8_t *)fetch->texture->border_texel;
  struct storage *storage = fetch->storage;
  const unsigned size = get_texel_size(format);
  const uint64_t distance = slice * fetch->level->slice_pitch + y * fetch->level->pitch + x * size;
  const uint64_t offset = fetch->level_offset + distance;
  if (unlikely(offset + size > storage->size))
    abort_access(fetch->warp, fetch->site, fetch->lane, SPACE_GLOBAL,
                 fetch->level->address + distance, size, READ);
  extend_accessed_range(storage, offset, size);
  if (fetch->site->flags & CHECKS_RACES) {
    check_lane(&fetch->race_check, fetch->lane, offset, false);
    if (unlikely(fetch->race_check.has_writes)) check_coherence(fetch, offset);
  }
  if (fetch->site->flags & CHECKS_DEFINEDNESS &&
      unlikely(size > WORD_SIZE || is_poison_word(storage, offset)))
    find_undefined_channels(fetch, offset);
  return storage->data + offset;
}

INLINE uint32_t get_channel_bits(struct texel_format format, const uint8_t *texel,
                                 unsigned channel) {
  return load_bytes(texel + channel * format.channel_size, format.channel_size);
}

INLINE int64_t apply_address_mode(enum address_mode mode, int64_t index, int64_t size) {
  if (likely((uint64_t)index < (uint64_t)size)) return index;
  if (mode == ADDRESS_BORDER) return BORDER_INDEX;
  if (mode == ADDRESS_CLAMP) return index < 0 ? 0 : size - 1;
  const int64_t period = mode == ADDRESS_WRAP ? size : 2 * size;
  const int64_t remainder = (index % period + period) % period;
  return remainder < size ? remainder : period - 1 - remainder;
}

/* Returns a coordinate in texels of the selected level. A normalized one has 21 fractional bits. */
INLINE double scale_coordinate(const struct fetch *fetch, const struct sample_position *position,
                               unsigned axis) {
  const uint32_t size = fetch->level->size[axis];
  double coordinate = position->coordinates[axis];
  if (fetch->texture->has_normalized_coordinates)
    coordinate = (size & (size - 1) ? floor(coordinate * 0x1p21) * 0x1p-21 : coordinate) * size;
  if (unlikely(!(fabs(coordinate) < MAX_COORDINATE)))
    coordinate = coordinate != coordinate ? 0 : copysign(MAX_COORDINATE, coordinate);
  return coordinate + position->offsets[axis];
}

/* Returns the texel that contains `position`. */
INLINE const uint8_t *read_nearest_texel(struct fetch *fetch, struct texel_format format,
                                         const struct sample_position *position) {
  const struct texture *texture = fetch->texture;
  const bool stays_in_face = texture->geometry.is_cubemap && !texture->is_mipmapped;
  int64_t indexes[3] = {0, 0, position->slice};
  for (unsigned axis = 0; axis < (texture->geometry.dimension_count == 3 ? 3 : 2); axis++)
    indexes[axis] = apply_address_mode(stays_in_face ? ADDRESS_CLAMP : texture->address_modes[axis],
                                       floor(scale_coordinate(fetch, position, axis)),
                                       fetch->level->size[axis]);
  return read_texel(fetch, format, indexes[0], indexes[1], indexes[2]);
}

/* The two texels around a coordinate, and the weight of the second. */
struct texel_pair {
  int64_t indexes[2];
  uint32_t weight;
};

INLINE struct texel_pair find_texel_pair(const struct fetch *fetch,
                                         const struct sample_position *position, unsigned axis,
                                         bool is_gather) {
  const enum address_mode mode = fetch->texture->address_modes[axis];
  const int64_t size = fetch->level->size[axis], last_center = (size - 1) * FULL_WEIGHT;
  int64_t fixed = floor((scale_coordinate(fetch, position, axis) - 0.5) * FULL_WEIGHT + 0.5);
  if (unlikely(fixed < 0 || fixed > last_center)) {
    if (fetch->texture->is_seamless)
      abort_unsupported(fetch->site, "filtering across the faces of a seamless cubemap");
    if (mode == ADDRESS_CLAMP && !is_gather) fixed = fixed < 0 ? 0 : last_center;
  }
  const int64_t index = fixed >> WEIGHT_BITS;
  return (struct texel_pair){
      {apply_address_mode(mode, index, size), apply_address_mode(mode, index + 1, size)},
      fixed & (FULL_WEIGHT - 1)};
}

INLINE void add_texel(const struct texture *texture, struct texel_format format,
                      const uint8_t *texel, uint32_t weight, double *sums) {
  for (unsigned channel = 0; channel < format.channel_count; channel++)
    sums[channel] += weight * decode_filter_input(texture, format, channel,
                                                  get_channel_bits(format, texel, channel));
}

INLINE uint32_t multiply_weights(uint32_t first, uint32_t second) {
  return (first * second + FULL_WEIGHT / 2) >> WEIGHT_BITS;
}

/* Adds the 2, 4 or 8 texels around `position` to `sums`. Their weights are integers that add up to
   `weight`, which is divided along z, then x and then y. */
INLINE void add_filtered_texels(struct fetch *fetch, struct texel_format format,
                                const struct sample_position *position, uint32_t weight,
                                double *sums) {
  const struct texture_geometry geometry = fetch->texture->geometry;
  const struct texel_pair x = find_texel_pair(fetch, position, 0, false);
  struct texel_pair y = {0}, z = {{position->slice}};
  if (geometry.dimension_count > 1 || !geometry.is_layered)
    y = find_texel_pair(fetch, position, 1, false);
  if (geometry.dimension_count == 3) z = find_texel_pair(fetch, position, 2, false);
  const uint32_t front_weight = multiply_weights(weight, FULL_WEIGHT - z.weight);
  for (unsigned slice = 0; slice < 2; slice++) {
    const uint32_t slice_weight = slice ? weight - front_weight : front_weight;
    if (!slice_weight) continue;
    const uint32_t right = multiply_weights(slice_weight, x.weight), left = slice_weight - right;
    const uint32_t first = multiply_weights(left, FULL_WEIGHT - y.weight),
                   last = multiply_weights(right, y.weight);
    const uint32_t weights[4] = {first, right - last, left - first, last};
#pragma GCC unroll 4
    for (unsigned corner = 0; corner < 4; corner++) {
      if (!weights[corner]) continue; /* so it does not matter if that texel is uninitialized */
      const uint8_t *texel = read_texel(fetch, format, x.indexes[corner & 1],
                                        y.indexes[corner >> 1], z.indexes[slice]);
      add_texel(fetch->texture, format, texel, weights[corner], sums);
    }
  }
}
