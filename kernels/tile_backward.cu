// The whole backward pass for heads of up to 64 channels: each input is read once and each gradient written once.
//
// A block takes a piece from its end to its start, in windows of the four chunks between two checkpoints.
//
//   prepare    each warp takes one chunk                                                     tile_prepare.cuh
//   replay     each warp takes 16 value rows of S from the checkpoint, keeping S and U       tile_steps.cuh
//   then, for each chunk from the last to the first:
//   values     each warp takes 16 value rows of dS through it, and hands over S, G, U and X  tile_steps.cuh
//   keys       each warp turns 16 key columns of those into dr, dw, dk, da and db            tile_gradients.cuh
//
// A finished chunk's slot is drained and refilled for the next window while the other chunks are worked on.
#include "tile_gradients.cuh"
#include "tile_steps.cuh"

constexpr int SLOTS = CHECKPOINT_TOKENS / CHUNK;
static_assert(N == 16 * WARPS && WARPS <= SLOTS, "a warp for each 16 values, and for each 16 keys");

struct Slot {
  KeyTiles<N> keys;
  Tile<N> w, v, dy;
  Matrices matrices;
};

struct Shared {
  Slot slots[SLOTS];
  Tile<N> S[WARPS], G[WARPS];  // [value, key]
  Tile<N> u, x, dv;
  MatrixGradients dM;
  alignas(16) bool strong[SLOTS];
};

// This warp's rows of the state before each chunk of the window, and of each chunk's U.
struct Replay {
  Snapshot S[SLOTS];
  Fragment U[SLOTS];
};

struct Backward {
  const Call& call;
  const Piece& piece;
  Shared& memory;

  DEVICE Tokens tokens_of(int window, int i) const { return piece.chunk<CHUNK>(call, window * SLOTS + i); }

  DEVICE void fetch(int window, int i) const {
    if (window < 0) return;
    Slot& slot = memory.slots[i];
    Tokens tokens = tokens_of(window, i);
    if (!call.wide_w) slot.w.fetch(call.w, tokens);
    slot.keys.r.fetch(call.r, tokens);
    slot.keys.k.fetch(call.k, tokens);
    slot.keys.a.fetch(call.a, tokens);
    slot.keys.b.fetch(call.b, tokens);
    slot.v.fetch(call.v, tokens);
    slot.dy.fetch(call.dy, tokens);
    commit_copies();
  }

  DEVICE void recycle(int window, int i) const {
    drain_key_gradients(call, tokens_of(window, i), memory.slots[i].keys, memory.slots[i].w, 0);
    fetch(window - 1, i);
  }

  DEVICE void prepare_window(int window) const {
    await_copies<0>();
    for (Slot& slot : memory.slots) slot.v.round_to_bf16(), slot.dy.round_to_bf16();
    sync_block();
    ROLLED
    for (int i = warp_index(); i < SLOTS; i += WARPS) {
      Slot& slot = memory.slots[i];
      bool strong = prepare(call, tokens_of(window, i), slot.keys, slot.w, slot.matrices);
      if (lane_index() == 0) memory.strong[i] = strong;
    }
    sync_block();
  }

  DEVICE Replay replay(const Snapshot& checkpoint) const {
    Replay kept;
    StateRows S;
    UNROLL
    for (int j = 0; j < S.BLOCKS; j++) S.block[j] = unpack(checkpoint.block[j]);
    UNROLL
    for (int i = 0; i < SLOTS; i++) {
      Slot& slot = memory.slots[i];
      Fragment V = slot.v[warp_index()].transposed().load();
      Step step = read_state<false>(S, V, slot.keys, slot.matrices);
      kept.S[i] = step.snapshot, kept.U[i] = step.solved;
      if (i < SLOTS - 1) update_state(S, V, step.solved, slot.keys, memory.strong[i]);
    }
    return kept;
  }

  DEVICE void hand_over(Tile<N> (&state)[WARPS], const Snapshot& rows) const {
    UNROLL
    for (int j = 0; j < StateRows::BLOCKS; j++) state[warp_index()][j].store(rows.block[j]);
  }

  DEVICE void step_values(StateRows& dS, const Replay& kept, int i) const {
    int warp = warp_index();
    // Registers cannot be indexed at run time.
    UNROLL
    for (int known = 0; known < SLOTS; known++) {
      if (known == i) hand_over(memory.S, kept.S[known]), memory.u[warp].transposed().store(kept.U[known]);
    }
    Slot& slot = memory.slots[i];
    Step step = adjoint_step<true>(dS, slot.dy[warp].transposed().load(), slot.keys, slot.matrices, memory.strong[i]);
    hand_over(memory.G, step.snapshot);
    memory.x[warp].transposed().store(step.solved);
    memory.dv[warp].transposed().store(pack<Element>(step.output));
  }

  DEVICE void step_keys(const Tokens& tokens, int i) const {
    int warp = warp_index();
    Slot& slot = memory.slots[i];
    ValueTiles values = {memory.u, slot.v, memory.x, slot.dy};
    memory.dM.compute(values);
    KeyGradients<N> gradients = {call, tokens, slot.keys, slot.w, 16 * warp};
    UNROLL
    for (int j = 0; j < WARPS; j++) {
      gradients.add_state_terms(memory.S[j][warp].transposed().load(), memory.G[j][warp].transposed().load(), values, j);
    }
    ChunkDecays decays(call, tokens, slot.w[warp], 16 * warp);
    sync_block();
    if (memory.strong[i]) return gradients.finish_strong(memory.dM);
    gradients.finish_mild(load_operands(slot.keys, warp), decays, products_by_channel(decays), memory.dM);
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) tile_backward(const Call call) {
  Piece piece = locate(call, 1);
  if (!piece.runs(call)) return piece.blank(call, call.dv), piece.blank_key_gradients(call);
  Backward backward = {call, piece, shared<Shared>()};
  int window = ceil_div(piece.length, CHECKPOINT_TOKENS) - 1, top = 16 * warp_index();
  ROLLED
  for (int i = 0; i < SLOTS; i++) backward.fetch(window, i);
  StateRows dS;
  dS.load(piece.start(call, true), top);

  ROLLED
  for (; window >= 0; window--) {
    Snapshot checkpoint;
    UNROLL
    for (int j = 0; j < dS.BLOCKS; j++) {
      checkpoint.block[j] = recall_state(call, piece, window * CHECKPOINT_TOKENS, warp_index(), j);
    }
    backward.prepare_window(window);
    Replay kept = backward.replay(checkpoint);
    ROLLED
    for (int i = SLOTS - 1; i >= 0; i--) {
      backward.step_values(dS, kept, i);
      sync_block();
      Tokens tokens = backward.tokens_of(window, i);
      backward.memory.dv.drain(call.dv, tokens);
      if (i < SLOTS - 1) backward.recycle(window, i + 1);
      backward.step_keys(tokens, i);
    }
    sync_block();
    backward.recycle(window, 0);
  }
  dS.store(piece.end(call, true), top);
}
