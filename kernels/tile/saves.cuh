// The state after any token t of a chunk, for `save_to`. It takes the state before the chunk, and the chunk's U and V.
//
//   mild chunk      S_t = (S + Uᵀ B + Vᵀ K) diag(P_t), with the later tokens' U and V as zeros
//   strong chunk    token by token from the inputs in global memory, since there P_t cannot be divided out of B and K
//
// Each block of 16 keys goes straight to the pool, so the carried state stays as it is.
#pragma once
#include "common/pool.cuh"
#include "tile/decay.cuh"
#include "tile/state.cuh"

// `bits` in the columns from `first` to `last`, and zero elsewhere.
DEVICE Fragment in_columns(u32 bits, int first, int last) {
  auto half = [&](int entry) { return column_of(entry) >= first && column_of(entry) <= last ? bits : 0; };
  u32 left = half(0) | half(1) << 16, right = half(4) | half(5) << 16;
  return {{left, left, right, right}};
}

// A state set aside in local memory. Left in registers through the loops below, it would be spilled in every chunk.
struct ParkedRows {
  volatile float entries[StateRows::BLOCKS][8];
  u32 digest;

  DEVICE explicit ParkedRows(const StateRows& S) : digest(S.digest()) {
    UNROLL
    for (int i = 0; i < 8 * S.BLOCKS; i++) entries[i / 8][i % 8] = S.block[i / 8].x[i % 8];
  }

  DEVICE Accumulator operator[](int block) const {
    return entrywise([&](int e) { return entries[block][e]; });
  }

  DEVICE void restore(StateRows& S) const {
    UNROLL
    for (int j = 0; j < S.BLOCKS; j++) S.block[j] = (*this)[j];
  }
};

struct ChunkSaver {
  const Call& call;
  const Tokens& tokens;
  KeyTiles<N>& keys;
  Tile<N>& w;
  Fragment U, V;

  DEVICE Accumulator mild(Accumulator S, int block, int t) const {
    add_product(S, V & in_columns(0xffff, 0, t), keys.k[block].transposed());
    add_product(S, U & in_columns(0xffff, 0, t), keys.b[block].transposed());
    ChunkDecays decays = read_decays<true>(call, tokens, w, block, 16 * block);
    Accumulator log2_P = product_f16(in_columns(F16_LOG_UNIT, 0, t), decays.log_d);
    return entrywise([&](int e) { return S.x[e] * fast_exp2(log2_P.x[e]); });
  }

  DEVICE Accumulator strong(Accumulator S, int block, int t) const {
    ROLLED
    for (int s = 0; s <= t; s++) {
      if (!tokens.live(s)) continue;
      Accumulator u = product(U, in_columns(BF16_ONE, s, s)), v = product(V, in_columns(BF16_ONE, s, s));
      S = entrywise([&](int e) {
        i64 at = tokens.at(s, 16 * block + column_of(e));
        float d = exact_decay(call.decay, read_w(call, at)).d;
        return S.x[e] * d + u.x[e] * to_float(call.b[at]) + v.x[e] * to_float(call.k[at]);
      });
    }
    return S;
  }

  // Rolled, to keep all this out of the way of the sweep's own code.
  DEVICE void save(const ParkedRows& S, int t, const PooledState& to, int top, u32 seed) const {
    Noise noise(seed + S.digest);
    ROLLED
    for (int block = 0; block < StateRows::BLOCKS; block++) {
      Accumulator before = S[block];
      store_block(keys.is_strong() ? strong(before, block, t) : mild(before, block, t), to, top, block, noise);
    }
  }
};
