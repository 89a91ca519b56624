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
//
// In a strong chunk d ln d_t may be far smaller than any term of e, so nothing may cancel. Each level of
// tile/strong.cuh has its own dR, dA, dB and dK, from its entries of the four matrices, and the whole chunk has those
// from S and G. Each adds only the terms that hold d_t, from the tokens s of t's own run:
//
//   d ln d_t += Σ_(s≥t) (dR R)_s + Σ_(s>t) (dA A)_s + Σ_(s<t) (dB B + dK K)_s
#pragma once
#include "tile/strong.cuh"

// A chunk's value-side operands, each [token, value], in the pairs that `start_products` takes.
template <int WIDTH>
struct ValueTiles {
  Tile<WIDTH>&U, &V, &X, &dY;
};

struct MatrixGradients {
  Square squares[4];

  DEVICE Square::View ab() { return squares[0].block(); }

  DEVICE Square::View rb() { return squares[1].block(); }

  DEVICE Square::View ak() { return squares[2].block(); }

  DEVICE Square::View rk() { return squares[3].block(); }
};

// The WARPS share the four matrices, each summing its own over the values. Four that work together share their right
// operands, so each takes both U and V, and keeps one product.
template <int WARPS>
struct MatrixGradientSums {
  static constexpr int COUNT = ASYNC ? 2 : 4 / WARPS;
  int warp;
  Accumulator sums[COUNT] = {};

  // For a batch of value blocks.
  template <int WIDTH>
  DEVICE void start(const ValueTiles<WIDTH>& values, int first = 0) {
    if constexpr (ASYNC) {
      Fragment left[BATCH];
      UNROLL
      for (int j = 0; j < BATCH; j++) left[j] = select(warp % 2, values.dY[first + j], values.X[first + j]).load();
      begin_products(sums, left);
      UNROLL
      for (int j = 0; j < BATCH; j++)
        start_products(sums[0], sums[1], left[j], values.U[first + j], values.V[first + j]);
      commit_products();
    } else {
      UNROLL
      for (int j = first; j < first + BATCH; j++) {
        UNROLL
        for (int n = 0; n < COUNT; n++) {
          int i = n * WARPS + warp;
          add_product(sums[n], select(i % 2, values.dY[j], values.X[j]), select(i < 2, values.U[j], values.V[j]));
        }
      }
    }
  }

  DEVICE void finish() { await_products(sums); }

  DEVICE void store(MatrixGradients& dM) const {
    UNROLL
    for (int n = 0; n < 4 / WARPS; n++) {
      int i = n * WARPS + warp;
      Fragment own = ASYNC ? select(warp < 2, pack(sums[0]), pack(sums[COUNT - 1])) : pack(sums[n]);
      dM.squares[i].block().store(lower(own, i % 2 == 0));
    }
    publish();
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

// sum += Σ_s m along each row, over the tokens of the same run that come before, or else after.
DEVICE void add_sums_in_run(Accumulator& sum, const Accumulator& m, const Runs& runs, bool before) {
  Fragment ones = where(BF16_ONE, [&](int e) { return runs.within_run(e); }), earlier = triangle(0xffff, 1);
  add_product(sum, pack(m), ones & (before ? earlier : transpose(earlier)));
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

  // The terms in S and G for a batch of value blocks. S and G come as [key, value].
  template <int VALUES>
  DEVICE void start_state_terms(const Fragment (&S)[BATCH], const Fragment (&G)[BATCH],
                                const ValueTiles<VALUES>& values, int first = 0) {
    begin_products(dR, dK, dA, dB, S, G);
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      start_products(dA, dR, S[j], values.X[first + j], values.dY[first + j]);
      start_products(dB, dK, G[j], values.U[first + j], values.V[first + j]);
    }
    commit_products();
    // Summed in bf16, four terms at a time: on the tensor cores they would wait behind the products above.
    Fragment terms = {};
    UNROLL
    for (int i = 0; i < 4 * BATCH; i++) terms.x[i % 4] = fma_bf16(G[i / 4].x[i % 4], S[i / 4].x[i % 4], terms.x[i % 4]);
    GS = first ? GS + unpack(terms) : unpack(terms);
  }

  DEVICE void finish_terms() { await_products(dR, dK, dA, dB); }

  // For a mild chunk. Returns the part of d ln d that is the same for all tokens, which is without these terms.
  DEVICE Accumulator start_matrix_terms(const KeyOperands& operands, MatrixGradients& dM) {
    Accumulator across = GS + dR * unpack(operands.R) + dA * unpack(operands.A);
    begin_products(dR, dK, dA, dB, across, operands.R, operands.K, operands.A, operands.B);
    start_products(dA, dR, operands.B, dM.ab(), dM.rb());
    start_products(dB, dK, operands.A, dM.ab().transposed(), dM.ak().transposed());
    start_products(dA, dR, operands.K, dM.ak(), dM.rk());
    start_products(dB, dK, operands.R, dM.rb().transposed(), dM.rk().transposed());
    commit_products();
    return row_sums(across);
  }

  DEVICE void finish_mild(const KeyOperands& operands, const ChunkDecays& decays, const RunningProducts& P,
                          const Accumulator& across) {
    Accumulator R = unpack(operands.R), A = unpack(operands.A);
    Accumulator e = dA * A + dR * R - dB * unpack(operands.B) - dK * unpack(operands.K);
    Accumulator dw = (across - sums_before(e) - dA * A) * decays.slope;
    store(dR * P.through, dw, dK * P.inverse, dA * P.before, dB * P.inverse);
  }

  // The tiles must hold the inputs as they were given.
  DEVICE void finish_strong(MatrixGradients& dM) {
    // d ln d is divided by d, so a d of 0 counts as this, which is far below any rounding of the other gradients.
    constexpr float LEAST = 0x1p-50f;
    StrongBlock<WIDTH> x(call, tokens, keys, w, block, first_channel);
    x.d = entrywise([&](int e) { return fabsf(x.d.x[e]) < LEAST ? LEAST : x.d.x[e]; });
    Fragment slope = pack(entrywise([&](int e) { return x.slope.x[e] * fast_reciprocal(x.d.x[e]); }));
    Runs runs = whole_chunk(x.d);
    Accumulator dr = {}, dk = {}, da = {}, db = {}, dlog = row_sums(GS) * runs.total(x.d);
    // Each takes the gradient of an operand, and adds the shares of its input and of ln d.
    auto add_R = [&](const Accumulator& dR) {
      Accumulator share = dR * runs.before * x.d, term = share * x.input(keys.r);
      dr = dr + share;
      dlog = dlog + term;
      add_sums_in_run(dlog, term, runs, false);
    };
    auto add_A = [&](const Accumulator& dA) {
      da = da + dA * runs.before;
      add_sums_in_run(dlog, dA * runs.before * x.input(keys.a), runs, false);
    };
    auto add_K = [&](const Accumulator& dK) {
      dk = dk + dK * runs.after;
      add_sums_in_run(dlog, dK * runs.after * x.input(keys.k), runs, true);
    };
    auto add_B = [&](const Accumulator& dB) {
      db = db + dB * runs.after;
      add_sums_in_run(dlog, dB * runs.after * x.input(keys.b), runs, true);
    };
    add_R(dR);
    add_A(dA);
    add_K(dK);
    add_B(dB);

    ROLLED
    for (runs = {}; runs.length < CHUNK; runs.lengthen(x.d)) {
      Fragment level = where(0xffff, [&](int e) { return runs.at_level(e); });
      auto sum = [&](const Fragment& p, const Fragment& dM_p, const Fragment& q, const Fragment& dM_q) {
        Accumulator both = product(p, dM_p & level);
        add_product(both, q, dM_q & level);
        return both;
      };
      Fragment B = x.B(runs), K = x.K(runs);
      add_R(sum(B, dM.rb(), K, dM.rk()));
      add_A(sum(B, dM.ab(), K, dM.ak()));
      Fragment A = x.A(runs), R = x.R(runs);
      add_K(sum(A, dM.ak().transposed(), R, dM.rk().transposed()));
      add_B(sum(A, dM.ab().transposed(), R, dM.rb().transposed()));
    }

    // No decay lies between a token and itself.
    auto diagonal_in_each_row = [](const Fragment& m) { return product(pack(filled(1)), pack(diagonal(unpack(m)))); };
    Accumulator rb = diagonal_in_each_row(dM.rb()), rk = diagonal_in_each_row(dM.rk()), r = x.input(keys.r);
    store(dr + rb * x.input(keys.b) + rk * x.input(keys.k), dlog * unpack(slope), dk + rk * r, da, db + rb * r);
  }

  DEVICE void store(const Accumulator& dr, const Accumulator& dw, const Accumulator& dk, const Accumulator& da,
                    const Accumulator& db) {
    sync_warp();
    keys.r[block].transposed().store(pack<Format::Result>(dr));
    keys.k[block].transposed().store(pack<Format::Result>(dk));
    keys.a[block].transposed().store(pack<Format::Result>(da));
    keys.b[block].transposed().store(pack<Format::Result>(db));
    if (!Format::wide_w(call)) return w[block].transposed().store(pack<Format::Result>(dw));
    UNROLL
    for (int i = 0; i < 8; i++) {
      int t = column_of(i);
      float* to = wide(call.dw) + tokens.at(t, first_channel + row_of(i));
      if (t < tokens.count) *to = tokens.live(t) ? dw.x[i] : 0;
    }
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
