// The forward pass of model/norm_shift.cuh. A block takes GROUP tokens, and normalises the one before them again, which
// it mostly finds in the L2 cache. So memory is written nearly in order. It only reads a pool: see model/norm_save.cu.
#include "model/norm_shift.cuh"

constexpr int ROWS = 1 + GROUP;

struct Shared {
  RowTotals<ROWS> sums, squares;
};

struct Loaded {
  Stored<Residual, SPAN> x;
  Raw added;

  DEVICE static Loaded of(const NormShift& call, i64 token) {
    return {load(call.x, token), call.added ? load(call.added, token) : Raw{}};
  }

  DEVICE Channels total() const { return widen(narrow<Residual>(widen(x) + widen(added))); }
};

KERNEL(THREADS, RESIDENT_BLOCKS) model_norm_shift(const NormShift call) {
  Shared& memory = shared<Shared>();
  i64 first = i64(block_index()) * GROUP;
  int count = min(call.tokens - first, i64(GROUP));
  Loaded loaded[ROWS];
  UNROLL
  for (int i = 0; i < GROUP; i++) loaded[1 + i] = Loaded::of(call, first + min(i, count - 1));
  bool needs_previous = false;  // or each block in a long stretch of padding would search all of it
  UNROLL
  for (int i = 0; i < GROUP; i++) needs_previous |= is_unmasked(call, first + min(i, count - 1));
  Sequence sequence = Sequence::of(call, first);
  i64 before = needs_previous ? sequence.seek(call, first - 1, -1) : NONE;
  loaded[0] = Loaded::of(call, before == NONE ? first : before);

  Channels rows[ROWS];
  float sums[ROWS], squares[ROWS];
  UNROLL
  for (int row = 0; row < ROWS; row++) {
    rows[row] = loaded[row].total();
    sums[row] = dot(rows[row], 1.f);
    if (row > 0 && row <= count) write(call.total, first + row - 1, rows[row]);
  }
  memory.sums.join(sums);
  UNROLL
  for (int row = 0; row < ROWS; row++) {
    sums[row] /= WIDTH;  // a product might be fused with what follows, and differ from the mean that is stored
    rows[row] = rows[row] - sums[row];
    squares[row] = dot(rows[row], rows[row]);
  }
  memory.squares.join(squares);

  Raw normed[ROWS];
  Channels weight = read(call.weight), bias = read(call.bias);
  UNROLL
  for (int row = 0; row < ROWS; row++) {
    float scale = fast_rsqrt(fmaf(squares[row], 1.f / WIDTH, call.eps));
    normed[row] = affine(rows[row] * scale, weight, bias);
    if (row > 0 && row <= count && thread_index() == 0) Moments::of(call, first + row - 1) = {sums[row], scale};
  }

  Channels mix[MIXES], previous = before == NONE ? sequence.start(call) : widen(normed[0]);
  UNROLL
  for (int m = 0; m < MIXES; m++) mix[m] = read(call.mix[m]);
  UNROLL
  for (int i = 0; i < GROUP; i++) {
    if (i >= count) break;
    if (!sequence.holds(first + i)) {
      sequence = Sequence::of(call, first + i);
      previous = sequence.start(call);
    }
    Channels y = {}, change = {};
    if (sequence.is_live(call, first + i)) {
      y = widen(normed[1 + i]);
      change = previous - y;
      previous = y;
    }
    UNROLL
    for (int m = 0; m < MIXES; m++) write(call.mixed[m], first + i, y + change * mix[m]);
  }
}
