// The token shift on a pool, for a dense batch of one token a sequence. Its time is that of two loads in a row: the
// slot's number, and then the slot. A thread reads its own channels of that before it writes them.
#include "shift/walk.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) shift_step(const ShiftCall call) {
  Walk walk(call);
  if (!walk.has_strip()) return;
  i64 token = walk.job, at = walk.at(token), slot = slot_of(call, token);
  i64 target = call.save_to ? read_index(call.save_to, call.save_to_wide, token) : slot;
  bool live = is_live(call, token) && slot >= 0;
  Channels x = widen(Raw::load(call.x + at)), mix[MOST_MIXES];
  walk.read_mixes(mix);
  Channels previous = slot >= 0 ? walk.read_slot(slot) : Channels{};
  UNROLL
  for (int m = 0; m < MOST_MIXES; m++) walk.write(call.mixed[m], at, live ? x + (previous - x) * mix[m] : Channels{});
  bool saves = u64(slot) < call.pool_size && u64(target) < call.pool_size && (live || target != slot);
  if (saves) walk.write_slot(target, channelwise([&](int i) { return live ? x.x[i] : previous.x[i]; }));
}
