// After model/norm_shift.cu, stores what the sequences remember: in `final`, or in the pool, which has by then been
// read. A block takes a sequence, or with `save_to` a token. One that saves its start needs `last`, as the pool is
// changing.
#include "model/norm_shift.cuh"

DEVICE Channels normed(const NormShift& call, i64 token) {
  Channels n = Moments::of(call, token).standardise(read(call.total, token));
  return widen(affine(n, read(call.weight), read(call.bias)));
}

KERNEL(THREADS, 1) model_norm_save(const NormShift call) {
  i64 target = call.save_to ? read_index(call.save_to, call.save_to_wide, block_index()) : slot_of(call, block_index());
  if (call.pool && u64(target) >= call.pool_size) return;
  Sequence sequence = call.save_to ? Sequence::of(call, block_index()) : Sequence(call, block_index());
  if (call.pool && u64(sequence.slot) >= call.pool_size) return;
  i64 token = sequence.seek(call, call.save_to ? block_index() : sequence.end - 1, -1);
  if (call.pool && !call.last && token == NONE) return;

  Channels y = token == NONE ? sequence.start(call) : normed(call, token);
  if (!call.pool) return write(call.final, sequence.index, y);
  store_channels(in_pool(call, target), y, owns_channels() ? SPAN : 0, u64(in_pool(call, target)) % sizeof(Raw) == 0);
}
