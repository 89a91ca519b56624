// The time mix for one token a sequence, as mix/step.cu, but it fetches its weights and its state before it waits for
// the kernel before.
#include "mix/step.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) decode_step(const MixCall call) {
  let_next_kernel_start();
  static_assert(sizeof(Step<Io>::Shared) == SHARED_BYTES, "Python disagrees about the size of shared memory");
  auto& memory = *static_cast<Step<Io>::Shared*>(plain_shared_memory());
  Piece piece = locate_sequence(call, block_index(), 1);
  Io io = {call, piece};
  Step<Io> step = {call, piece, io, memory};
  bool takes_the_token = warp_index() == 0;
  Io::Loaded loaded = {};
  if (takes_the_token) loaded.weights.load(call, piece.head);
  piece.slot = slot_of(call, piece.sequence);
  if (!piece.runs(call)) {
    await_previous_kernel();
    return io.blank();
  }
  StoredLines stored = {memory.staged, team_index() * LINES};
  stored.start_load(step.start());

  await_previous_kernel();
  if (takes_the_token) {
    io.load_tokens(step.token(0), loaded);
    step.deposit(0, loaded);
  }
  StateLines S = stored.finish_load(step.start());
  step.take(S, stored, 0, true);
  sync_block();
  if (takes_the_token) step.write(0);
}
