// The token shift:  mixed[m] = x + (previous - x) mix[m].  It reads x once for all M.
#include "shift/walk.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) shift_forward(const ShiftCall call) {
  Walk walk(call);
  auto recall = [&](int sequence, i64 token) {
    return token == NONE ? walk.read(call.last, sequence) : walk.read(call.x, token);
  };
  if (walk.has_ending()) {
    Sequence sequence = walk.ending();
    walk.write(call.final, sequence.index, recall(sequence.index, sequence.before(call, sequence.end())));
  }
  if (!walk.has_strip()) return;

  Channels mix[MOST_MIXES], previous;
  walk.read_mixes(mix);
  auto write_mixes = [&](i64 token, const Channels& x, const Channels& change) {
    UNROLL
    for (int m = 0; m < MOST_MIXES; m++) {
      if (m < call.mixes) walk.write(call.mixed[m], token, x + change * mix[m]);
    }
  };
  auto take = [&](i64 token) {
    Channels x = walk.read(call.x, token);
    write_mixes(token, x, previous - x);
    previous = x;
  };
  walk.each_token([&](int sequence, i64 token) { previous = recall(sequence, token); }, take,
                  [&](i64 token) { write_mixes(token, {}, {}); });
}
