// Carries value rows of the state through a piece, a chunk at a time (tile_steps.cuh has the equations).
//
//   forward             S from the first token on: writes y, the final state, and what the backward pass keeps
//   ADJOINT             dS from the last token back: writes dv, X and the initial state's gradient
//   either, as SUMMARY  2N rows from [0; I], the lower N fed nothing: writes only where they end, [Z; M]
//
// A block works on a window of SLOTS chunks. First each warp prepares a chunk. Then each takes its own 16 rows through
// all of them, and as the last warp leaves a chunk its slot is drained and refilled for the next window.
#include "tile_steps.cuh"

constexpr int ROWS = 16 * WARPS, VALUES = ROWS < N ? ROWS : N;
constexpr int SLICES = (SUMMARY ? 2 * N : N) / ROWS;
constexpr bool WITH_R = !SUMMARY || ADJOINT, WITH_K = !SUMMARY || !ADJOINT;

struct Slot {
  KeyTiles<N> keys;

  union {
    Tile<N> w;
    Matrices matrices;
  };

  Tile<VALUES> values;  // v or dy, then y or dv
};

struct Shared {
  Slot slots[SLOTS];
#if HEAD_SIZE > 64
  Tile<VALUES> solved[2];
#endif
  alignas(16) bool strong[SLOTS];
};

struct Sweep {
  const Call& call;
  const Piece& piece;
  Shared& memory;
  int chunks, first_value, top;  // `top` is this warp's first row

  DEVICE Tokens tokens_of(int step) const { return piece.chunk<CHUNK>(call, ADJOINT ? chunks - 1 - step : step); }

  DEVICE void fetch(Slot& slot, int step) const {
    if (step >= chunks) return;
    Tokens tokens = tokens_of(step);
    if (!call.wide_w) slot.w.fetch(call.w, tokens);
    slot.keys.a.fetch(call.a, tokens);
    slot.keys.b.fetch(call.b, tokens);
    if (WITH_R) slot.keys.r.fetch(call.r, tokens);
    if (WITH_K) slot.keys.k.fetch(call.k, tokens);
    slot.values.fetch((ADJOINT ? call.dy : call.v) + first_value, tokens);
    commit_copies();
  }

  DEVICE void prepare_window(int first_step, int count) const {
    await_copies<0>();
    for (int i = 0; i < count; i++) memory.slots[i].values.round_to_bf16();
    sync_block();
    ROLLED
    for (int i = warp_index(); i < count; i += WARPS) {
      Slot& slot = memory.slots[i];
      bool strong = prepare<WITH_R, WITH_K>(call, tokens_of(first_step + i), slot.keys, slot.w, slot.matrices);
      if (lane_index() == 0) memory.strong[i] = strong;
    }
    sync_block();
  }

  DEVICE void keep_checkpoint(const StateRows& S, int t) const {
    if (ADJOINT || SUMMARY || !call.checkpoints || t % CHECKPOINT_TOKENS || !piece.has_checkpoint(t)) return;
    bf16* checkpoint = piece.checkpoint<bf16>(call, t);
    UNROLL
    for (int j = 0; j < S.BLOCKS; j++) checkpoint_block(checkpoint, top / 16, j) = pack(S.block[j]);
  }

  DEVICE void advance(StateRows& S, int index, int step) const {
    Slot& slot = memory.slots[index];
    auto own_values = slot.values[warp_index() % slot.values.BLOCKS];
    Fragment input = SUMMARY && top >= N ? Fragment{} : own_values.transposed().load();
    keep_checkpoint(S, step * CHUNK);
    Step result = ADJOINT ? adjoint_step<!SUMMARY>(S, input, slot.keys, slot.matrices, memory.strong[index])
                          : forward_step<!SUMMARY>(S, input, slot.keys, slot.matrices, memory.strong[index]);
    if (SUMMARY) return sync_block();

    sync_warp();
    own_values.transposed().store(pack<Element>(result.output));
#if HEAD_SIZE > 64
    Tile<VALUES>& solved = memory.solved[step % 2];
    solved[warp_index()].transposed().store(result.solved);
#endif
    sync_block();
    Tokens tokens = tokens_of(step);
    slot.values.drain((ADJOINT ? call.dv : call.y) + first_value, tokens);
#if HEAD_SIZE > 64
    if (bf16* array = static_cast<bf16*>(ADJOINT ? call.x : call.u)) solved.drain(array + first_value, tokens);
#endif
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) tile_sweep(const Call call) {
  Piece piece = locate(call, SLICES);
  if (!piece.runs(call)) return SUMMARY ? void() : piece.blank(call, ADJOINT ? call.dv : call.y);
  // No segment starts from where the last one ends.
  if (SUMMARY && !call.summary && (ADJOINT ? piece.opens() : piece.closes())) return;

  int first_row = piece.slice * ROWS, top = first_row + 16 * warp_index();
  Sweep sweep = {call, piece, shared<Shared>(), ceil_div(piece.length, CHUNK), first_row % N, top};
  ROLLED
  for (int i = 0; i < SLOTS; i++) sweep.fetch(sweep.memory.slots[i], i);

  StateRows S;
  if (SUMMARY) {
    S.fill([&](int row, int column) { return float(top + row - N == column); });
  } else {
    S.load(piece.start(call, ADJOINT), top);
  }

  ROLLED
  for (int first_step = 0; first_step < sweep.chunks; first_step += SLOTS) {
    int count = min(SLOTS, sweep.chunks - first_step);
    sweep.prepare_window(first_step, count);
    ROLLED
    for (int i = 0; i < count; i++) {
      sweep.advance(S, i, first_step + i);
      sweep.fetch(sweep.memory.slots[i], first_step + i + SLOTS);
    }
  }

  S.store(!SUMMARY ? piece.end(call, ADJOINT) : piece.split() ? piece.segment(call) : piece.sequence_summary(call), top);
}
