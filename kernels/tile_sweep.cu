// Carries value rows of the state through a piece, a chunk at a time (tile_steps.cuh has the equations).
//
//   forward             S from the first token on: writes y, the final state, and what the backward pass keeps
//   ADJOINT             dS from the last token back: writes dv, X and the initial state's gradient
//   either, as SUMMARY  2N rows from [0; I], the lower N fed nothing: writes only where they end, [Z; M]
//
// Chunks pass through a ring of SLOTS in shared memory, between two kinds of warp:
//
//   suppliers   each fetches a chunk, prepares it, and writes its results out once it has been used
//   carriers    each takes its own 16 rows of the state through every chunk
#include "ring.cuh"
#include "tile_steps.cuh"

constexpr int CARRIERS = THREADS / 32 - SUPPLIERS;
constexpr int ROWS = 16 * CARRIERS, VALUES = ROWS < N ? ROWS : N;
constexpr int SLICES = (SUMMARY ? 2 * N : N) / ROWS;
constexpr bool WITH_R = !SUMMARY || ADJOINT, WITH_K = !SUMMARY || !ADJOINT;

struct Slot {
  KeyTiles<N> keys;
  Tile<VALUES> values;  // v or dy, then y or dv

  union {
    Tile<N> w;

    struct {
      Matrices matrices;
#if KEEPS_SOLVED
      Tile<VALUES> solved;  // U or X, for tile_keys.cu
#endif
    } after_w;
  };
};

using Shared = Ring<Slot, SLOTS, 1, CARRIERS>;

struct Sweep {
  const Call& call;
  const Piece& piece;
  int chunks, first_row;

  DEVICE Tokens tokens_of(int step) const { return piece.chunk<CHUNK>(call, ADJOINT ? chunks - 1 - step : step); }

  DEVICE void fetch(Slot& slot, const Tokens& tokens) const {
    if (!call.wide_w) slot.w.fetch(call.w, tokens);
    slot.keys.a.fetch(call.a, tokens);
    slot.keys.b.fetch(call.b, tokens);
    if (WITH_R) slot.keys.r.fetch(call.r, tokens);
    if (WITH_K) slot.keys.k.fetch(call.k, tokens);
    slot.values.fetch((ADJOINT ? call.dy : call.v) + first_row % N, tokens);
  }

  DEVICE void drain(Slot& slot, const Tokens& tokens) const {
    slot.values.drain((ADJOINT ? call.dv : call.y) + first_row, tokens);
#if KEEPS_SOLVED
    auto* array = static_cast<bf16*>(ADJOINT ? call.x : call.u);
    if (array) slot.after_w.solved.drain(array + first_row, tokens);
    sync_warp();
#endif
  }

  // With two slots, a supplier fetches into one while it prepares the other.
  DEVICE void supply(Shared& ring, int warp) const {
    ROLLED
    for (int step = warp; step < chunks + SLOTS; step += SUPPLIERS) {
      Slot& emptied = ring[step];
      if (step >= SLOTS) {
        ring.used.await(step - SLOTS);
        if (!SUMMARY) drain(emptied, tokens_of(step - SLOTS));
      }
      if (step < chunks) fetch(emptied, tokens_of(step));
      commit_copies();

      int due = step - (SLOTS - SUPPLIERS);
      if (due < 0 || due >= chunks) continue;
      Slot& slot = ring[due];
      await_copies<SLOTS / SUPPLIERS - 1>();
      prepare<WITH_R, WITH_K>(call, tokens_of(due), slot.keys, slot.w, slot.after_w.matrices);
      slot.values.round_to_bf16();
      ring.filled.post(due);
    }
  }

  DEVICE void keep_checkpoint(const StateRows& S, int t, int top) const {
    if (ADJOINT || SUMMARY || !call.checkpoints || t % CHECKPOINT_TOKENS || !piece.has_checkpoint(t)) return;
    bf16* checkpoint = piece.checkpoint<bf16>(call, t);
    UNROLL
    for (int j = 0; j < S.BLOCKS; j++) checkpoint_block(checkpoint, top / 16, j) = pack(S.block[j]);
  }

  DEVICE void take_through(StateRows& S, Slot& slot, int warp, bool strong) const {
    auto values = slot.values[warp % slot.values.BLOCKS].transposed();
    Fragment input = SUMMARY && first_row + 16 * warp >= N ? Fragment{} : values.load();
    Step step = ADJOINT ? adjoint_step<!SUMMARY>(S, input, slot.keys, slot.after_w.matrices, strong)
                        : forward_step<!SUMMARY>(S, input, slot.keys, slot.after_w.matrices, strong);
    if (SUMMARY) return;
    sync_warp();
    values.store(pack<Element>(step.output));
#if KEEPS_SOLVED
    slot.after_w.solved[warp].transposed().store(step.solved);
#endif
  }

  DEVICE void carry(Shared& ring, int warp) const {
    int top = first_row + 16 * warp;
    StateRows S;
    if (SUMMARY) {
      S.fill([&](int row, int column) { return float(top + row - N == column); });
    } else {
      S.load(piece.start(call, ADJOINT, N / 16), top);
    }
    ROLLED
    for (u32 step = 0; step < chunks; step++) {
      keep_checkpoint(S, step * CHUNK, top);
      ring.filled.await(step);
      Slot& slot = ring[step];
      // With no branch inside a step, its loads overlap its products.
      slot.keys.strong ? take_through(S, slot, warp, true) : take_through(S, slot, warp, false);
      ring.used.post(step);
    }
    if (SUMMARY) return S.store(piece.split() ? piece.segment(call) : piece.sequence_summary(call), top);
    S.store(piece.end(call, ADJOINT), top);
    piece.pass_baton(call);
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) tile_sweep(const Call call) {
  Piece piece = locate(call, claim_work(call), SLICES, ADJOINT);
  if (piece.stepped(call)) return;
  if (!piece.runs(call)) return SUMMARY ? void() : piece.blank(call, ADJOINT ? call.dv : call.y);
  // No segment starts from where the last one ends.
  if (SUMMARY && !call.summary && (ADJOINT ? piece.opens() : piece.closes())) return;

  Shared& ring = shared<Shared>();
  ring.open();
  Sweep sweep = {call, piece, ceil_div(piece.length, CHUNK), piece.slice * ROWS};
  int warp = warp_index();
  warp < SUPPLIERS ? sweep.supply(ring, warp) : sweep.carry(ring, warp - SUPPLIERS);
}
