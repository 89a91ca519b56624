// Adds up the shares of some weights' gradients, in a fixed order:  totals[i][c] = Σ_t shares[t][i][c].
//
// A block owns 32 columns. Each warp adds every WARPS-th term, and the first then adds the warps' sums.
#include "common/block.cuh"

constexpr int WARPS = THREADS / 32;

struct Sum {
  const float* shares;
  void* totals[8];  // of the element type, or float32 if `wide`; null if not wanted
  i64 terms, width;
  int arrays, wide;
};

struct Shared {
  float sums[WARPS][32];
};

KERNEL(THREADS, 1) common_sum(const Sum call) {
  int array = block_index() % call.arrays, warp = warp_index();
  i64 column = i64(block_index() / call.arrays) * 32 + lane_index();
  void* total = nullptr;
  UNROLL
  for (int i = 0; i < 8; i++) total = i == array ? call.totals[i] : total;
  bool wanted = total && column < call.width;

  float sum = 0;
  UNROLL_BY(8)
  for (i64 t = warp; wanted && t < call.terms; t += WARPS)
    sum += call.shares[(t * call.arrays + array) * call.width + column];
  Shared& memory = shared<Shared>();
  memory.sums[warp][lane_index()] = sum;
  sync_block();
  if (warp > 0 || !wanted) return;

  for (int other = 1; other < WARPS; other++) sum += memory.sums[other][lane_index()];
  if (call.wide) {
    static_cast<float*>(total)[column] = sum;
  } else {
    static_cast<Element*>(total)[column] = from_float<Element>(sum);
  }
}
