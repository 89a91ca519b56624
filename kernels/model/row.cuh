// Sums and maxima over a row that a whole block holds, in a fixed order. The norms, the loss and the sampler use it.
#pragma once
#include "common/block.cuh"

struct Add {
  DEVICE float operator()(float x, float y) const { return x + y; }
};

// It drops a NaN.
struct Largest {
  DEVICE float operator()(float x, float y) const { return fmaxf(x, y); }
};

// Every lane gets the result.
template <class Join>
DEVICE float across_warp(float x, Join join) {
  UNROLL
  for (int bit = 16; bit > 0; bit /= 2) x = join(x, shuffle_xor(x, bit));
  return x;
}

// Shared memory for joining COUNT numbers at once. Between two uses of it there must be another barrier, so a loop
// takes two in turn.
template <int COUNT>
struct RowTotals {
  float of_warp[COUNT][THREADS / 32];

  // The whole block must ask, and every thread gets the results in `x`.
  template <class Join = Add>
  DEVICE void join(float (&x)[COUNT], Join join = {}) {
    UNROLL
    for (int i = 0; i < COUNT; i++) x[i] = across_warp(x[i], join);
    if (THREADS == 32) return;
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      if (lane_index() == 0) of_warp[i][thread_index() / 32] = x[i];
    }
    sync_block();
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      x[i] = of_warp[i][0];
      UNROLL
      for (int warp = 1; warp < THREADS / 32; warp++) x[i] = join(x[i], of_warp[i][warp]);
    }
  }
};

// The sum of `x` over this thread and those before it. The whole block must ask, with shared memory as for `RowTotals`.
DEVICE float running_sum(float x, float (&of_warp)[THREADS / 32]) {
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    float earlier = shuffle(x, (lane_index() - distance) & 31);
    if (lane_index() >= distance) x += earlier;
  }
  if (lane_index() == 31) of_warp[thread_index() / 32] = x;
  sync_block();
  for (int warp = 0; warp < thread_index() / 32; warp++) x += of_warp[warp];
  return x;
}
