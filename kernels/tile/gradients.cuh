// The gradients of r, w, k, a and b for one chunk and 16 key channels, which a warp finds alone, as [key, token].
//
//   dMab = strict(X Uᵀ)    dMak = strict(X Vᵀ)    dMrb = lower(dY Uᵀ)    dMrk = lower(dY Vᵀ)
//
//   dA = X S  + dMab B + dMak K          dB = U G + dMabᵀ A + dMrbᵀ R
//   dR = dY S + dMrb B + dMrk K          dK = V G + dMakᵀ A + dMrkᵀ R
//   dr = dR P_t    da = dA P_(t-1)    db = dB / P_t    dk = dK / P_t
//
//   e        = dR R + dA A - dB B - dK K
//   d ln d_t = Σ_value G S + Σ_token ((dY S) R + (X S) A) - Σ_(s<t) e_s - (dA A)_t
//
// The terms of e cancel only if they use the same rounded R, A, B and K as the products did.
#pragma once
#include "common/key_column.cuh"
#include "tile/decay.cuh"

// One block of a chunk's value-side operands, each [token, value].
struct ValueOperands {
  Fragment U, V, X, dY;
};

struct MatrixGradients {
  Square squares[4];

  DEVICE Square::View ab() { return squares[0].block(); }

  DEVICE Square::View ak() { return squares[1].block(); }

  DEVICE Square::View rb() { return squares[2].block(); }

  DEVICE Square::View rk() { return squares[3].block(); }
};

// The WARPS share the four matrices, each summing its own over the value blocks.
template <int WARPS>
struct MatrixGradientSums {
  int warp;
  Accumulator sums[4 / WARPS] = {};

  DEVICE void add(const ValueOperands& values) {
    UNROLL
    for (int n = 0; n < 4 / WARPS; n++) {
      int i = n * WARPS + warp;
      add_product(sums[n], select(i < 2, values.X, values.dY), select(i % 2, values.V, values.U));
    }
  }

  DEVICE void store(MatrixGradients& dM) const {
    UNROLL
    for (int n = 0; n < 4 / WARPS; n++) {
      int i = n * WARPS + warp;
      dM.squares[i].block().store(lower(pack(sums[n]), i < 2));
    }
  }
};

// As [key, token].
template <int WIDTH>
DEVICE KeyOperands load_operands(KeyTiles<WIDTH>& keys, int block) {
  return {keys.r[block].transposed().load(), keys.k[block].transposed().load(), keys.a[block].transposed().load(),
          keys.b[block].transposed().load()};
}

// Σ_(s<t) along each row. Two bf16 terms keep enough bits for the cancellation that follows.
DEVICE Accumulator sums_before(const Accumulator& m) {
  Fragment high = pack(m);
  Accumulator sums = product(high, triangle(BF16_ONE, 1));
  add_product(sums, pack(m - unpack(high)), triangle(BF16_ONE, 1));
  return sums;
}

// This warp's 16 channels of a chunk. The gradients replace the inputs in the tiles; a float32 dw goes straight out.
template <int WIDTH>
struct KeyGradients {
  const Call& call;
  const Tokens& tokens;
  KeyTiles<WIDTH>& keys;
  Tile<WIDTH>& w;
  int block, first_channel;  // in the tiles, and in the head
  Accumulator dR = {}, dK = {}, dA = {}, dB = {}, GS = {};

  // Adds the terms in S and G for one value block. Both come as [key, value].
  DEVICE void add_state_terms(const Fragment& S, const Fragment& G, const ValueOperands& values) {
    add_product(dR, S, values.dY);
    add_product(dA, S, values.X);
    add_product(dB, G, values.U);
    add_product(dK, G, values.V);
    add_product(GS, G, S);
  }

  DEVICE void finish_mild(const KeyOperands& operands, const ChunkDecays& decays, MatrixGradients& dM) {
    RunningProducts P = products_by_channel(decays);
    Accumulator R = unpack(operands.R), A = unpack(operands.A);
    Accumulator across = row_sums(diagonal(GS) + dR * R + dA * A);
    add_product(dA, operands.B, dM.ab());
    add_product(dR, operands.B, dM.rb());
    add_product(dB, operands.A, dM.ab().transposed());
    add_product(dK, operands.A, dM.ak().transposed());
    add_product(dA, operands.K, dM.ak());
    add_product(dR, operands.K, dM.rk());
    add_product(dB, operands.R, dM.rb().transposed());
    add_product(dK, operands.R, dM.rk().transposed());
    Accumulator e = dA * A + dR * R - dB * unpack(operands.B) - dK * unpack(operands.K);
    Accumulator dw = (across - sums_before(e) - dA * A) * decays.slope;

    sync_warp();
    store<Format::Result>(dR * P.through, dK * P.inverse, dA * P.before, dB * P.inverse);
    if (!Format::wide_w(call)) return w[block].transposed().store(pack<Format::Result>(dw));
    UNROLL
    for (int i = 0; i < 8; i++) {
      int t = column_of(i);
      float* to = wide(call.dw) + tokens.at(t, first_channel + row_of(i));
      if (t < tokens.count) *to = tokens.live(t) ? dw.x[i] : 0;
    }
  }

  // A lane to a channel, from the inputs in global memory. The other 16 lanes go along, because a warp that may diverge
  // here is compiled to slower code everywhere.
  DEVICE void finish_strong(MatrixGradients& dM) {
    int own = lane_index() % 16, channel = first_channel + own, column = channel % WIDTH;
    Accumulator overlaps = row_sums(diagonal(GS));
    float upper = shuffle(overlaps.x[0], own % 8 * 4), lower = shuffle(overlaps.x[2], own % 8 * 4);
    sync_warp();
    store<bf16>(dR, dK, dA, dB);
    sync_warp();

    KeyColumn<CHUNK, 1> key;
    float slope[CHUNK];
    ROLLED
    for (int t = 0; t < CHUNK; t++) {
      i64 at = tokens.at(t, channel);
      auto read = [&](const Element* array) { return tokens.live(t) ? to_float(array[at]) : 0; };
      auto held = [&](Tile<WIDTH>& tile) { return to_float(bf16{tile(t, column)}); };
      Decay decay = tokens.live(t) ? exact_decay(call.decay, read_w(call, at)) : Decay{1, 0};
      key.d[t] = decay.d;
      slope[t] = decay.slope;
      key.r[t] = read(call.r);
      key.k[t] = read(call.k);
      key.a[t] = read(call.a);
      key.b[t] = read(call.b);
      key.dr[t] = held(keys.r);
      key.dk[t] = held(keys.k);
      key.da[t] = held(keys.a);
      key.db[t] = held(keys.b);
    }
    auto products = [&](int t, int s) {
      auto entry = [&](Square::View m) { return to_float(bf16{m.stored(t, s)}); };
      return TokenProducts{entry(dM.ab()), entry(dM.ak()), entry(dM.rb()), entry(dM.rk())};
    };
    key.step_state(own < 8 ? upper : lower, products);
    key.step_gradient(products);
    sync_warp();
    ROLLED
    for (int t = 0; t < tokens.count; t++) {
      if (lane_index() >= 16) continue;
      auto put = [&](Tile<WIDTH>& tile, float x) { tile(t, column) = from_float<Element>(x).bits; };
      put(keys.r, key.dr[t]);
      put(keys.k, key.dk[t]);
      put(keys.a, key.da[t]);
      put(keys.b, key.db[t]);
      float dw = tokens.live(t) ? key.dd[t] * slope[t] : 0;
      if (call.wide_w) {
        wide(call.dw)[tokens.at(t, channel)] = dw;
      } else {
        put(w, dw);
      }
    }
  }

  template <class T>
  DEVICE void store(const Accumulator& r, const Accumulator& k, const Accumulator& a, const Accumulator& b) {
    keys.r[block].transposed().store(pack<T>(r));
    keys.k[block].transposed().store(pack<T>(k));
    keys.a[block].transposed().store(pack<T>(a));
    keys.b[block].transposed().store(pack<T>(b));
  }
};

template <int MOVERS, int WIDTH>
DEVICE void drain_key_gradients(const Call& call, const Tokens& tokens, KeyTiles<WIDTH>& keys, Tile<WIDTH>& w,
                                int first_channel) {
  keys.r.template drain<MOVERS>(call.dr + first_channel, tokens);
  keys.k.template drain<MOVERS>(call.dk + first_channel, tokens);
  keys.a.template drain<MOVERS>(call.da + first_channel, tokens);
  keys.b.template drain<MOVERS>(call.db + first_channel, tokens);
  if (!call.wide_w) w.template drain<MOVERS>(call.dw + first_channel, tokens);
}
