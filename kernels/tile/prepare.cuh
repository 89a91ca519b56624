// What a chunk needs before any state meets it. One warp prepares one chunk: the scaled operands, and
//
//   Mab = strict(A Bᵀ)    Mak = strict(A Kᵀ)    Mrb = lower(R Bᵀ)    Mrk = lower(R Kᵀ)    W = (I - Mab)⁻¹
#pragma once
#include "tile/strong.cuh"

struct Matrices {
  Square rb, ak, rk, W_transposed;  // in the order that `start_products` needs

  // Mab in float32, which lies over `rb` and `ak` until it is inverted.
  DEVICE float* ab(int row) { return reinterpret_cast<float*>(this) + row * CHUNK; }
};

// Forward substitution in float32, a column to a lane. Repeated squaring in 16 bits fails when keys are alike.
DEVICE void invert(Matrices& m) {
  // By a shuffle, or the compiler would keep this lane's column of I in sixteen registers from chunk to chunk.
  float own = shuffle(float(lane_index()), lane_index() % CHUNK);
  Accumulator halves[2];
  auto column = [&](int i) -> float& { return halves[i / 8].x[i % 8]; };
  sync_warp();
  UNROLL
  for (int i = 0; i < CHUNK; i++) {
    column(i) = i == own;
    Vector<float, 4> ab;
    UNROLL
    for (int j = 0; j < CHUNK; j++) {
      if (j < i && j % 4 == 0) ab = vector_at<4>(m.ab(i) + j);
      if (j < i) column(i) = fmaf(ab.x[j % 4], column(j), column(i));
    }
  }
  *reinterpret_cast<Fragment*>(m.W_transposed.block().lane_run(true)) =
      select(lane_index() < CHUNK, pack(halves[0]), pack(halves[1]));
  sync_warp();
}

// Only their lower triangles mean anything.
struct MatrixSums {
  Accumulator ab, ak, rb, rk;
};

template <bool WITH_R, bool WITH_K>
DEVICE void store_matrices(const MatrixSums& M, Matrices& m) {
  UNROLL
  for (int e = 0; e < 8; e += 2) vector_at<2>(m.ab(row_of(e)) + column_of(e)) = {{M.ab.x[e], M.ab.x[e + 1]}};
  invert(m);
  if (WITH_K) m.ak.block().store(lower(pack(M.ak), true));
  if (WITH_R) m.rb.block().store(lower(pack(M.rb)));
  if (WITH_R && WITH_K) m.rk.block().store(lower(pack(M.rk)));
  publish();
}

// For a chunk that `prepare_mild` has declined.
template <bool WITH_R = true, bool WITH_K = true>
DEVICE void prepare_strong(const Call& call, const Tokens& tokens, KeyTiles<N>& keys, Tile<N>& w, Matrices& m) {
  auto over_channels = [](const Fragment& p, const Fragment& q) { return product(transpose(p), transpose(q)); };
  MatrixSums M = {};
  ROLLED
  for (int j = 0; j < N / 16; j++) {
    fetch_again<WITH_R, WITH_K>(call, tokens, keys, j);
    StrongBlock<N> block(call, tokens, keys, w, j, 16 * j);
    Runs runs;
    auto add_level = [&](Accumulator& sum, const Accumulator& all) {
      sum = entrywise([&](int e) { return runs.at_level(e) ? sum.x[e] + all.x[e] : sum.x[e]; });
    };
    KeyOperands x = block.operands(runs);
    Fragment r = pack(block.input(keys.r));  // no decay lies between a token and itself
    if (WITH_R) M.rb = M.rb + diagonal(over_channels(r, x.B));
    if (WITH_R && WITH_K) M.rk = M.rk + diagonal(over_channels(r, x.K));
    ROLLED
    while (runs.length < CHUNK) {
      add_level(M.ab, over_channels(x.A, x.B));
      if (WITH_K) add_level(M.ak, over_channels(x.A, x.K));
      if (WITH_R) add_level(M.rb, over_channels(x.R, x.B));
      if (WITH_R && WITH_K) add_level(M.rk, over_channels(x.R, x.K));
      runs.lengthen(block.d);
      x = block.operands(runs);
    }
    sync_warp();
    if (WITH_R) keys.r[j].transposed().store(x.R);
    if (WITH_K) keys.k[j].transposed().store(x.K);
    keys.a[j].transposed().store(x.A);
    keys.b[j].transposed().store(x.B);
    keys.P.store_first_column(j, runs.total(block.d));
  }
  sync_warp();  // the matrices may lie over w
  store_matrices<WITH_R, WITH_K>(M, m);
}

// Calls after_block(j) for each 16 channels, and returns whether the chunk is mild. `m` may lie over `w`. Summaries do
// without r or without k.
template <bool WITH_R = true, bool WITH_K = true, class F>
DEVICE bool prepare_mild(const Call& call, const Tokens& tokens, KeyTiles<N>& keys, Tile<N>& w, Matrices& m,
                         F after_block) {
  constexpr int GROUP = N < 64 ? N / 16 : 4;  // blocks whose arithmetic may overlap
  auto a = [&](int j) { return Format::ROTATES_A ? keys.a[j].rotated() : keys.a[j]; };
  auto load = [&](int j) {
    return KeyOperands{WITH_R ? keys.r[j].load() : Fragment{}, WITH_K ? keys.k[j].load() : Fragment{}, a(j).load(),
                       keys.b[j].load()};
  };
  MatrixSums M = {};
  bool strong = false;
  sync_warp();
  ROLLED
  for (int first = 0; first < N / 16; first += GROUP) {
    ChunkDecays decays[GROUP];
    read_decays<GROUP>(decays, call, tokens, w, first, 16 * first);
    KeyOperands inputs = load(first);
    UNROLL
    for (int i = 0; i < GROUP; i++) {
      int j = first + i;
      strong |= decays[i].strong();
      RunningProducts P = products_by_token(decays[i]);
      auto [R, K, A, B] = scaled(inputs, P);
      if (i + 1 < GROUP) inputs = load(j + 1);
      sync_warp();
      keys.P.store_last_row(j, P.through);
      a(j).store(A);
      keys.b[j].store(B, false);
      if (Format::ROTATES_A) {
        sync_warp();
        A = keys.a[j].load();
      }
      add_product(M.ab, A, B);
      if (WITH_R) {
        keys.r[j].store(R);
        add_product(M.rb, R, B);
      }
      if (WITH_K) {
        keys.k[j].store(K, false);
        add_product(M.ak, A, K);
      }
      if (WITH_R && WITH_K) add_product(M.rk, R, K);
      after_block(j);
    }
  }

  sync_warp();
  strong = Format::MAY_BE_STRONG && vote(strong);
  if (lane_index() == 0) keys.strong = strong;
  if (!strong) store_matrices<WITH_R, WITH_K>(M, m);
  return !strong;
}
