// A block finds one row's cross-entropy, and if asked its gradient, which may overwrite the logits:
//
//   loss = log Σ exp(logits) - logits[target]
//   dlogits = weight (softmax(logits) - onehot(target) + l2wrap largest onehot(the first place of the largest))
//
// The first pass leaves KEPT steps of the row in shared memory. The second goes backwards, to find the rest in the L2
// cache. An ignored row is not read, and a target out of range gives NaN.
#include "common/channels.cuh"
#include "model/row.cuh"

struct CrossEntropy {
  const Element* logits;  // [rows, size]
  Element* dlogits;
  const i64* targets;    // [rows], as are the next two
  const float* weights;  // only with dlogits
  float* losses;
  int size;
  float l2wrap;
};

constexpr i64 IGNORED = -100;
constexpr int STRIDE = THREADS * SPAN, STEP = GROUP * STRIDE;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147181f, LOWEST = -0x1.fffffep127f;

struct Shared {
#if KEPT
  Raw kept[KEPT][GROUP][THREADS];
#endif
  RowTotals<1> largest, sum, place;
};

// A thread's GROUP vectors in one step along the row.
struct Step {
  Raw loaded[GROUP];
  int first, size;

  // From shared memory, if that is given and has it.
  DEVICE Step(const Element* row, int size, int step, const Shared* memory = nullptr)
      : first(step * STEP + thread_index() * SPAN), size(size) {
#if KEPT
    if (memory && step < KEPT) {
      UNROLL
      for (int g = 0; g < GROUP; g++) loaded[g] = memory->kept[step][g][thread_index()];
      return;
    }
#endif
    UNROLL
    for (int g = 0; g < GROUP; g++) loaded[g] = load_stored(row + at(g), count(g), ALIGNED);
  }

  DEVICE void keep(Shared& memory, int step) const {
#if KEPT
    UNROLL
    for (int g = 0; g < GROUP && step < KEPT; g++) memory.kept[step][g][thread_index()] = loaded[g];
#endif
  }

  DEVICE int at(int g) const { return first + g * STRIDE; }

  DEVICE int count(int g) const { return size - at(g); }

  // Calls f(a place, its logit) for each that is in the row.
  template <class F>
  DEVICE void each(F f) const {
    UNROLL
    for (int g = 0; g < GROUP; g++) {
      if (count(g) <= 0) break;
      UNROLL
      for (int i = 0; i < SPAN; i++) {
        if (ALIGNED || i < count(g)) f(at(g) + i, loaded[g][i]);
      }
    }
  }
};

DEVICE float exp_of(float x) { return fast_exp2(x * LOG2_E); }

KERNEL(THREADS, RESIDENT_BLOCKS) model_cross_entropy(const CrossEntropy call) {
  Shared& memory = shared<Shared>();
  const Element* logits = call.logits + i64(block_index()) * call.size;
  Element* dlogits = call.dlogits ? call.dlogits + i64(block_index()) * call.size : nullptr;
  i64 target = call.targets[block_index()];
  if (target == IGNORED) {
    if (thread_index() == 0) call.losses[block_index()] = 0;
    for (int at = thread_index() * SPAN; dlogits && at < call.size; at += STRIDE) {
      store_channels(dlogits + at, {}, call.size - at, ALIGNED);
    }
    return;
  }
  bool in_range = u64(target) < call.size;
  float wanted = to_float(logits[in_range ? target : 0]);

  float own_largest = LOWEST, sum[1] = {in_range ? 0 : as_float(0x7fc00000)};
  int steps = ceil_div(call.size, STEP), largest_step = 0;
  ROLLED
  for (int s = 0; s < steps; s++) {
    Step step(logits, call.size, s);
    if (dlogits) step.keep(memory, s);
    float before = own_largest;
    step.each([&](int, float x) { own_largest = fmaxf(own_largest, x); });
    if (own_largest > before) largest_step = s;
    sum[0] *= exp_of(before - own_largest);
    step.each([&](int, float x) { sum[0] += exp_of(x - own_largest); });
  }
  float largest[1] = {own_largest};
  memory.largest.join(largest, Largest{});
  sum[0] *= exp_of(own_largest - largest[0]);
  memory.sum.join(sum);
  if (thread_index() == 0) call.losses[block_index()] = fast_log2(sum[0]) * LN_2 + (largest[0] - wanted);
  if (!dlogits) return;

  float place[1] = {LOWEST};  // negated, so that the first is the largest
  if (call.l2wrap != 0) {
    if (own_largest == largest[0]) {
      Step(logits, call.size, largest_step, &memory).each([&](int at, float x) {
        if (x == own_largest) place[0] = fmaxf(place[0], -float(at));
      });
    }
    memory.place.join(place, Largest{});
  }
  float weight = call.weights[block_index()], scale = weight / sum[0];
  ROLLED
  for (int s = steps - 1; s >= 0; s--) {
    Step step(logits, call.size, s, &memory);
    UNROLL
    for (int g = 0; g < GROUP; g++) {
      Channels chances = channelwise([&](int i) { return exp_of(step.loaded[g][i] - largest[0]); });
      store_channels(dlogits + step.at(g), chances * scale, step.count(g), ALIGNED);
    }
  }
  sync_block();
  if (thread_index() != 0 || !in_range) return;
  float pull = weight * call.l2wrap * largest[0], at_target = exp_of(wanted - largest[0]) * scale - weight;
  if (place[0] != LOWEST) dlogits[int(-place[0])] = from_float<Element>(scale + pull);
  dlogits[target] = from_float<Element>(-place[0] == target ? at_target + pull : at_target);
}
