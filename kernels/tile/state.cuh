// A state in the tile kernels: in registers, in memory and as a checkpoint.
#pragma once
#include "common/pool.cuh"
#include "tile/tiles.cuh"

DEVICE void store_block(const Accumulator& m, const PooledState& to, int top, int block, Noise& noise) {
  UNROLL
  for (int e = 0; e < 8; e++) to.store(top + row_of(e), 16 * block + column_of(e), m.x[e], noise);
}

// Sixteen rows of a state or of its gradient, which a warp carries in float32.
struct StateRows {
  static constexpr int BLOCKS = N / 16;
  Accumulator block[BLOCKS];

  // Entry (row, column) becomes f(row, column).
  template <class F>
  DEVICE void fill(F f) {
    UNROLL
    for (int j = 0; j < BLOCKS; j++) block[j] = entrywise([&](int e) { return f(row_of(e), 16 * j + column_of(e)); });
  }

  // Calls f(entries, row, column) on runs of COUNT neighbours.
  template <int COUNT, class F>
  DEVICE void each_run(int top, F f) {
    UNROLL
    for (int i = 0; i < 8 * BLOCKS; i += COUNT) {
      f(&block[i / 8].x[i % 8], top + row_of(i % 8), i / 8 * 16 + column_of(i % 8));
    }
  }

  // A pool of states may have any alignment.
  DEVICE void load(const float* state, int top) {
    if (!state) return fill([](int, int) { return 0.f; });
    if (u64(state) % 8)
      return each_run<1>(top, [&](float* x, int row, int column) { *x = state[state_offset(row, column)]; });
    each_run<2>(top, [&](float* x, int row, int column) {
      Vector<float, 2> pair = vector_at<2>(state + state_offset(row, column));
      x[0] = pair.x[0];
      x[1] = pair.x[1];
    });
  }

  DEVICE void store(float* state, int top) {
    if (!state) return;
    if (u64(state) % 8)
      return each_run<1>(top, [&](float* x, int row, int column) { state[state_offset(row, column)] = *x; });
    each_run<2>(
        top, [&](float* x, int row, int column) { vector_at<2>(state + state_offset(row, column)) = {{x[0], x[1]}}; });
  }

  // For an index that is not known when compiling.
  DEVICE Accumulator select(int index) const {
    Accumulator chosen = block[0];
    UNROLL
    for (int j = 1; j < BLOCKS; j++)
      chosen = entrywise([&](int e) { return j == index ? block[j].x[e] : chosen.x[e]; });
    return chosen;
  }

  DEVICE u32 digest() const {
    u32 sum = 0;
    UNROLL
    for (int i = 0; i < 8 * BLOCKS; i++) sum += as_bits(block[i / 8].x[i % 8]);
    return sum;
  }

  DEVICE void load(const PooledState& from, int top) {
    if (from.plain()) return load(from.plain(), top);
    fill([&](int row, int column) { return from.load(top + row, column); });
  }

  DEVICE void store(const PooledState& to, int top, u32 seed) {
    if (to.plain()) return store(to.plain(), top);
    Noise noise(seed + digest());
    ROLLED
    for (int j = 0; j < BLOCKS; j++) store_block(select(j), to, top, j, noise);
  }

  DEVICE void scale_columns(const ColumnFactors<N>& factors) {
    UNROLL
    for (int j = 0; j < BLOCKS; j++) block[j] = block[j] * factors.load(j);
  }
};

// The same rows as an operand of products.
struct Snapshot {
  Fragment block[StateRows::BLOCKS];
};

// A checkpoint is stored as bf16 fragments, [value block][key block][lane].
DEVICE Fragment& checkpoint_block(bf16* checkpoint, int value_block, int key_block) {
  return reinterpret_cast<Fragment*>(checkpoint)[(value_block * (N / 16) + key_block) * 32 + lane_index()];
}
