// Lists the jobs of a packed batch, longest first, so that no long one starts late and runs on alone.
//
// One block does a counting sort by rough length. The segments of split sequences come first, each sequence's in order.
// The order within a rank varies from run to run, which changes no result.
#include "common/tokens.cuh"

constexpr int RANKS = 128;
static_assert(THREADS >= RANKS, "a thread for each rank");

struct Shared {
  int count[RANKS], next[RANKS];
};

// Rank 0 is for split sequences; then there are four ranks for each halving of the length.
DEVICE int rank_of(const Call& call, int length) {
  if (count_parts(call, length) > 1) return 0;
  int halvings = leading_zeros(length | 1);
  u32 aligned = u32(length) << halvings;  // 1qq..., where qq is the quarter of its octave in which the length lies
  int quarter = aligned >> 29 & 3;
  return 4 * halvings + (3 - quarter);
}

KERNEL(THREADS, 1) schedule_order(const Call call) {
  Shared& ranks = shared<Shared>();
  int thread = thread_index();
  if (thread < RANKS) ranks.count[thread] = 0;
  for (int job = thread; job < call.jobs; job += THREADS) call.schedule[job] = {-1, 0};
  sync_block();

  for (int sequence = thread; sequence <= call.sequences; sequence += THREADS) {
    int length = sequence_span(call, sequence).length;
    if (is_stepped(call, length)) continue;
    atomic_add(&ranks.count[rank_of(call, length)], count_parts(call, length));
  }
  sync_block();

  if (thread < RANKS) {
    int earlier = 0;
    for (int rank = 0; rank < thread; rank++) earlier += ranks.count[rank];
    ranks.next[thread] = earlier;
  }
  sync_block();

  for (int sequence = thread; sequence <= call.sequences; sequence += THREADS) {
    int length = sequence_span(call, sequence).length, parts = count_parts(call, length);
    if (is_stepped(call, length)) continue;
    int first = atomic_add(&ranks.next[rank_of(call, length)], parts);
    // Only offsets that make sequences overlap can ask for more room than the plan left.
    if (first < 0 || first > (parts > 1 ? call.split_jobs : call.jobs) - parts) continue;
    for (int part = 0; part < parts; part++) call.schedule[first + part] = {sequence, part};
  }
}
