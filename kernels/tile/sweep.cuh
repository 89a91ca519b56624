// Carries value rows of the state through a piece, a chunk at a time (tile/steps.cuh has the equations).
//
//   forward             S from the first token on: writes y, the final state, and what the backward pass keeps
//   SERVING             the same from a pool: writes y, and the final state in that pool
//   SAVING              that with `save_to`, built apart because its registers would slow every chunk of other calls
//   ADJOINT             dS from the last token back: writes dv, X and the initial state's gradient
//   either, as SUMMARY  2N rows from [0; I], the lower N fed nothing: writes only where they end, [Z; M]
//
// Chunks pass through a ring of SLOTS in shared memory, between two kinds of warp:
//
//   producers   each fetches a chunk, prepares it, and writes its results out once it has been used
//   consumers   each takes its own 16 rows of the state through every chunk
//
// How a chunk's operands are made and its results leave is up to the kernel's `Io`. tile/sweep.cu has the plain one.
#pragma once
#include "common/ring.cuh"
#include "tile/saves.cuh"
#include "tile/steps.cuh"

constexpr int CONSUMERS = THREADS / 32 - PRODUCERS;
constexpr int ROWS = 16 * CONSUMERS, VALUES = ROWS < N ? ROWS : N;
constexpr int SLICES = (SUMMARY ? 2 * N : N) / ROWS;
static_assert(!GROUPED || (PRODUCERS % 4 == 0 && CONSUMERS % 4 == 0), "consumers come in aligned groups of four");
// Beside a wide state, consumers take registers from the producers. Together they keep what the block was given.
constexpr int PRODUCER_REGISTERS = 120, CONSUMER_REGISTERS = N == 256 ? 192 : 136;
static_assert(!ASYNC || N < 128 || (PRODUCERS == 1024 / N && CONSUMERS == 8), "the warps that those numbers are for");
constexpr bool WITH_R = !SUMMARY || ADJOINT, WITH_K = !SUMMARY || !ADJOINT;
// Beside 256 keys a consumer has no registers for two loops, unless the producers have given up some of theirs.
constexpr bool STRONG_APART = Format::MAY_BE_STRONG && (N < 256 || ASYNC);

struct KeySlot {
  KeyTiles<N> keys;

  union {
    Tile<N> w;

    struct {
      Matrices matrices;
#if KEEPS_SOLVED
      Tile<VALUES> solved;  // U or X, for tile/keys.cu
#endif
    } after_w;
  };
};

template <class Slot>
using SweepRing = Ring<Slot, SLOTS, 1, CONSUMERS>;

template <class Io>
struct Sweep {
  using Slot = typename Io::Slot;

  const Call& call;
  const Piece& piece;
  const Io& io;
  SweepRing<Slot>& ring;
  int chunks, first_row, stretch;

  DEVICE Tokens tokens_of(int step) const { return piece.chunk<CHUNK>(call, ADJOINT ? chunks - 1 - step : step); }

  // Takes the results out of a step's slot, and starts to fetch its chunk.
  DEVICE void refill(int step) const {
    Slot& slot = ring[step];
    if (step >= SLOTS) {
      ring.used.await(step - SLOTS);
      if (!SUMMARY) io.drain(slot, tokens_of(step - SLOTS));
    }
    if (step * CHUNK < piece.length) io.fetch(slot, tokens_of(step));
    commit_copies();
  }

  // With two slots, a producer refills one partway through preparing the other. Sooner it would wait for the consumers,
  // and later for memory. It has no register for `chunks`.
  DEVICE void produce(int warp) const {
    constexpr int AHEAD = SLOTS - PRODUCERS;
    auto more = [&](int step) { return (step - SLOTS) * CHUNK < piece.length; };
    auto mild = [&](int step) {
      int due = step - AHEAD;
      bool idle = u32(due * CHUNK) >= piece.length;  // before the first chunk, or after the last
      if (!AHEAD || idle) refill(step);
      if (idle) return true;
      Slot& slot = ring[due];
      await_copies<0>();
      Tokens tokens = tokens_of(due);
      io.make_operands(slot, tokens);
      auto meanwhile = [&](int block) {
        if (AHEAD && block == Io::REFILL_AFTER) refill(step);
      };
      if (!prepare_mild<WITH_R, WITH_K>(call, tokens, slot.keys, slot.w, slot.after_w.matrices, meanwhile))
        return false;
      ring.filled.post(due);
      return true;
    };
    mostly_mild(warp, PRODUCERS, more, mild, [&](int step) {
      int due = step - AHEAD;
      Slot& slot = ring[due];
      prepare_strong<WITH_R, WITH_K>(call, tokens_of(due), slot.keys, slot.w, slot.after_w.matrices);
      ring.filled.post(due);
    });
  }

  DEVICE void keep_checkpoint(const StateRows& S, int t, int top) const {
    if (ADJOINT || SUMMARY || SERVING || t % CHECKPOINT_TOKENS) return;
    if (!call.checkpoints || !piece.has_checkpoint(t)) return;
    bf16* checkpoint = piece.checkpoint<bf16>(call, t);
    UNROLL
    for (int j = 0; j < S.BLOCKS; j++) checkpoint_block(checkpoint, top / 16, j) = pack(S.block[j]);
  }

  // Calls before_update(V, U) while S is still the state before the chunk.
  template <class F>
  DEVICE void take_through(StateRows& S, Slot& slot, Tile<VALUES>& values, int warp, bool strong,
                           F before_update) const {
    auto block = values[warp % values.BLOCKS].transposed();
    Fragment input = SUMMARY && first_row + 16 * warp >= N ? Fragment{} : block.load();
    Step step = ADJOINT ? adjoint_step<!SUMMARY>(S, input, slot.keys, slot.after_w.matrices, strong)
                        : read_state<!SUMMARY>(S, input, slot.keys, slot.after_w.matrices);
    if (!ADJOINT) {
      before_update(input, step.solved);
      update_state(S, input, step.solved, slot.keys, strong);
    }
    if (SUMMARY) return;
    sync_warp();
    block.store(pack<Format::Result>(step.output));
#if KEEPS_SOLVED
    slot.after_w.solved[warp].transposed().store(step.solved);
#endif
  }

  // `saved` has a bit for each token after which the state is saved. After the last, it is the carried state itself.
  DEVICE void take_and_save(StateRows& S, Slot& slot, Tile<VALUES>& values, int warp, int step, u32 saved) const {
    Tokens tokens = tokens_of(step);
    int top = first_row + 16 * warp, first = step * CHUNK, last = tokens.count - 1;
    i64 slots = lane_index() <= last ? save_slot(call, piece.token(call, first + lane_index())) : -1;
    auto place = [&](int t) { return PooledState(call, piece, shuffle(slots, t)); };
    u32 seed = seed_at(call, piece, first + 31 - leading_zeros(saved));
    take_through(S, slot, values, warp, slot.keys.is_strong(), [&](const Fragment& V, const Fragment& U) {
      ChunkSaver saver = {call, tokens, slot.keys, slot.w, U, V};
      ParkedRows parked(S);
      ROLLED
      for (int t = 0; t < last; t++) {
        if (saved >> t & 1) saver.save(parked, t, place(t), top, seed + t);
      }
      parked.restore(S);
    });
    if (saved >> last & 1) S.store(place(last), top, seed);
  }

  DEVICE void consume(int warp) const {
    int top = first_row + 16 * warp;
    typename Io::Values values(io, warp);
    StateRows S;
    if (SUMMARY) {
      S.fill([&](int row, int column) { return float(top + row - N == column); });
    } else {
      S.load(piece.start(call, ADJOINT, N / 16), top);
    }
    if (SERVING && piece.starts_in_pool(call)) S.load(PooledState(call, piece, piece.slot), top);
    Saves<CHUNK, SAVING> saves(call, piece);
    u32 saved;
    auto more = [&](u32 step) { return step < chunks; };
    auto go_on = [](const Fragment&, const Fragment&) {};
    auto finish = [&](u32 step) { values.after_step(ring[step], step, [&] { ring.used.post(step); }); };
    auto mild = [&](u32 step) {
      keep_checkpoint(S, step * CHUNK, top);
      saved = saves.in_chunk(step);
      ring.filled.await(step);
      Slot& slot = ring[step];
      if (saved || (STRONG_APART && slot.keys.is_strong())) return false;
      take_through(S, slot, values.tile(slot, step), warp, !STRONG_APART && slot.keys.is_strong(), go_on);
      finish(step);
      return true;
    };
    mostly_mild<STRONG_APART || SAVING>(0, 1, more, mild, [&](u32 step) {
      Slot& slot = ring[step];
      if (saved) {
        take_and_save(S, slot, values.tile(slot, step), warp, step, saved);
      } else if (STRONG_APART) {
        take_through(S, slot, values.tile(slot, step), warp, true, go_on);
      }
      finish(step);
    });
    if (SUMMARY) return S.store(piece.summary(call, stretch), top);
    S.store(piece.end(call, ADJOINT), top);
    if (SERVING && piece.ends_in_pool(call)) {
      S.store(PooledState(call, piece, piece.slot), top, seed_at(call, piece, piece.length - 1));
    }
    piece.release_next_leg(call);
  }
};

template <class Io, class Arguments>
DEVICE void sweep(const Arguments& call) {
  Piece piece = locate(call, claim_work(call), SUMMARY ? SLICES * call.stretches : SLICES, ADJOINT);
  if (piece.stepped(call) || (SUMMARY && !piece.needs_summary(call, ADJOINT))) return;
  if (!piece.runs(call)) return Io::blank(call, piece);
  int stretch = SUMMARY ? piece.narrow_to_stretch(call, SLICES) : 0;

  auto& memory = shared<typename Io::Shared>();
  Io io(call, piece, memory);
  memory.open();
  Sweep<Io> sweep = {call, piece, io, memory, ceil_div(piece.length, CHUNK), piece.slice * ROWS, stretch};
  int warp = warp_index();
  if (warp < PRODUCERS) {
    if (N >= 128) give_up_registers<PRODUCER_REGISTERS>();
    sweep.produce(warp);
  } else {
    if (N >= 128) claim_registers<CONSUMER_REGISTERS>();
    sweep.consume(warp - PRODUCERS);
  }
}
