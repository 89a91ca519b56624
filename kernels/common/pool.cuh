// States in a pool: float32, bfloat16 or float16, and with either the values or the keys as rows.
//
// Rounded to nearest, a 16-bit state would never fade under a decay near 1. So it is rounded at random, with no bias:
// noise is added below the last bit that is kept, and the rest is cut off. The noise is a hash of the sequence's own
// numbers, which differ from token to token but not from run to run or slot to slot.
#pragma once
#include "common/tokens.cuh"

constexpr u32 GOLDEN = 0x9e3779b9;  // 2^32 / φ: multiplying by it makes new top bits from all the others

DEVICE u32 scramble(u32 x) {
  x = (x ^ x >> 16) * GOLDEN;
  x = (x ^ x >> 15) * GOLDEN;
  return x ^ x >> 16;
}

// Adds the top bits of `noise`, which must be zero unless x is finite. Scaled down, x has its last bit where the type
// has, even among its subnormal numbers, and room to grow.
DEVICE float dithered(bf16, float x, u32 noise) {
  return multiply_toward_zero(as_float(as_bits(multiply_toward_zero(x, 0.5f)) + (noise >> 16)), 2);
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

// One head's state in one slot, for kernels that meet it seldom enough to ask its type element by element.
struct PooledState {
  const Call& call;
  i64 first;

  DEVICE PooledState(const Call& call, const Piece& piece, i64 slot)
      : call(call), first(slot * call.pool_stride + i64(piece.head) * N * N) {}

  // Null unless it lies as any other state does.
  DEVICE float* plain() const {
    return call.pool_type == PoolType::float32 && !call.transposed ? static_cast<float*>(call.pool) + first : nullptr;
  }

  DEVICE float load(int value, int key) const {
    i64 at = first + state_offset(value, key, call.transposed);
    if (call.pool_type == PoolType::float32) return static_cast<const float*>(call.pool)[at];
    u16 bits = static_cast<const u16*>(call.pool)[at];
    return call.pool_type == PoolType::bfloat16 ? to_float(bf16{bits}) : to_float(f16{bits});
  }

  // `seed` is from `seed_at`.
  DEVICE void store(int value, int key, float x, u32 seed) const {
    i64 at = first + state_offset(value, key, call.transposed);
    if (call.pool_type == PoolType::float32) {
      static_cast<float*>(call.pool)[at] = x;
      return;
    }
    u32 noise = is_finite(x) ? scramble(as_bits(x) + seed + state_offset(value, key)) : 0;
    static_cast<u16*>(call.pool)[at] = call.pool_type == PoolType::bfloat16
                                           ? cut_pair(bf16{}, dithered(bf16{}, x, noise), 0)
                                           : cut_pair(f16{}, dithered(f16{}, x, noise), 0);
  }
};

// From the r of a piece's token t. A masked token's has no effect on anything, and so none here.
DEVICE u32 seed_at(const Call& call, const Piece& piece, int t) {
  if (t < 0 || (call.mask && !call.mask[piece.token(call, t)])) return 0;
  return scramble(as_bits(to_float(call.r[(piece.token(call, t) * call.heads + piece.head) * N + lane_index() % N])));
}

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

  DEVICE PooledState place(int t) const { return PooledState(call, piece, save_slot(call, piece.token(call, t))); }
};
