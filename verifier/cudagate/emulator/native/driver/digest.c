/* The digest that identifies device code: BLAKE2b (RFC 7693) of 16 bytes, as in records.py. */

#define DIGEST_SIZE 16
#define BLAKE2B_BLOCK_SIZE 128

struct digest {
  char hex[2 * DIGEST_SIZE + 1];
};

static const uint64_t blake2b_iv[8] = {
    0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b, 0xa54ff53a5f1d36f1,
    0x510e527fade682d1, 0x9b05688c2b3e6c1f, 0x1f83d9abfb41bd6b, 0x5be0cd19137e2179,
};

/* The message schedule. Each hex digit is the index of a message word, most significant first. */
static const uint64_t blake2b_sigma[10] = {
    0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194, 0x7931dcbe265a40f8,
    0x905724afe1bc683d, 0x2c6a0b834d75fe19, 0xc51fed4a0763928b, 0xdb7ec13950f4862a,
    0x6fe9b308c2d714a5, 0xa2847615fb9e3cd0,
};

static inline uint64_t rotate_right(uint64_t value, int bit_count) {
  return value >> bit_count | value << (64 - bit_count);
}

static void compress_block(uint64_t state[8], const void *block, uint64_t offset, bool is_last) {
  uint64_t message[16], v[16];
  memcpy(message, block, sizeof message);
  memcpy(v, state, sizeof blake2b_iv);
  memcpy(v + 8, blake2b_iv, sizeof blake2b_iv);
  v[12] ^= offset;
  if (is_last) v[14] = ~v[14];
  for (int round = 0; round < 12; round++) {
    uint64_t schedule = blake2b_sigma[round % 10];
#pragma GCC unroll 8
    for (int step = 0; step < 8; step++, schedule <<= 8) {
      int a = step % 4, shift = step / 4; /* four columns, then four diagonals */
      int b = 4 + (a + shift) % 4, c = 8 + (a + 2 * shift) % 4, d = 12 + (a + 3 * shift) % 4;
      v[d] = rotate_right(v[d] ^ (v[a] += v[b] + message[schedule >> 60]), 32);
      v[b] = rotate_right(v[b] ^ (v[c] += v[d]), 24);
      v[d] = rotate_right(v[d] ^ (v[a] += v[b] + message[schedule >> 56 & 15]), 16);
      v[b] = rotate_right(v[b] ^ (v[c] += v[d]), 63);
    }
  }
  for (int index = 0; index < 8; index++) state[index] ^= v[index] ^ v[index + 8];
}

static struct digest compute_digest(const void *data, size_t size) {
  uint64_t state[8];
  uint8_t last_block[BLAKE2B_BLOCK_SIZE] = {0};
  size_t offset = 0;
  memcpy(state, blake2b_iv, sizeof state);
  state[0] ^= 0x01010000 | DIGEST_SIZE;
  for (; size - offset > BLAKE2B_BLOCK_SIZE; offset += BLAKE2B_BLOCK_SIZE)
    compress_block(state, (const uint8_t *)data + offset, offset + BLAKE2B_BLOCK_SIZE, false);
  memcpy(last_block, (const uint8_t *)data + offset, size - offset);
  compress_block(state, last_block, size, true);

  struct digest digest;
  for (int index = 0; index < DIGEST_SIZE; index++)
    sprintf(digest.hex + 2 * index, "%02x", ((const uint8_t *)state)[index]);
  return digest;
}
