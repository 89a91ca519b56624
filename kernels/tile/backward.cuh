// The whole backward pass for heads of up to 64 channels: each input is read once and each gradient written once.
//
// A block takes a piece from its end to its start, in windows of the four chunks between two checkpoints. Three kinds
// of warp work at once, each on what the one before has left in shared memory:
//
//   producers   each fetches and prepares one chunk of a window, and later writes its gradients out (tile/prepare.cuh)
//   values      each replays 16 value rows of S from the checkpoint, then takes those of dS back through the chunks,
//               handing over S, G, U and X for each (tile/steps.cuh)
//   keys        each turns 16 key columns of those into dr, dw, dk, da and db (tile/gradients.cuh)
//
// How a chunk's operands are made and its results leave is up to the kernel's `Io`. tile/backward.cu has the plain one.
#pragma once
#include "common/ring.cuh"
#include "tile/gradients.cuh"
#include "tile/steps.cuh"

constexpr int WINDOW = CHECKPOINT_TOKENS / CHUNK, BLOCKS = N / 16;
static_assert(THREADS / 32 == WINDOW + 2 * BLOCKS && BLOCKS <= 4, "a warp for each chunk, 16 values and 16 keys");

struct Slot {
  KeyTiles<N> keys;
  Tile<N> w, dv;
#if GROUPED
  Tile<N> u, v, x, dy;  // in the pairs that `start_products` takes
#else
  Tile<N> v, dy;
#endif
  Matrices matrices;
};

struct Handover {
  Tile<N> S[BLOCKS], G[BLOCKS];  // [value, key]
#if !GROUPED
  Tile<N> u, x;  // here they take less room
#endif
  MatrixGradients dM;
};

// Whichever has u and x.
DEVICE auto& solved_in(Slot& slot, Handover& handover) {
#if GROUPED
  return slot;
#else
  return handover;
#endif
}

struct Rings {
  // Whole windows change hands, so that the producers run in step and share what the instruction cache fetches.
  Ring<Slot[WINDOW], WINDOWS, WINDOW, BLOCKS> windows;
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
        Tokens finished = tokens_of(round - WINDOWS, i);
        memory.windows.used.await(round - WINDOWS);
        producer.drain(slot, finished);
      }
      if (round >= rounds) return true;
      Tokens tokens = tokens_of(round, i);
      producer.make_operands(slot, tokens);
      if (!prepare_mild(call, tokens, slot.keys, slot.w, slot.matrices)) return false;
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

  // `strong` has a bit for each chunk.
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
    return kept;
  }

  DEVICE static void hand_over(Tile<N>& rows, const Snapshot& state) {
    UNROLL
    for (int j = 0; j < BLOCKS; j++) rows[j].store(state.block[j]);
  }

  // Returns the next round's checkpoint, which it asks for as soon as there are registers to spare.
  DEVICE Snapshot take_back(StateRows& dS, const StateRows& S, int round, int warp, u32 strong) const {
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
      hand_over(to.G[warp], step.snapshot);
      solved_in(slot, to).x[warp].transposed().store(step.solved);
      Io::leave_dv(slot.dv[warp].transposed(), step.output);
      publish();
      memory.handovers.filled.post(visit);
    }
    return next;
  }

  DEVICE void carry_values(int warp) const {
    Snapshot checkpoint = recall(0, warp);
    StateRows S, dS;
    dS.load(piece.start(call, true, BLOCKS), 16 * warp);
    ROLLED
    for (int round = 0; round < rounds; round++) {
      UNROLL
      for (int j = 0; j < BLOCKS; j++) S.block[j] = unpack(checkpoint.block[j]);
      if (!has_checkpoint(round)) S.load(piece.sequence_start(call, false), 16 * warp);
      memory.windows.filled.await(round);
      u32 strong = Format::MAY_BE_STRONG ? vote(memory.windows[round][lane_index() % WINDOW].keys.strong) : 0;
      // With no branch inside a window, its loads overlap its products. Smaller heads lack the registers for that.
      checkpoint = strong || N < 64 ? take_back(dS, S, round, warp, strong) : take_back(dS, S, round, warp, 0);
    }
    dS.store(piece.end(call, true), 16 * warp);
    piece.release_next_leg(call);
  }

  DEVICE void find_key_gradients(const Tokens& tokens, Slot& slot, Handover& from, int warp, bool strong) const {
    KeyGradients<N> gradients = {call, tokens, slot.keys, slot.w, warp, 16 * warp};
    MatrixGradientSums<BLOCKS> dM = {warp};
    auto& solved = solved_in(slot, from);
    Snapshot S, G;
    UNROLL
    for (int j = 0; j < BLOCKS; j++) {
      S.block[j] = from.S[j][warp].transposed().load();
      G.block[j] = from.G[j][warp].transposed().load();
    }
    gradients.start_state_terms(S.block, G.block, dM,
                                [&](int j) { return ValueOperands{solved.u[j], slot.v[j], solved.x[j], slot.dy[j]}; });
    KeyOperands operands = load_operands(slot.keys, warp);
    dM.store(from.dM);
    ChunkDecays decays = read_decays(call, tokens, slot.w, warp, 16 * warp);
    gradients.finish_terms();
    sync_group<BLOCKS>();
    if (strong) {
      fetch_again(call, tokens, slot.keys, warp);
      return gradients.finish_strong(from.dM);
    }
    Accumulator across = gradients.start_matrix_terms(operands, from.dM);
    RunningProducts P = products_by_channel(decays);
    gradients.finish_terms();
    gradients.finish_mild(operands, decays, P, across);
  }

  DEVICE static int place_in_window(u32 visit) { return WINDOW - 1 - visit % WINDOW; }

  DEVICE Slot& visited(u32 visit) const { return memory.windows[visit / WINDOW][place_in_window(visit)]; }

  DEVICE void finish_chunk(typename Io::KeyResults& results, const Tokens& tokens, u32 visit, int warp,
                           bool strong) const {
    find_key_gradients(tokens, visited(visit), memory.handovers[visit], warp, strong);
    memory.handovers.used.post(visit);
    results.take(visited(visit));
    if (place_in_window(visit) == 0) memory.windows.used.post(visit / WINDOW);
  }

  DEVICE void finish_keys(int warp) const {
    typename Io::KeyResults results(io, warp);
    Tokens tokens;
    auto more = [&](u32 visit) { return visit < rounds * WINDOW; };
    auto mild = [&](u32 visit) {
      tokens = tokens_of(visit / WINDOW, place_in_window(visit));
      results.expect(tokens);
      memory.handovers.filled.await(visit);
      if (Format::MAY_BE_STRONG && vote(visited(visit).keys.strong)) return false;
      finish_chunk(results, tokens, visit, warp, false);
      return true;
    };
    mostly_mild(0, 1, more, mild, [&](u32 visit) { finish_chunk(results, tokens, visit, warp, true); });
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
