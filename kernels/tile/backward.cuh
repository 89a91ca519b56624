// The whole backward pass for heads of up to 64 channels: each input is read once and each gradient written once.
//
// A block takes a piece from its end to its start, in windows of the four chunks between two checkpoints. Three kinds
// of warp work at once, each on what the one before has left in shared memory:
//
//   producers   each fetches and prepares one chunk of a window, and later writes its gradients out (tile/prepare.cuh)
//   values      each replays 16 value rows of S from the checkpoint, then takes those of dS back through the chunks,
//               handing over S, G, U and X for each (tile/steps.cuh); together they find its dM
//   keys        each turns 16 key columns of those into dr, dw, dk, da and db (tile/gradients.cuh)
//
// How a chunk's operands are made and its results leave is up to the kernel's `Io`. tile/backward.cu has the plain one.
#pragma once
#include "common/ring.cuh"
#include "tile/gradients.cuh"
#include "tile/steps.cuh"

constexpr int WINDOW = CHECKPOINT_TOKENS / CHUNK, BLOCKS = N / 16;
static_assert(THREADS / 32 == WINDOW + 2 * BLOCKS && BLOCKS <= 4, "a warp for each chunk, 16 values and 16 keys");

constexpr int VALUES_GROUP = 3;

struct Slot {
  KeyTiles<N> keys;
  Tile<N> w, dv;
#if GROUPED
  Tile<N> u, v, x, dy;  // in the pairs that `start_products` takes
#else
  Tile<N> v, dy;
#endif

  union {
    Matrices matrices;
    MatrixGradients dM;  // once the warps of the values have done with those
  };
};

struct Handover {
  Tile<N> S[BLOCKS], G[BLOCKS];  // [value, key]
#if !GROUPED
  Tile<N> u, x;  // here they take less room
#endif
};

// Whichever has u and x.
DEVICE auto& solved_in(Slot& slot, Handover& handover) {
#if GROUPED
  return slot;
#else
  return handover;
#endif
}

DEVICE ValueTiles<N> value_tiles(Slot& slot, Handover& handover) {
  return {solved_in(slot, handover).u, slot.v, solved_in(slot, handover).x, slot.dy};
}

struct Rings {
  // Whole windows change hands, so that the producers run in step and share what the instruction cache fetches.
  Ring<Slot[WINDOW], WINDOWS, WINDOW, 2 * BLOCKS> windows;
  Ring<Handover, HANDOVERS, BLOCKS, BLOCKS> handovers;
};

// A warp's rows of the state before each chunk of a window, and of each chunk's U.
struct Replay {
  Snapshot S[WINDOW];
  Fragment U[WINDOW];
};

// Rounds count the windows, and visits the chunks, from the piece's end.
template <class Io>
struct Backward {
  const Call& call;
  const Piece& piece;
  const Io& io;
  Rings& memory;
  int rounds;

  DEVICE int first_token(int round) const { return (rounds - 1 - round) * CHECKPOINT_TOKENS; }

  DEVICE Tokens tokens_of(int round, int i) const {
    return piece.chunk<CHUNK>(call, (rounds - 1 - round) * WINDOW + i);
  }

  DEVICE void produce(int i) const {
    typename Io::Producer producer(io);
    auto more = [&](int round) { return round < rounds + WINDOWS; };
    auto mild = [&](int round) {
      Slot& slot = memory.windows[round][i];
      if (round >= WINDOWS) {
        Tokens finished = slot.keys.tokens;
        memory.windows.used.await(round - WINDOWS);
        producer.drain(slot, finished);
      }
      if (round >= rounds) return true;
      Tokens tokens = tokens_of(round, i);
      sync_warp();
      if (lane_index() == 0) slot.keys.tokens = tokens;
      producer.make_operands(slot, tokens);
      if (!prepare_mild(call, tokens, slot.keys, slot.w, slot.matrices, [](int) {})) return false;
      memory.windows.filled.post(round);
      return true;
    };
    mostly_mild(0, 1, more, mild, [&](int round) {
      Slot& slot = memory.windows[round][i];
      prepare_strong(call, tokens_of(round, i), slot.keys, slot.w, slot.matrices);
      memory.windows.filled.post(round);
    });
    producer.finish();
  }

  DEVICE bool has_checkpoint(int round) const { return round < rounds && piece.has_checkpoint(first_token(round)); }

  DEVICE Snapshot recall(int round, int warp) const {
    Snapshot S = {};
    if (!has_checkpoint(round)) return S;
    bf16* checkpoint = piece.checkpoint<bf16>(call, first_token(round));
    UNROLL
    for (int j = 0; j < BLOCKS; j++) S.block[j] = checkpoint_block(checkpoint, warp, j);
    return S;
  }

  // A bit for each chunk of a window.
  DEVICE u32 strong_chunks(int round) const {
    return Format::MAY_BE_STRONG ? vote(memory.windows[round][lane_index() % WINDOW].keys.strong) : 0;
  }

  DEVICE Replay replay(StateRows S, int round, int warp, u32 strong) const {
    Replay kept;
    UNROLL
    for (int i = 0; i < WINDOW; i++) {
      Slot& slot = memory.windows[round][i];
      Fragment V = slot.v[warp].transposed().load();
      Step step = read_state<false>(S, V, slot.keys, slot.matrices);
      kept.S[i] = step.snapshot;
      kept.U[i] = step.solved;
#if GROUPED
      slot.u[warp].transposed().store(step.solved);
#endif
      if (i < WINDOW - 1) update_state(S, V, step.solved, slot.keys, strong >> i & 1);
    }
    publish();  // u, for dM
    return kept;
  }

  DEVICE static void hand_over(Tile<N>& rows, const Snapshot& state) {
    UNROLL
    for (int j = 0; j < BLOCKS; j++) rows[j].store(state.block[j]);
  }

  // Returns the next round's checkpoint, which it asks for as soon as there are registers to spare.
  DEVICE Snapshot take_back(StateRows& dS, const StateRows& S, int round, int warp) const {
    u32 strong = strong_chunks(round);
    Replay kept = replay(S, round, warp, strong);
    Snapshot next;
    UNROLL
    for (int i = WINDOW - 1; i >= 0; i--) {
      int visit = round * WINDOW + WINDOW - 1 - i;
      Slot& slot = memory.windows[round][i];
      Handover& to = memory.handovers[visit];
      if (visit >= HANDOVERS) memory.handovers.used.await(visit - HANDOVERS);
      hand_over(to.S[warp], kept.S[i]);
      if (!GROUPED) solved_in(slot, to).u[warp].transposed().store(kept.U[i]);
      if (i == 1) next = recall(round + 1, warp);
      Step step = adjoint_step<true>(dS, slot.dy[warp].transposed().load(), slot.keys, slot.matrices, strong >> i & 1);
      if (!ASYNC) hand_over(to.G[warp], step.snapshot);
      solved_in(slot, to).x[warp].transposed().store(step.solved);
      Io::ValueResults::leave_dv(slot.dv[warp].transposed(), step.output);
      sync_group<BLOCKS, VALUES_GROUP>();
      MatrixGradientSums<BLOCKS> dM = {uniform(warp)};  // afresh, or its addresses would hold registers throughout
      dM.start(value_tiles(slot, to));
      if (ASYNC) hand_over(to.G[warp], step.snapshot);  // while those products run
      dM.finish();
      dM.store(slot.dM);
      memory.handovers.filled.post(visit);
    }
    return next;
  }

  DEVICE void carry_values(int warp) const {
    typename Io::ValueResults results(io, warp);
    Snapshot checkpoint = recall(0, warp);
    StateRows S, dS;
    dS.load(piece.start(call, true, BLOCKS), 16 * warp);
    ROLLED
    for (int round = 0; round < rounds; round++) {
      UNROLL
      for (int j = 0; j < BLOCKS; j++) S.block[j] = unpack(checkpoint.block[j]);
      if (!has_checkpoint(round)) S.load(piece.sequence_start(call, false), 16 * warp);
      memory.windows.filled.await(round);
      checkpoint = take_back(dS, S, round, warp);
      results.take(memory.windows[round]);
      memory.windows.used.post(round);
    }
    dS.store(piece.end(call, true), 16 * warp);
    piece.release_next_leg(call);
    results.finish();
  }

  DEVICE static int place_in_window(u32 visit) { return WINDOW - 1 - visit % WINDOW; }

  DEVICE Slot& visited(u32 visit) const { return memory.windows[visit / WINDOW][place_in_window(visit)]; }

  DEVICE void find_key_gradients(u32 visit, int warp, bool strong) const {
    Slot& slot = visited(visit);
    Handover& from = memory.handovers[visit];
    const Tokens& tokens = slot.keys.tokens;
    float w[8];
    read_w<1>(w, call, tokens, slot.w, warp, 16 * warp);
    Snapshot S, G;
    UNROLL
    for (int j = 0; j < BLOCKS; j++) {
      S.block[j] = from.S[j][warp].transposed().load();
      G.block[j] = from.G[j][warp].transposed().load();
    }
    ChunkDecays decays;
    decays_of<1>(&decays, call, tokens, w);
    KeyGradients<N> gradients = {call, tokens, slot.keys, slot.w, warp, 16 * warp};
    gradients.start_state_terms(S.block, G.block, value_tiles(slot, from));
    memory.handovers.used.post(visit);  // products that are still running read only the slot
    KeyOperands operands = load_operands(slot.keys, warp);
    gradients.finish_terms();
    if (strong) {
      fetch_again(call, tokens, slot.keys, warp);
      return gradients.finish_strong(slot.dM);
    }
    Accumulator across = gradients.start_matrix_terms(operands, slot.dM);
    RunningProducts P = products_by_channel(decays);
    gradients.finish_terms();
    gradients.finish_mild(operands, decays, P, across);
  }

  DEVICE void finish_chunk(typename Io::KeyResults& results, u32 visit, int warp, bool strong) const {
    find_key_gradients(visit, warp, strong);
    results.take(visited(visit));
    if (place_in_window(visit) == 0) memory.windows.used.post(visit / WINDOW);
  }

  DEVICE void finish_keys(int warp) const {
    typename Io::KeyResults results(io, warp);
    u32 strong = 0;
    auto more = [&](u32 visit) { return visit < rounds * WINDOW; };
    auto mild = [&](u32 visit) {
      results.expect(first_token(visit / WINDOW) + place_in_window(visit) * CHUNK);
      memory.handovers.filled.await(visit);
      if (visit % WINDOW == 0) strong = strong_chunks(visit / WINDOW);
      if (strong >> place_in_window(visit) & 1) return false;
      finish_chunk(results, visit, warp, false);
      return true;
    };
    mostly_mild(0, 1, more, mild, [&](u32 visit) { finish_chunk(results, visit, warp, true); });
    results.finish();
  }
};

template <class Io, class Arguments>
DEVICE void backward(const Arguments& call) {
  Piece piece = locate(call, claim_work(call), 1, true);
  if (!piece.runs(call)) return Io::blank(call, piece);
  auto& memory = shared<typename Io::Shared>();
  Io io(call, piece, memory);
  memory.windows.open();
  memory.handovers.open();
  Backward<Io> backward = {call, piece, io, memory, ceil_div(piece.length, CHECKPOINT_TOKENS)};
  int warp = warp_index();
  if (warp < WINDOW) return backward.produce(warp);
  if (warp >= WINDOW + BLOCKS) return backward.finish_keys(warp - WINDOW - BLOCKS);
  backward.carry_values(warp - WINDOW);
}
