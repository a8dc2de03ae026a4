/* Floating-point formats of at most 16 bits, for atomics, matrices and textures. */

#define CANONICAL_NAN 0x7fffffffu

struct float_format {
  int exponent_width, fraction_width;
  bool has_infinity; /* otherwise only the largest magnitude is NaN */
};
static const struct float_format F16 = {5, 10, true}, BF16 = {8, 7, true};
static const struct float_format E5M2 = {5, 2, true}, E4M3 = {4, 3, false};

union f32_bits {
  uint32_t bits;
  float value;
};

union f64_bits {
  uint64_t bits;
  double value;
};

INLINE float decode_f32(uint32_t bits) { return (union f32_bits){bits}.value; }
INLINE double decode_f64(uint64_t bits) { return (union f64_bits){bits}.value; }
INLINE uint64_t encode_f64(double value) { return (union f64_bits){.value = value}.bits; }
INLINE uint32_t encode_raw_f32(float value) { return (union f32_bits){.value = value}.bits; }
INLINE uint32_t encode_f32(float value) {
  return value != value ? CANONICAL_NAN : encode_raw_f32(value);
}

INLINE double get_power_of_two(int exponent) {
  return decode_f64((uint64_t)(1023 + exponent) << 52);
}

INLINE double decode_small_float(uint32_t bits, struct float_format format) {
  const int sign_index = format.exponent_width + format.fraction_width;
  const uint32_t max_exponent = (1u << format.exponent_width) - 1,
                 unit = 1u << format.fraction_width;
  uint32_t exponent = bits >> format.fraction_width & max_exponent, fraction = bits & (unit - 1);
  int scale = (int)(exponent ?: 1) - (int)(max_exponent / 2) - format.fraction_width;
  double magnitude = (exponent ? unit + fraction : fraction) * get_power_of_two(scale);
  if (exponent == max_exponent && (format.has_infinity || fraction == unit - 1))
    magnitude = fraction ? NAN : INFINITY;
  return bits >> sign_index & 1 ? -magnitude : magnitude;
}

/* Rounds to the nearest even value of a 16-bit format. */
static uint32_t encode_small_float(double value, struct float_format format) {
  const int bias = (1 << (format.exponent_width - 1)) - 1;
  const uint32_t sign = signbit(value) ? 0x8000 : 0, infinity = (2 * bias + 1)
                                                                << format.fraction_width;
  if (value != value) return 0x7fff;
  int exponent = (int)(encode_f64(value) >> 52 & 0x7ff) - 1023;
  if (exponent > bias) return sign | infinity;
  if (exponent < 1 - bias) exponent = 1 - bias;
  uint32_t units = nearbyint(fabs(value) * get_power_of_two(format.fraction_width - exponent));
  return sign | (((exponent + bias - 1) << format.fraction_width) + units);
}
