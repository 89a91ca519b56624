// The decays of one chunk, and the operands that they scale.
//
// With P_t the product of the decays up to and including token t, and P that of the whole chunk, the operands are
//
//   mild chunk      R = r P_t    A = a P_(t-1)    B = b / P_t      K = k / P_t
//   strong chunk    R = r P_t    A = a P_(t-1)    B = b P / P_t    K = k P / P_t
//
// A chunk is mild when every d is above 2^-5, as in any RWKV-7 model, so that 1 / P_t stays below 2^80. In a strong
// chunk P / P_t is multiplied out and nothing is divided, which is slower but holds down to d = 0 (tile/strong.cuh).
//
// The kernel includes its `Format` first (tile/formats.cuh).
#pragma once
#include "common/decay.cuh"
#include "tile/products.cuh"

// The decays of 16 channels, [channel, token]. The tensor cores sum their logarithms, in f16: that is more precise than
// a bf16 w, and keeps a d near 1 as well as float32 does.
struct ChunkDecays {
  Fragment log_d;
  Accumulator slope;  // d(ln d)/dw

  // Whether this lane holds a d of 2^-5 or less, or NaN. The base is such that those are the logarithms of 2 or more in
  // size, which are the numbers whose exponent has its top bit set:
  //
  //     an f16:   sign | e e e e e | 10 bits of fraction
  //                      ^ bit 14
  DEVICE bool strong() const {
    constexpr u32 TWO_OR_MORE = 1 << 14, IN_EITHER_HALF = TWO_OR_MORE << 16 | TWO_OR_MORE;
    return Format::MAY_BE_STRONG && ((log_d.x[0] | log_d.x[1] | log_d.x[2] | log_d.x[3]) & IN_EITHER_HALF);
  }
};

// COUNT blocks of channels, from `first_block` of the tile on. A float32 w has no tile, and is read from global memory,
// as is one whose tile is GONE.
template <int COUNT, bool GONE = false, int WIDTH>
DEVICE void read_w(float* w, const Call& call, const Tokens& tokens, Tile<WIDTH>& tile, int first_block,
                   int first_channel) {
  i64 head_start = GONE ? tokens.origin % (i64(call.heads) * N) : 0;
  if (GONE || Format::wide_w(call)) {
    UNROLL
    for (int i = 0; i < 8 * COUNT; i++) {
      int t = column_of(i % 8);
      i64 at = tokens.at(t, first_channel + row_of(0)), further = i / 8 * 16 + (i & 2) * 4;
      w[i] = !tokens.live(t) ? 0
             : GONE          ? Format::reread_w(call, at + further, head_start + first_channel + row_of(0) + further)
                             : (wide(call.w) + at)[further];
    }
  } else {
    UNROLL
    for (int j = 0; j < COUNT; j++) {
      Accumulator block = unpack<Format::W>(tile[first_block + j].transposed().load());
      UNROLL
      for (int e = 0; e < 8; e++) w[8 * j + e] = block.x[e];
    }
  }
}

template <int COUNT>
DEVICE void decays_of(ChunkDecays* out, const Call& call, const Tokens& tokens, const float (&w)[8 * COUNT]) {
  LogDecays<8 * COUNT> decays = fast_log_decays(Format::decay(call), w);
  UNROLL
  for (int j = 0; j < COUNT; j++) {
    out[j].slope = entrywise([&](int e) { return decays.slope[8 * j + e]; });
    out[j].log_d = pack<f16>(entrywise([&](int e) { return decays.log_d[8 * j + e]; }));
    UNROLL
    for (int i = 0; i < 4; i++) {
      int t = column_of(2 * i);
      out[j].log_d.x[i] &= (tokens.live(t) ? 0xffff : 0) | (tokens.live(t + 1) ? 0xffff0000 : 0);
    }
  }
}

template <int COUNT, bool GONE = false, int WIDTH>
DEVICE void read_decays(ChunkDecays* out, const Call& call, const Tokens& tokens, Tile<WIDTH>& tile, int first_block,
                        int first_channel) {
  float w[8 * COUNT];
  read_w<COUNT, GONE>(w, call, tokens, tile, first_block, first_channel);
  decays_of<COUNT>(out, call, tokens, w);
}

template <bool GONE = false, int WIDTH>
DEVICE ChunkDecays read_decays(const Call& call, const Tokens& tokens, Tile<WIDTH>& tile, int block,
                               int first_channel) {
  ChunkDecays decays;
  read_decays<1, GONE>(&decays, call, tokens, tile, block, first_channel);
  return decays;
}

constexpr u32 F16_LOG_UNIT = 0x4100;
static_assert(LOG_UNIT == 2.5f, "the same number");

DEVICE Accumulator powers_of_two(const Accumulator& m) {
  return entrywise([&](int e) { return fast_exp2(m.x[e]); });
}

DEVICE Accumulator reciprocals(const Accumulator& m) {
  return entrywise([&](int e) { return fast_reciprocal(m.x[e]); });
}

struct RunningProducts {
  Accumulator through, before, inverse;  // P_t, P_(t-1), 1 / P_t
};

// [token, channel]. If Format::ROTATES_A, `before` is rotated as by Block::rotated, and so is `through` but for the
// last row. That saves its exponentials, and costs one more load of A.
DEVICE RunningProducts products_by_token(const ChunkDecays& decays) {
  Accumulator P = powers_of_two(product_f16(triangle(F16_LOG_UNIT, 0), decays.log_d));
  if (!Format::ROTATES_A) {
    return {P, powers_of_two(product_f16(triangle(F16_LOG_UNIT, 1), decays.log_d)), reciprocals(P)};
  }
  return {P, entrywise([&](int e) { return row_in_lane(e) && row_of(2) == CHUNK - 1 ? 1 : P.x[e]; }), reciprocals(P)};
}

// [channel, token]. A lane that holds an odd token also holds the one before.
DEVICE RunningProducts products_by_channel(const ChunkDecays& decays) {
  Accumulator P = powers_of_two(product_f16(decays.log_d, triangle(F16_LOG_UNIT, 0)));
  Accumulator before = powers_of_two(product_f16(decays.log_d, triangle(F16_LOG_UNIT, 1)));
  return {P, entrywise([&](int e) { return e % 2 ? P.x[e - 1] : before.x[e]; }), reciprocals(P)};
}

template <class T>
DEVICE Fragment scaled(const Fragment& input, const Accumulator& factors) {
  return pack(unpack<T>(input) * factors);
}

// A chunk's r, k, a and b, which become R, K, A and B in place, and at last their gradients.
template <int WIDTH>
struct KeyTiles {
  Tile<WIDTH> a, r, b, k;  // in the pairs that `start_products` takes
  ColumnFactors<WIDTH> P;
  Tokens tokens;  // where a backward pass notes them, for its other warps
  bool strong;

  DEVICE bool is_strong() const { return Format::MAY_BE_STRONG && strong; }
};

// One block of each.
struct KeyOperands {
  Fragment R, K, A, B;
};

DEVICE KeyOperands scaled(const KeyOperands& inputs, const RunningProducts& P) {
  return {scaled<Element>(inputs.R, P.through), scaled<Format::K>(inputs.K, P.inverse),
          scaled<Format::AB>(inputs.A, P.before), scaled<Format::AB>(inputs.B, P.inverse)};
}
