// The token shift:  mixed[m] = x + (previous - x) mix[m].  It reads x once for all M.
#include "shift/walk.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) shift_forward(const ShiftCall call) {
  Walk walk(call);
  auto recall = [&](int sequence, i64 token) {
    return widen(walk.read(token == NONE ? call.last : call.x, walk.at(token == NONE ? sequence : token)));
  };
  if (walk.has_ending()) {
    Sequence sequence = walk.ending();
    walk.write(call.final, walk.at(sequence.index), recall(sequence.index, sequence.before(call, sequence.end())));
  }
  if (!walk.has_strip()) return;

  Channels mix[MOST_MIXES], previous;
  walk.read_mixes(mix);
  auto open = [&](int sequence, i64 token) { previous = recall(sequence, token); };
  auto load = [&](i64 at) { return Raw::load(call.x + at); };
  auto take = [&](i64 at, const Raw& loaded) {
    Channels x = widen(loaded);
    UNROLL
    for (int m = 0; m < MOST_MIXES; m++) walk.write(call.mixed[m], at, x + (previous - x) * mix[m]);
    previous = x;
  };
  auto skip = [&](i64 at) {
    UNROLL
    for (int m = 0; m < MOST_MIXES; m++) walk.write(call.mixed[m], at, {});
  };
  walk.each_token(open, load, take, skip);
}
