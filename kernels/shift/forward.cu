// The token shift:  mixed[m] = x + (previous - x) mix[m].  It reads x once for all M.
//
// With a pool, a sequence's slot may be written only once it has been read. So a first launch shifts and a second
// saves. shift/step.cu does both at once where each sequence is one token.
#include "shift/walk.cuh"

// A live token, or for NONE what comes before the sequence.
DEVICE Channels recall(const Walk& walk, int sequence, i64 token) {
  const ShiftCall& call = walk.call;
  if (token == NONE && call.pool) return walk.read_slot(slot_of(call, sequence));
  return widen(walk.read(token == NONE ? call.last : call.x, walk.at(token == NONE ? sequence : token)));
}

DEVICE void shift_strip(const Walk& walk) {
  const ShiftCall& call = walk.call;
  Channels mix[MOST_MIXES], previous;
  walk.read_mixes(mix);
  auto open = [&](int sequence, i64 token) { previous = recall(walk, sequence, token); };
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

// Masked tokens before the first live one copy the sequence's own slot, which counts as reading it.
DEVICE void save_strip(const Walk& walk) {
  const ShiftCall& call = walk.call;
  ROLLED
  for (i64 token = walk.job * call.strip_length; token < walk.strip_end(); token++) {
    i64 target = call.save_to ? read_index(call.save_to, call.save_to_wide, token) : 0;
    if (target < 0 || target >= call.pool_size) continue;
    Sequence sequence(call, sequence_of(call, token));
    i64 slot = slot_of(call, sequence.index);
    if (slot < 0 || slot >= call.pool_size || (!call.save_to && token != sequence.end() - 1)) continue;
    if (!call.save_to) target = slot;
    i64 source = sequence.before(call, token + 1);
    if (source == NONE ? !call.writes_pool && target != slot : call.writes_pool) {
      walk.write_slot(target, recall(walk, sequence.index, source));
    }
  }
}

KERNEL(THREADS, RESIDENT_BLOCKS) shift_forward(const ShiftCall call) {
  Walk walk(call);
  if (walk.has_ending() && call.final) {
    Sequence sequence = walk.ending();
    walk.write(call.final, walk.at(sequence.index),
               recall(walk, sequence.index, sequence.before(call, sequence.end())));
  }
  if (!walk.has_strip()) return;
  if (!call.writes_pool) shift_strip(walk);
  if (call.writes_pool || call.save_to) save_strip(walk);
}
