// What a chunk needs before any state meets it. One warp prepares one chunk: the scaled operands, and
//
//   Mab = strict(A Bᵀ)    Mak = strict(A Kᵀ)    Mrb = lower(R Bᵀ)    Mrk = lower(R Kᵀ)    W = (I - Mab)⁻¹
#pragma once
#include "tile_decay.cuh"

struct Matrices {
  Square ak, rb, rk, W_transposed;

  // Mab in float32, which lies over `ak` and `rb` until it is inverted.
  DEVICE float* ab(int row) { return reinterpret_cast<float*>(this) + row * CHUNK; }
};

// Forward substitution in float32, a column to a lane. Repeated squaring in 16 bits fails when keys are alike.
DEVICE void invert(Matrices& m) {
  int own = lane_index() % CHUNK;
  float column[CHUNK];
  sync_warp();
  UNROLL
  for (int i = 0; i < CHUNK; i++) {
    column[i] = i == own;
    UNROLL
    for (int first = 0; first < i; first += 4) {
      Vector<float, 4> ab = vector_at<4>(m.ab(i) + first);
      UNROLL
      for (int j = first; j < first + 4; j++) {
        if (j < i) column[i] = fmaf(ab.x[j - first], column[j], column[i]);
      }
    }
  }
  Accumulator half = entrywise([&](int i) { return lane_index() < CHUNK ? column[i] : column[8 + i]; });
  *reinterpret_cast<Fragment*>(m.W_transposed.block().lane_run(true)) = pack(half);
  sync_warp();
}

DEVICE void prepare_strong(const Call& call, const Tokens& tokens, KeyTiles<N>& keys, Matrices& m) {
  int own = lane_index() % CHUNK;
  bool follows_b = lane_index() < CHUNK;
  MatrixColumns columns = {};
  ROLLED
  for (int channel = 0; channel < N; channel++) scale_strong_channel(call, tokens, channel, keys, columns);
  UNROLL
  for (int t = 0; t < CHUNK; t++) {
    if (follows_b) m.ab(t)[own] = columns.with_a[t];
  }
  invert(m);
  UNROLL
  for (int t = 0; t < CHUNK; t++) {
    (follows_b ? m.rb : m.rk).block().stored(t, own) = from_float<bf16>(columns.with_r[t]).bits;
    if (!follows_b) m.ak.block().stored(t, own) = from_float<bf16>(columns.with_a[t]).bits;
  }
}

// Returns whether the chunk is strong. `m` may lie over `w`. Summaries do without r or without k.
template <bool WITH_R = true, bool WITH_K = true>
DEVICE bool prepare(const Call& call, const Tokens& tokens, KeyTiles<N>& keys, Tile<N>& w, Matrices& m) {
  Accumulator ab = {}, ak = {}, rb = {}, rk = {};
  bool strong = false;
  UNROLL_BY(N <= 64 ? 4 : 2)
  for (int j = 0; j < N / 16; j++) {
    ChunkDecays decays(call, tokens, w[j], 16 * j);
    strong |= decays.strong();
    RunningProducts P = products_by_token(decays);
    if (row_of(2) == CHUNK - 1) {
      vector_at<2>(keys.P + 16 * j + column_of(2)) = {{P.through.x[2], P.through.x[3]}};
      vector_at<2>(keys.P + 16 * j + column_of(6)) = {{P.through.x[6], P.through.x[7]}};
    }
    Fragment A = scaled(keys.a[j].load(), P.before), B = scaled(keys.b[j].load(), P.inverse), R, K;
    if (WITH_R) R = scaled(keys.r[j].load(), P.through);
    if (WITH_K) K = scaled(keys.k[j].load(), P.inverse);
    sync_warp();
    keys.a[j].store(A), keys.b[j].store(B), add_product(ab, A, B);
    if (WITH_R) keys.r[j].store(R), add_product(rb, R, B);
    if (WITH_K) keys.k[j].store(K), add_product(ak, A, K);
    if (WITH_R && WITH_K) add_product(rk, R, K);
  }

  sync_warp();
  if (ballot(strong)) {
    prepare_strong(call, tokens, keys, m);
    return true;
  }
  UNROLL
  for (int e = 0; e < 8; e += 2) vector_at<2>(m.ab(row_of(e)) + column_of(e)) = {{ab.x[e], ab.x[e + 1]}};
  invert(m);
  if (WITH_K) m.ak.block().store(pack(strictly_lower(ak)));
  if (WITH_R) m.rb.block().store(pack(lower(rb)));
  if (WITH_R && WITH_K) m.rk.block().store(pack(lower(rk)));
  return false;
}
