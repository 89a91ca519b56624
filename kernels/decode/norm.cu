// The residual sum, a layer norm and the token shift on a pool, for one token a sequence:
//
//   sum = residual + update + Σ parts      x = norm(sum)      mixed[m] = x + (previous - x) mix[m]
//
// With no pool, mixed[0] is x. A block takes a sequence, and a thread eight channels. Its time is that of one load
// after the kernel before has ended, so it asks for all else before.
#include "common/batch.cuh"
#include "common/channels.cuh"
#include "model/row.cuh"

constexpr int MOST_MIXES = 6, MOST_PARTS = 4;

struct Norm : Batch {
  const float *residual, *parts;  // [sequences, C] and [parts_count, sequences, C]
  const Element* update;
  float* sum;
  const Element *weight, *bias, *mix[6];
  Element* mixed[6];
  int width, parts_count;
  float eps;
};

struct Shared {
  RowTotals<1> sums, squares;
};

KERNEL(THREADS, 1) decode_norm(const Norm call) {
  let_next_kernel_start();
  int sequence = block_index(), first = thread_index() * SPAN, count = call.width - first;
  auto read = [&](const Element* array, i64 at) { return load_stored(array + at, array ? count : 0, IN_RUNS); };
  auto read_wide = [&](const float* array, i64 at) { return load_stored(array + at, array ? count : 0, IN_RUNS); };
  Raw weight = read(call.weight, first), bias = read(call.bias, first), mix[MOST_MIXES];
  UNROLL
  for (int m = 0; m < MOST_MIXES; m++) mix[m] = read(call.mix[m], first);

  i64 slot = slot_of(call, sequence);
  i64 target = call.save_to ? read_index(call.save_to, call.save_to_wide, sequence) : slot;
  bool live = (!call.mask || call.mask[sequence]) && slot >= 0, in_pool = u64(slot) < call.pool_size;
  Element* pool = static_cast<Element*>(call.pool) + first;
  Raw previous = load_stored(pool + slot * call.pool_stride, in_pool ? count : 0, IN_RUNS);

  await_previous_kernel();
  i64 at = i64(sequence) * call.width + first;
  Raw update = read(call.update, at);
  Stored<float, SPAN> terms[1 + MOST_PARTS] = {read_wide(call.residual, at)};
  UNROLL
  for (int p = 0; p < MOST_PARTS; p++) {
    terms[1 + p] = read_wide(p < call.parts_count ? call.parts : nullptr, i64(p) * call.sequences * call.width + at);
  }
  Channels sum = widen(update);
  UNROLL
  for (const auto& term : terms) sum += widen(term);
  if (call.sum) store_channels(call.sum + at, sum, count, IN_RUNS);

  auto mean = [&](const Channels& p, RowTotals<1>& totals) {
    float total[1] = {};
    UNROLL
    for (int i = 0; i < SPAN; i++) total[0] += i < count ? p.x[i] : 0;
    totals.join(total);
    return total[0] * fast_reciprocal(call.width);
  };
  Shared& memory = shared<Shared>();
  Channels centred = sum - mean(sum, memory.sums);
  float scale = fast_rsqrt(mean(centred * centred, memory.squares) + call.eps);
  Channels x = widen(narrow<Element>(centred * scale * widen(weight) + widen(bias)));  // as the next token will see it

  float fault = call.pool && !in_pool ? as_float(0x7fc00000) : 0;
  Channels change = widen(previous) - x + fault;
  UNROLL
  for (int m = 0; m < MOST_MIXES; m++) {
    if (call.mixed[m])
      store_channels(call.mixed[m] + at, live ? x + change * widen(mix[m]) : Channels{}, count, IN_RUNS);
  }
  if (in_pool && u64(target) < call.pool_size && (live || target != slot)) {
    store_channels(pool + target * call.pool_stride, live ? x : widen(previous), count, IN_RUNS);
  }
}
