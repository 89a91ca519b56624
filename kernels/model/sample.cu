// Draws a token from each row of logits, one block to a row, with no sort. sample.py has the same in plain PyTorch.
//
// Tokens are ranked by their penalised logits, and equal ones by their ids. A radix select finds the last of the top k.
// The Gumbel-max trick draws among those. If the tokens ranked before the winner already reach top_p, it is rejected,
// and the draw is repeated among them, with the same noise. That takes 1 - ln(top_p) rounds on average.
#include "common/channels.cuh"
#include "model/row.cuh"

// `cursors` and `settings` have a row for each of these, and a column for each slot.
enum Cursor { TOKEN, LIVE_SLOT, PLACE, TOP_K, KEY, OTHER_KEY };

enum Setting { TEMPERATURE, TOP_P, PRESENCE, FREQUENCY, DECAY };

struct Sample {
  const Element* logits;
  const i64* slots;
  i64* cursors;
  const float* settings;
  float* counts;
  const bool* stops;
  float* drawn;
  int rows, vocabulary, slot_count, counts_stride;
};

constexpr float LOG2_E = 1.44269504f, NEVER = -1, NOT_FINITE = -1, SLACK = 1e-6f;
// Only a token whose uniform number is below this many times its chance is scored. The winner is among them but for
// a chance of exp(-CONTENDERS).
constexpr float CONTENDERS = 64;
constexpr int STRIDE = THREADS * SPAN;

DEVICE float minus_infinity() { return as_float(0xff800000); }

struct alignas(16) Scratch {
  RowTotals<3> totals;  // or fewer
  int bins[THREADS];
  float of_warp[THREADS / 32];
};

template <int COUNT, class Join>
DEVICE void across_row(float (&x)[COUNT], Join join) {
  reinterpret_cast<RowTotals<COUNT>&>(shared<Scratch>().totals).join(x, join);
  sync_block();
}

struct Ranked {
  float value;
  int id;

  DEVICE bool is_before(Ranked other) const {
    return (value > other.value) | ((value == other.value) & (id < other.id));
  }

  // An integer in the same order. Adding zero turns -0 into 0.
  DEVICE u64 rank(int id_bits) const {
    u32 bits = as_bits(value + 0.0f);
    return u64(bits ^ (~u32(int(bits) >> 31) >> 1)) << id_bits | id;
  }
};

// A thread takes every THREADS-th span of the row. The logits are read anew in each pass, from the cache.
struct Row {
  const Element* logits;
  float* counts;  // NEVER for a token that has not been drawn. Null if there are no penalties
  int size;
  float presence, frequency;
  u32 marked = 0;  // a bit for each span of this thread's, modulo 32, that holds a token that was drawn

  DEVICE static u32 mark_of(int first) { return 1u << u32(first) / STRIDE % 32; }

  DEVICE void mark_spans(bool is_new_reply) {
    UNROLL_BY(4)
    for (int first = thread_index() * SPAN; first < size; first += STRIDE) {
      Channels count = is_new_reply ? channelwise([](int) { return NEVER; }) : counts_at(first);
      if (is_new_reply) store_channels(counts + first, count, SPAN, true);
      UNROLL
      for (int i = 0; i < SPAN; i++) marked |= count.x[i] >= 0 ? mark_of(first) : 0;
    }
  }

  DEVICE Channels counts_at(int first) const { return load_channels(counts + first, SPAN, true); }

  DEVICE float penalised(float logit, float count) const {
    return count < 0 ? logit : logit - fmaf(frequency, count, presence);
  }

  DEVICE Ranked at(int id) const { return {penalised(to_float(logits[id]), counts ? counts[id] : NEVER), id}; }

  DEVICE Channels logits_at(int first) const {
    if (size % SPAN == 0) return load_channels(logits + first, SPAN, true);
    return channelwise([&](int i) { return first + i < size ? to_float(logits[first + i]) : minus_infinity(); });
  }

  // Calls visit(token, logit).
  template <class Visit>
  DEVICE void each(Visit visit) const {
    ROLLED
    for (int first = thread_index() * SPAN; first < size; first += STRIDE) {
      Channels x = logits_at(first), y = x;
      if (marked & mark_of(first)) {
        Channels count = counts_at(first);
        y = channelwise([&](int i) { return penalised(x.x[i], count.x[i]); });
      }
      UNROLL
      for (int i = 0; i < SPAN; i++) visit(Ranked{y.x[i], first + i}, x.x[i]);
    }
  }

  // The contender with the highest score, and of several the first.
  template <class Score, class Contends>
  DEVICE Ranked highest(Score score_of, Contends contends) const {
    Ranked own = {minus_infinity(), 0};
    each([&](Ranked token, float) {
      if (!contends(token)) return;
      if (float score = score_of(token); score > own.value) own = {score, token.id};
    });
    float best[] = {own.value};
    across_row(best, Largest{});
    float first[] = {own.value == best[0] ? -float(own.id) : minus_infinity()};
    across_row(first, Largest{});
    return at(-first[0]);
  }

  // The token that has `before` others ranked before it. Each pass finds one digit of its rank, with a bin for a
  // thread.
  DEVICE Ranked select(int before) const {
    Scratch& scratch = shared<Scratch>();
    int id_bits = 32 - leading_zeros(size + SPAN), digit_bits = 31 - leading_zeros(THREADS);
    u64 found = 0;
    for (int shift = (31 + id_bits) / digit_bits * digit_bits; shift >= 0; shift -= digit_bits) {
      scratch.bins[thread_index()] = 0;
      sync_block();
      found *= THREADS;
      each([&](Ranked token, float) {
        if (u64 bin = (token.rank(id_bits) >> shift) - found; bin < THREADS) atomic_add(scratch.bins + bin, 1);
      });
      sync_block();
      float own = scratch.bins[thread_index()];
      bool is_before = running_sum(own, scratch.of_warp) <= before;
      float passed[] = {float(is_before), is_before ? own : 0};
      across_row(passed, Add{});
      found += int(passed[0]);
      before -= int(passed[1]);
    }
    return at(found & ((1 << id_bits) - 1));
  }

  DEVICE void count(int id, float decay) const {
    for (int first = thread_index() * SPAN; first < size; first += STRIDE) {
      if (!(marked & mark_of(first))) continue;
      Channels old = counts_at(first);
      store_channels(counts + first, channelwise([&](int i) { return old.x[i] * (old.x[i] < 0 ? 1 : decay); }), SPAN,
                     true);
    }
    if (id / SPAN % THREADS == thread_index()) counts[id] = fmaxf(counts[id], 0) + 1;
  }
};

DEVICE u32 hashed(u32 counter, u32 key, u32 other_key) {
  u32 x = counter * 0x9e3779b9 + key;
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13 ^ other_key) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// -log2(-log2(1 - u)). A large vocabulary is won at a tiny u, where `fast_log2` is too rough and a series is not.
DEVICE float gumbel(u32 bits) {
  float u = fminf(fmaf(float(bits), 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
  float series = u * (LOG2_E + u * (LOG2_E / 2 + u * (LOG2_E / 3 + u * (LOG2_E / 4))));
  return -fast_log2(u < 0x1p-4f ? series : -fast_log2(1 - u));
}

KERNEL(THREADS, 1) model_sample(const Sample call) {
  int slot = call.slots[block_index()];
  float *drawn = call.drawn + block_index(), *logprob = drawn + call.rows;
  if (slot < 0) {
    if (thread_index() == 0) *drawn = NOT_FINITE, *logprob = 0;
    return;
  }
  auto cursor = [&](int field) -> i64& { return call.cursors[field * call.slot_count + slot]; };
  auto setting = [&](int field) { return call.settings[field * call.slot_count + slot]; };
  auto finish = [&](int id, float result, bool goes_on) {
    if (thread_index() > 0) return;
    *drawn = id, *logprob = result;
    cursor(TOKEN) = max(id, 0), cursor(LIVE_SLOT) = goes_on ? slot : -1, cursor(PLACE) += 1;
  };
  u32 place = cursor(PLACE), key = hashed(place, cursor(KEY), cursor(OTHER_KEY));
  u32 other_key = hashed(place, cursor(OTHER_KEY), cursor(KEY));
  int top_k = cursor(TOP_K);
  float temperature = setting(TEMPERATURE), top_p = setting(TOP_P);

  Row row = {call.logits + i64(block_index()) * call.vocabulary, nullptr, call.vocabulary, setting(PRESENCE),
             setting(FREQUENCY)};
  if (row.presence != 0 || row.frequency != 0) {
    row.counts = call.counts + i64(slot) * call.counts_stride;
    row.mark_spans(place == 0);
  }

  float largest[] = {minus_infinity(), minus_infinity(), 0};
  float &best = largest[0], &best_logit = largest[1], &has_nan = largest[2];
  row.each([&](Ranked token, float logit) {
    best = fmaxf(best, token.value), best_logit = fmaxf(best_logit, logit);
    if (token.value != token.value) has_nan = 1;
  });
  across_row(largest, Largest{});
  if (has_nan || fabsf(best) == -minus_infinity()) return finish(NOT_FINITE, 0, false);

  bool is_greedy = temperature == 0;
  Ranked cut = !is_greedy && 0 < top_k && top_k < row.size ? row.select(top_k) : Ranked{minus_infinity(), 0};
  float scale = is_greedy ? 1 : LOG2_E / temperature;
  auto log_weight = [&](Ranked token) { return (token.value - best) * scale; };
  auto kept_weight = [&](Ranked token) {
    float weight = fast_exp2(log_weight(token));
    return token.is_before(cut) ? weight : 0;
  };
  float totals[2] = {};
  row.each([&](Ranked token, float logit) {
    totals[0] += kept_weight(token), totals[1] += fast_exp2((logit - best_logit) * LOG2_E);
  });
  across_row(totals, Add{});

  auto is_best = [&](Ranked token) { return token.value == best; };
  if (is_greedy) cut = row.highest(log_weight, is_best);
  for (float kept[] = {totals[0]}; !is_greedy;) {
    float bits_for_a_weight = CONTENDERS * 0x1p32f / kept[0];
    auto bits = [&](Ranked token) { return hashed(token.id, key, other_key); };
    auto contends = [&](Ranked token) {
      return (float(bits(token)) < fast_exp2(log_weight(token)) * bits_for_a_weight) | is_best(token);
    };
    auto score = [&](Ranked token) {
      return token.is_before(cut) ? log_weight(token) + gumbel(bits(token)) : minus_infinity();
    };
    cut = row.highest(score, contends);
    if (top_p == 1) break;
    kept[0] = 0;
    row.each([&](Ranked token, float) { kept[0] += kept_weight(token); });
    across_row(kept, Add{});
    if (!(kept[0] > 0 && kept[0] >= top_p * (1 - SLACK) * totals[0])) break;
  }

  sync_block();  // every thread has read the winner's count
  if (row.counts) row.count(cut.id, setting(DECAY));
  finish(cut.id, to_float(row.logits[cut.id]) - best_logit - fast_log2(totals[1]) / LOG2_E, !call.stops[cut.id]);
}
