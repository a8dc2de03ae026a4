/* `tex` and `tld4`: selects the layer, the cubemap face and the mipmap levels of each lane. */

/* lowering/textures.py has the same operands, immediates and modes. */
enum fetch_operand {
  OPERAND_HANDLE,
  OPERAND_LAYER,
  OPERAND_COORDINATES,
  OPERAND_OFFSETS = OPERAND_COORDINATES + 3,
  OPERAND_LEVEL = OPERAND_OFFSETS + 3, /* or else two gradients of three components */
};
enum fetch_immediate { IMMEDIATE_MODE = 3, IMMEDIATE_GATHERED_CHANNEL }; /* after the geometry */
enum fetch_mode { FETCH_BY_INDEX, FETCH_BASE, FETCH_LEVEL, FETCH_GRADIENT, FETCH_GATHER };

INLINE uint32_t read_fetch_operand(const struct fetch *fetch, unsigned index) {
  return get_words(fetch->warp, fetch->site, index)[fetch->lane];
}

/* Replaces a direction by coordinates in a face, as in the Programming Guide. Returns the face. */
static uint32_t project_onto_face(float *coordinates) {
  const float x = coordinates[0], y = coordinates[1], z = coordinates[2];
  const unsigned axis = fabsf(z) >= fabsf(x) && fabsf(z) >= fabsf(y) ? 2 : fabsf(y) >= fabsf(x);
  const uint32_t face = 2 * axis + (coordinates[axis] < 0);
  const float magnitude = fabsf(coordinates[axis]);
  const float minor_axes[CUBEMAP_FACE_COUNT][2] = {{-z, -y}, {z, -y}, {x, z},
                                                   {x, -z},  {x, -y}, {-x, -y}};
  for (unsigned index = 0; index < 2; index++)
    coordinates[index] = (minor_axes[face][index] / magnitude + 1) / 2;
  return face;
}

INLINE struct sample_position read_position(const struct fetch *fetch) {
  const uint32_t layer = read_fetch_operand(fetch, OPERAND_LAYER),
                 layer_count = fetch->texture->layer_count;
  struct sample_position position = {.slice = layer < layer_count ? layer : layer_count - 1};
  for (unsigned axis = 0; axis < 3; axis++) {
    position.coordinates[axis] = decode_f32(read_fetch_operand(fetch, OPERAND_COORDINATES + axis));
    position.offsets[axis] = read_fetch_operand(fetch, OPERAND_OFFSETS + axis);
  }
  if (fetch->texture->geometry.is_cubemap)
    position.slice = position.slice * CUBEMAP_FACE_COUNT + project_onto_face(position.coordinates);
  return position;
}

/* A GPU approximates a vector's length by a weighted sum of its sorted components. */
static double estimate_length(double x, double y, double z) {
  x = fabs(x), y = fabs(y), z = fabs(z);
  const double largest = fmax(fmax(x, y), z), smallest = fmin(fmin(x, y), z);
  return largest + 11 / 32.0 * (x + y + z - largest - smallest) + smallest / 4;
}

/* Returns the level for the longest side or diagonal of the pixel that the gradients span. */
static double compute_gradient_level(const struct fetch *fetch) {
  const struct texture *texture = fetch->texture;
  if (texture->geometry.is_cubemap)
    abort_unsupported(fetch->site, "gradients of a mipmapped cubemap");
  double dx[3], dy[3];
  for (unsigned axis = 0; axis < 3; axis++) {
    const double size = texture->levels[0].size[axis];
    dx[axis] = size * decode_f32(read_fetch_operand(fetch, OPERAND_LEVEL + axis));
    dy[axis] = size * decode_f32(read_fetch_operand(fetch, OPERAND_LEVEL + 3 + axis));
  }
  const double side =
      fmax(estimate_length(dx[0], dx[1], dx[2]), estimate_length(dy[0], dy[1], dy[2]));
  const double diagonal = fmax(estimate_length(dx[0] + dy[0], dx[1] + dy[1], dx[2] + dy[2]),
                               estimate_length(dx[0] - dy[0], dx[1] - dy[1], dx[2] - dy[2]));
  return log2(fmax(side, 11 / 16.0 * diagonal));
}

/* Returns the mipmap level, with WEIGHT_BITS fractional bits. */
static uint32_t compute_level(const struct fetch *fetch, enum fetch_mode mode) {
  const struct texture *texture = fetch->texture;
  double level = 0;
  if (mode == FETCH_LEVEL || mode == FETCH_GRADIENT) {
    if (texture->is_anisotropic) abort_unsupported(fetch->site, "anisotropic filtering");
    level = mode == FETCH_LEVEL ? decode_f32(read_fetch_operand(fetch, OPERAND_LEVEL))
                                : compute_gradient_level(fetch);
    level = trunc(level * FULL_WEIGHT) + trunc(texture->level_bias * FULL_WEIGHT);
  }
  level = fmin(fmax(level, texture->min_level * FULL_WEIGHT), texture->max_level * FULL_WEIGHT);
  const uint32_t fixed = fmin(fmax(level, 0), (texture->level_count - 1) * FULL_WEIGHT);
  return texture->filters_levels ? fixed : (fixed + FULL_WEIGHT / 2) & -FULL_WEIGHT;
}

INLINE void decode_texel(const struct texture *texture, struct texel_format format,
                         const uint8_t *texel, uint32_t *values) {
  for (unsigned channel = 0; channel < format.channel_count; channel++)
    values[channel] =
        decode_channel(texture, format, channel, get_channel_bits(format, texel, channel));
}

/* Integer coordinates ignore the filter and the address modes; outside the texture they give 0. */
INLINE void fetch_by_index(struct fetch *fetch, struct texel_format format, uint32_t *values) {
  const struct sample_position position = read_position(fetch);
  uint32_t indexes[3];
  select_level(fetch, 0);
  for (unsigned axis = 0; axis < 3; axis++) {
    indexes[axis] = read_fetch_operand(fetch, OPERAND_COORDINATES + axis) + position.offsets[axis];
    if (indexes[axis] >= fetch->level->size[axis]) return;
  }
  decode_texel(fetch->texture, format,
               read_texel(fetch, format, indexes[0], indexes[1], indexes[2] + position.slice),
               values);
}

/* Reads one channel of the four texels of a bilinear filter, counterclockwise from the lower left. */
static void gather_texels(struct fetch *fetch, unsigned channel, uint32_t *values) {
  const struct texel_format format = fetch->texture->format;
  const struct sample_position position = read_position(fetch);
  if (channel >= format.channel_count) return;
  select_level(fetch, 0);
  const struct texel_pair x = find_texel_pair(fetch, &position, 0, true),
                          y = find_texel_pair(fetch, &position, 1, true);
  uint32_t undefined_results = 0;
  for (unsigned index = 0; index < 4; index++) {
    fetch->undefined_channels = 0;
    const uint8_t *texel = read_texel(fetch, format, x.indexes[index == 1 || index == 2],
                                      y.indexes[index < 2], position.slice);
    values[index] =
        decode_channel(fetch->texture, format, channel, get_channel_bits(format, texel, channel));
    undefined_results |= (fetch->undefined_channels >> channel & 1) << index;
  }
  fetch->undefined_channels = undefined_results;
}

INLINE void sample_texels(struct fetch *fetch, struct texel_format format, enum fetch_mode mode,
                          uint32_t *values) {
  const struct texture *texture = fetch->texture;
  const struct sample_position position = read_position(fetch);
  const uint32_t level = texture->level_count > 1 ? compute_level(fetch, mode) : 0,
                 fraction = level % FULL_WEIGHT;
  if (!texture->filters_texels && !fraction) {
    select_level(fetch, level / FULL_WEIGHT);
    decode_texel(texture, format, read_nearest_texel(fetch, format, &position), values);
    return;
  }
  double sums[4] = {-0.0, -0.0, -0.0, -0.0};
  for (uint32_t index = 0; index <= (fraction > 0); index++) {
    const uint32_t weight = index ? fraction : FULL_WEIGHT - fraction;
    select_level(fetch, level / FULL_WEIGHT + index);
    if (texture->filters_texels)
      add_filtered_texels(fetch, format, &position, weight, sums);
    else
      add_texel(texture, format, read_nearest_texel(fetch, format, &position), weight, sums);
  }
  for (unsigned channel = 0; channel < format.channel_count; channel++)
    values[channel] = round_filter_output(format, sums[channel]);
}

/* Runs the instruction for those of `lanes` that texture_chunks.c can, and returns the others. */
static uint32_t fetch_chunks(struct fetch *fetch, uint32_t lanes) {
  struct warp *warp = fetch->warp;
  const struct site *site = fetch->site;
  const uint32_t *coordinates[3];
  if (get_immediates(site)[IMMEDIATE_MODE] != FETCH_BASE) return lanes;
  for (unsigned axis = 0; axis < 3; axis++) {
    coordinates[axis] = get_words(warp, site, OPERAND_COORDINATES + axis);
    if (lanes & ~find_equal_lanes(get_words(warp, site, OPERAND_OFFSETS + axis), 0)) return lanes;
  }
  if (!prepare_chunk_filter(fetch)) return lanes;
  uint32_t remaining_lanes = 0;
  for (uint32_t first_lane = 0; first_lane < WARP_SIZE; first_lane += CHUNK_LANES) {
    const uint32_t chunk_lanes = lanes >> first_lane & 0xff;
    if (!chunk_lanes) continue;
    chunk values;
    const uint32_t poison_lanes =
        filter_chunk(fetch, coordinates, first_lane, chunk_lanes, &values);
    remaining_lanes |= poison_lanes << first_lane;
    for (unsigned index = 0; index < 4; index++)
      write_chunk((chunk *)get_result(warp, site, index) + first_lane / CHUNK_LANES,
                  chunk_lanes & ~poison_lanes, index ? (chunk){0} : values);
  }
  for (unsigned index = 0; index < 4 && site->flags & CHECKS_DEFINEDNESS; index++)
    write_predicate(get_result(warp, site, 4 + index), lanes, 0);
  return remaining_lanes;
}

/* Runs the instruction for `lanes`, which use `fetch->texture`. A missing channel is 0. */
INLINE void fetch_lanes(struct fetch *fetch, uint32_t lanes, struct texel_format format) {
  struct warp *warp = fetch->warp;
  const struct site *site = fetch->site;
  const enum fetch_mode mode = get_immediates(site)[IMMEDIATE_MODE];
  uint32_t undefined_lanes[4] = {0};
  FOR_EACH_LANE(lane, lanes) {
    uint32_t values[4] = {0};
    fetch->lane = lane;
    fetch->undefined_channels = 0;
    if (mode == FETCH_BY_INDEX)
      fetch_by_index(fetch, format, values);
    else if (mode == FETCH_GATHER)
      gather_texels(fetch, get_immediates(site)[IMMEDIATE_GATHERED_CHANNEL], values);
    else
      sample_texels(fetch, format, mode, values);
    for (unsigned index = 0; index < 4; index++) {
      write_lane(get_result(warp, site, index), lane, 4, values[index]);
      undefined_lanes[index] |= (fetch->undefined_channels >> index & 1) << lane;
    }
  }
  for (unsigned index = 0; index < 4 && site->flags & CHECKS_DEFINEDNESS; index++)
    write_predicate(get_result(warp, site, 4 + index), lanes, undefined_lanes[index]);
}

static void require_supported_fetch(const struct site *site, const struct texture *texture) {
  const struct texel_format format = texture->format;
  const struct texture_geometry geometry = read_geometry(get_immediates(site));
  const enum fetch_mode mode = get_immediates(site)[IMMEDIATE_MODE];
  require_geometry(site, geometry, texture->geometry);
  if (mode == FETCH_BY_INDEX || mode == FETCH_GATHER) return;
  if (texture->is_linear_memory)
    abort_unsupported(site, "a float coordinate in linear memory, whose result is undefined");
  if (format.type != CHANNEL_FLOAT && !format.is_normalized &&
      (texture->filters_texels || texture->filters_levels))
    abort_unsupported(site, "linear filtering of integers, whose result is undefined");
}

/* Results: four channels, and with CHECKS_DEFINEDNESS their shadows. */
RUNTIME_CALL(fetch_texture) {
  const uint64_t *handles = get_operand(warp, site, OPERAND_HANDLE);
  for (uint32_t remaining = mask, lanes; remaining; remaining &= ~lanes) {
    const uint32_t first_lane = get_first_lane(remaining);
    const struct texture *texture =
        require_texture(warp, site, first_lane, handles[first_lane], false);
    const struct texel_format format = texture->format;
    struct fetch fetch = {warp, site, texture, first_lane};
    require_supported_fetch(site, texture);
    lanes = 0;
    FOR_EACH_LANE(lane, remaining)
      lanes |= (uint32_t)(handles[lane] == handles[first_lane]) << lane;
    /* The most common format gets its own copy of the code. */
    if (format.type == CHANNEL_FLOAT && format.channel_size == 4 && format.channel_count == 1)
      fetch_lanes(&fetch, fetch_chunks(&fetch, lanes), (struct texel_format){CHANNEL_FLOAT, 4, 1});
    else
      fetch_lanes(&fetch, lanes, format);
  }
  return 0;
}
