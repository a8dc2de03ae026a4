/* Converts between the channels of a texel in memory and the values of an instruction. */

#define WEIGHT_BITS 8 /* the fraction of a filter weight, as the Programming Guide defines it */
#define FULL_WEIGHT (1 << WEIGHT_BITS)
#define FILTER_OUTPUT_SCALE ((1 + 0x1p-50) / FULL_WEIGHT) /* so that a tie rounds away from zero */

/* Returns the largest value of an integer channel. */
INLINE int64_t get_channel_maximum(struct texel_format format) {
  return (1ll << (8 * format.channel_size - (format.type == CHANNEL_SIGNED))) - 1;
}

INLINE int64_t decode_integer_channel(struct texel_format format, uint32_t bits) {
  const unsigned unused_width = 32 - 8 * format.channel_size;
  if (format.type == CHANNEL_SIGNED) return (int32_t)(bits << unused_width) >> unused_width;
  return bits;
}

/* The second channel of two and the fourth of four are alpha, which is always linear. */
INLINE bool is_srgb_channel(const struct texture *texture, unsigned channel) {
  return texture->is_srgb && channel < (texture->format.channel_count == 4 ? 3 : 1);
}

static double decode_srgb(double value) {
  return value <= 0.04045 ? value / 12.92 : pow((value + 0.055) / 1.055, 2.4);
}

static double encode_srgb(double value) {
  return value <= 0.0031308 ? value * 12.92 : 1.055 * pow(value, 1 / 2.4) - 0.055;
}

/* A NaN keeps its sign and its payload, as it does in `narrow_to_half`. */
static uint32_t widen_half(uint32_t bits) {
  const double value = decode_small_float(bits, F16);
  return value == value ? encode_f32(value) : bits >> 15 << 31 | 0x7f800000 | (bits & 0x3ff) << 13;
}

/* Rounds toward zero. */
static uint32_t narrow_to_half(uint32_t bits) {
  const float value = decode_f32(bits);
  if (value != value) return bits >> 31 << 15 | 0x7c00 | ((bits >> 13 & 0x3ff) ?: 1);
  const uint32_t nearest = encode_small_float(value, F16);
  return nearest - (fabs(decode_small_float(nearest, F16)) > fabs(value));
}

/* Returns the register value of a channel that is not filtered. */
INLINE uint32_t decode_channel(const struct texture *texture, struct texel_format format,
                               unsigned channel, uint32_t bits) {
  if (format.type == CHANNEL_FLOAT) return format.channel_size == 4 ? bits : widen_half(bits);
  const int64_t integer = decode_integer_channel(format, bits);
  if (!format.is_normalized) return integer;
  const double value = fmax((double)integer / get_channel_maximum(format), -1);
  return encode_f32(is_srgb_channel(texture, channel) ? decode_srgb(value) : value);
}

/* Returns a channel as the filter sees it: an unsigned one as a 16-bit integer, and a float
   without subnormals. */
INLINE double decode_filter_input(const struct texture *texture, struct texel_format format,
                                  unsigned channel, uint32_t bits) {
  if (format.type == CHANNEL_FLOAT)
    return format.channel_size == 4 ? decode_f32(flush_subnormal(bits))
                                    : decode_small_float(bits, F16);
  if (is_srgb_channel(texture, channel)) return decode_srgb(bits / 255.0) * UINT16_MAX;
  if (format.type == CHANNEL_UNSIGNED && format.channel_size == 1) return bits * 0x101;
  return decode_integer_channel(format, bits);
}

/* Returns the register value of a sum of filter inputs, whose weights add up to FULL_WEIGHT. It
   has the precision of the channel's format, or 16 bits for an integer format. */
INLINE uint32_t round_filter_output(struct texel_format format, double sum) {
  if (format.type == CHANNEL_FLOAT) {
    const double value = sum * FILTER_OUTPUT_SCALE;
    if (format.channel_size == 4) return flush_subnormal(encode_f32(value));
    return widen_half(encode_small_float(value, F16));
  }
  const int32_t integer = sum;
  const int32_t rounded = (integer + FULL_WEIGHT / 2) >> WEIGHT_BITS;
  if (format.type == CHANNEL_UNSIGNED) return encode_f32((double)rounded / UINT16_MAX);
  /* An 8-bit sum is scaled by about 32767 / (127 * 256). */
  const int32_t widened = integer + ((257 * (integer >> 4) + 1024) >> 11);
  return encode_f32(fmax((double)(format.channel_size == 1 ? widened : rounded) / INT16_MAX, -1));
}

/* Returns the bits of a channel for a register value. An integer saturates. */
static uint32_t encode_channel(struct texel_format format, uint32_t bits) {
  if (format.type == CHANNEL_FLOAT) return format.channel_size == 4 ? bits : narrow_to_half(bits);
  const bool is_signed = format.type == CHANNEL_SIGNED;
  const double maximum = get_channel_maximum(format);
  if (!format.is_normalized)
    return (int64_t)(is_signed ? fmax(fmin((int32_t)bits, maximum), -maximum - 1)
                               : fmin(bits, maximum));
  /* A GPU first truncates the value to 4 more bits than the channel has. */
  const double value = decode_f32(bits), scale = 16 * (maximum + 1);
  const double clamped =
      value != value ? 0 : trunc(fmax(fmin(value, 1), -is_signed) * scale) / scale;
  return (int64_t)copysign(ceil(fabs(clamped) * maximum - 0.5), clamped);
}

void set_border_color(struct texture *texture, const float color[4]) {
  const struct texel_format format = texture->format;
  for (unsigned channel = 0; channel < format.channel_count; channel++) {
    uint32_t bits = encode_raw_f32(
        is_srgb_channel(texture, channel) ? (float)encode_srgb(color[channel]) : color[channel]);
    /* The color of an integer texture has the bits of integers. */
    if (format.type == CHANNEL_FLOAT || format.is_normalized) bits = encode_channel(format, bits);
    store_bytes((uint8_t *)texture->border_texel + channel * format.channel_size,
                format.channel_size, bits);
  }
}
