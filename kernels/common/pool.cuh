// States in a pool: float32, bfloat16 or float16, and with either the values or the keys as rows.
//
// Rounded to nearest, a 16-bit state would never fade under a decay near 1. So it is rounded at random, with no bias:
// noise is added below the last bit that is kept, and the rest is cut off. The noise is a hash of the sequence's own
// numbers, which differ from token to token but not from run to run or slot to slot.
#pragma once
#include "common/tokens.cuh"

constexpr u32 GOLDEN = 0x9e3779b9;  // 2^32 / φ: multiplying by it makes new top bits from all the others

DEVICE u32 golden_power(int exponent) {
  u32 power = 1, square = GOLDEN;
  UNROLL
  for (int bit = 0; bit < 6; bit++, square *= square) power *= exponent >> bit & 1 ? square : 1;
  return power;
}

DEVICE u32 scramble(u32 x) {
  x = (x ^ x >> 16) * GOLDEN;
  x = (x ^ x >> 15) * GOLDEN;
  return x ^ x >> 16;
}

// Adds the top bits of `noise`, which must be zero unless x is finite. Scaled down, x has its last bit where the type
// has, even among float16's subnormal numbers, and room to grow. Zero stays zero.
DEVICE float dithered(bf16, float x, u32 noise) {
  return twice_toward_zero(as_float(as_bits(x * 0.5f) + (noise >> 16)));
}

DEVICE float dithered(f16, float x, u32 noise) {
  return multiply_toward_zero(as_float(as_bits(multiply_toward_zero(x, 0x1p-112f)) + (noise >> 19)), 0x1p112f);
}

// Toward zero, so that a finite number stays finite.
DEVICE u32 cut_pair(bf16, float first, float second) { return as_bits(first) >> 16 | (as_bits(second) & 0xffff0000); }

DEVICE u32 cut_pair(f16, float first, float second) { return pack_f16_toward_zero(first, second); }

DEVICE bool is_finite(float x) { return fabsf(x) <= 0x1.fffffep127f; }

// Where the state after one of the B T tokens is to be saved, or -1.
DEVICE i64 save_slot(const Call& call, i64 token) {
  i64 slot = read_index(call.save_to, call.save_to_wide, token);
  return slot < call.pool_size ? slot : -1;
}

DEVICE i64 shuffle(i64 x, int lane) {
  auto word = [&](u32 bits) { return u64(as_bits(shuffle(as_float(bits), lane))); };
  return word(u64(x) >> 32) << 32 | word(x);
}

// The noise for a thread's numbers, from a digest of them. The whole warp must ask, and each lane's digest stirs all
// the others' noise. Under repeated inputs, a lane whose numbers once stayed the same would otherwise stay so for ever.
struct Noise {
  u32 bits;

  DEVICE explicit Noise(u32 digest) {
    u32 own = scramble(digest + thread_index());
    bits = (own + vote(own & 1) * GOLDEN) | 1;
  }

  DEVICE u32 next() { return bits *= GOLDEN; }
};

// From the r of a piece's token t. A masked token's has no effect on anything, and so none here.
DEVICE u32 seed_at(const Call& call, const Piece& piece, int t) {
  float r = to_float(call.r[(piece.token(call, t) * call.heads + piece.head) * N + lane_index() % N]);
  return !call.mask || call.mask[piece.token(call, t)] ? as_bits(r) : 0;
}

// One head's state in one slot, for kernels that meet it seldom enough to ask its type element by element.
struct PooledState {
  u8* first;
  PoolType type;
  bool transposed;

  DEVICE PooledState(const Call& call, const Piece& piece, i64 slot)
      : type(call.pool_type), transposed(call.transposed) {
    i64 elements = slot * call.pool_stride + i64(piece.head) * N * N;
    first = static_cast<u8*>(call.pool) + elements * (type == PoolType::float32 ? 4 : 2);
  }

  // Null unless it lies as any other state does.
  DEVICE float* plain() const {
    return type == PoolType::float32 && !transposed ? reinterpret_cast<float*>(first) : nullptr;
  }

  template <class T>
  DEVICE T& element(int value, int key) const {
    return reinterpret_cast<T*>(first)[state_offset(value, key, transposed)];
  }

  DEVICE float load(int value, int key) const {
    u32 bits = type == PoolType::float32 ? element<u32>(value, key) : element<u16>(value, key);
    return type == PoolType::float16 ? f16_to_float(bits) : as_float(type == PoolType::float32 ? bits : bits << 16);
  }

  DEVICE void store(int value, int key, float x, Noise& noise) const {
    u32 bits = noise.next() * is_finite(x);
    u32 brain = cut_pair(bf16{}, dithered(bf16{}, x, bits), 0), half = cut_pair(f16{}, dithered(f16{}, x, bits), 0);
    if (type == PoolType::float32) element<float>(value, key) = x;
    if (type != PoolType::float32) element<u16>(value, key) = type == PoolType::bfloat16 ? brain : half;
  }
};

// The tokens of a piece's chunks after which the state is to be saved. It looks each up a chunk ahead.
template <int SIZE, bool WANTED>
struct Saves {
  const Call& call;
  const Piece& piece;
  i64 coming = -1;

  DEVICE Saves(const Call& call, const Piece& piece) : call(call), piece(piece) { look_up(0); }

  DEVICE void look_up(int chunk) {
    int t = chunk * SIZE + lane_index();
    bool asked = WANTED && call.save_to && lane_index() < SIZE && t < piece.length;
    coming = asked ? read_index(call.save_to, call.save_to_wide, piece.token(call, t)) : -1;
  }

  // One bit for each. The whole warp must ask, for each chunk in turn.
  DEVICE u32 in_chunk(int chunk) {
    if (!WANTED || !call.save_to) return 0;
    u32 tokens = vote(coming >= 0 && coming < call.pool_size);
    look_up(chunk + 1);
    return tokens;
  }
};
