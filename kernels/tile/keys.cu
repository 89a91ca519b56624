// The gradients of r, w, k, a and b for heads of 128 and 256 channels, whose S and dS do not both fit one block.
//
// The sweeps have left U and X in memory. Given those, the columns of the state are independent, so a block owns 64 of
// them and a warp 16, as rows of Sᵀ and dSᵀ. Between two checkpoints it first replays the state,
//
//   S'ᵀ = diag(P) (Sᵀ + Bᵀ U + Kᵀ V)
//
// and then takes the chunks from the last to the first, for the gradients (tile/gradients.cuh) and
//
//   Gᵀ = diag(P) dS'ᵀ        dSᵀ = Gᵀ + Aᵀ X + Rᵀ dY
//
// with P applied as tile/steps.cuh says in a strong chunk. One visit's inputs are fetched during the visit before.
#include "tile/formats.cuh"
#include "tile/gradients.cuh"
#include "tile/state.cuh"
#include "common/visits.cuh"

constexpr int WARPS = THREADS / 32, KEYS = 16 * WARPS, BLOCKS = N / 16;
constexpr int WINDOW = CHECKPOINT_TOKENS / CHUNK;

struct Stage {
  KeyTiles<KEYS> keys;
  Tile<KEYS> w;
  Tile<N> u, v, x, dy;
};

struct Shared {
  Stage stages[2];
  MatrixGradients dM;
};

// A chunk's operands for this warp's channels. Unlike the sweeps, it judges strength by those channels alone.
struct Scaled {
  bool strong;
  KeyOperands operands;
  Accumulator P;  // the same along each row

  DEVICE Scaled(const Call& call, const Tokens& tokens, Stage& stage, int warp, int first_channel) {
    ChunkDecays decays = read_decays(call, tokens, stage.w, warp, first_channel);
    strong = vote(decays.strong());
    if (rarely(strong)) {
      StrongBlock<KEYS> block(call, tokens, stage.keys, stage.w, warp, first_channel);
      Runs whole = whole_chunk(block.d);
      operands = block.operands(whole);
      P = last_column(whole.total(block.d));
      return;
    }
    RunningProducts products = products_by_channel(decays);
    operands = scaled(load_operands(stage.keys, warp), products);
    P = last_column(products.through);
  }

  template <int COUNT>
  DEVICE void decay(Accumulator (&rows)[COUNT]) const {
    UNROLL
    for (Accumulator& block : rows) block = block * P;
  }
};

struct Keys {
  const Call& call;
  const Piece& piece;
  int warp;
  int first_key, first_channel;  // of the block, and of this warp

  DEVICE void fetch(Stage& stage, const Visit<WINDOW>& visit) const {
    if (visit.done()) return;
    Tokens tokens = piece.chunk<CHUNK>(call, visit.chunk);
    if (!call.wide_w) stage.w.fetch<THREADS>(call.w + first_key, tokens);
    stage.keys.k.fetch<THREADS>(call.k + first_key, tokens);
    stage.keys.b.fetch<THREADS>(call.b + first_key, tokens);
    stage.u.fetch<THREADS>(static_cast<const bf16*>(call.u), tokens);
    stage.v.fetch<THREADS>(call.v, tokens);
    if (!visit.replays) {
      stage.keys.r.fetch<THREADS>(call.r + first_key, tokens);
      stage.keys.a.fetch<THREADS>(call.a + first_key, tokens);
      stage.x.fetch<THREADS>(static_cast<const bf16*>(call.x), tokens);
      stage.dy.fetch<THREADS>(call.dy, tokens);
    }
    commit_copies();
  }

  // Sᵀ before the window that `visit` opens, as yet with each block the wrong way round.
  DEVICE Snapshot recall(const Visit<WINDOW>& visit) const {
    Snapshot S = {};
    int t = visit.chunk * CHUNK;
    if (visit.done() || !piece.has_checkpoint(t)) return S;
    bf16* checkpoint = piece.checkpoint<bf16>(call, t);
    UNROLL
    for (int j = 0; j < BLOCKS; j++) S.block[j] = checkpoint_block(checkpoint, j, first_channel / 16);
    return S;
  }

  DEVICE void open_window(Snapshot& S, const Visit<WINDOW>& visit) const {
    if (piece.has_checkpoint(visit.chunk * CHUNK)) {
      UNROLL
      for (int j = 0; j < BLOCKS; j++) S.block[j] = transpose(S.block[j]);
      return;
    }
    const float* initial = piece.sequence_start(call, false);
    UNROLL
    for (int j = 0; j < BLOCKS; j++) {
      S.block[j] = pack(entrywise([&](int e) {
        return initial ? initial[state_offset(16 * j + column_of(e), first_channel + row_of(e))] : 0;
      }));
    }
  }

  // The state passes through bf16 here, but at most three times from a checkpoint.
  DEVICE void replay(Stage& stage, const Tokens& tokens, Snapshot& S) const {
    Scaled chunk(call, tokens, stage, warp, first_channel);
    UNROLL
    for (int first = 0; first < BLOCKS; first += BATCH) {
      Accumulator sums[BATCH];
      UNROLL
      for (int j = 0; j < BATCH; j++) sums[j] = unpack(S.block[first + j]);
      if (rarely(chunk.strong)) chunk.decay(sums);
      add_outer_products(sums, chunk.operands.B, stage.u, chunk.operands.K, stage.v, first);
      if (!rarely(chunk.strong)) chunk.decay(sums);
      UNROLL
      for (int j = 0; j < BATCH; j++) S.block[first + j] = pack(sums[j]);
    }
  }

  // Calls `S_is_free` as soon as it has done with S, so that the next one can be on its way. A strong chunk first
  // needs those registers.
  template <class F>
  DEVICE void step(Stage& stage, const Tokens& tokens, const Snapshot& S, StateRows& dS, MatrixGradients& dM,
                   F S_is_free) const {
    Scaled chunk(call, tokens, stage, warp, first_channel);
    KeyGradients<KEYS> gradients = {call, tokens, stage.keys, stage.w, warp, first_channel};
    MatrixGradientSums<WARPS> sums = {warp};
    if (!rarely(chunk.strong)) chunk.decay(dS.block);
    UNROLL
    for (int first = 0; first < BLOCKS; first += BATCH) {
      Fragment G[BATCH];
      UNROLL
      for (int j = 0; j < BATCH; j++) G[j] = pack(dS.block[first + j]);
      gradients.start_state_terms(batch(S.block, first), G, sums, [&](int j) {
        return ValueOperands{stage.u[first + j], stage.v[first + j], stage.x[first + j], stage.dy[first + j]};
      });
      gradients.finish_terms();
    }
    sums.store(dM);
    if (rarely(chunk.strong)) {
      chunk.decay(dS.block);
    } else {
      S_is_free();
    }
    add_outer_products(dS.block, chunk.operands.A, stage.x, chunk.operands.R, stage.dy);
    sync_block();
    // A warp with a strong chunk must take part, as the other three may have mild ones.
    if (rarely(chunk.strong)) chunk.operands = {};
    Accumulator across = gradients.start_matrix_terms(chunk.operands, dM);
    gradients.finish_terms();
    if (rarely(chunk.strong)) {
      gradients.finish_strong(dM);
      return S_is_free();
    }
    ChunkDecays decays = read_decays(call, tokens, stage.w, warp, first_channel);  // again, to spare registers
    gradients.finish_mild(chunk.operands, decays, products_by_channel(decays), across);
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) tile_keys(const Call call) {
  Piece piece = locate(call, claim_work(call), N / KEYS, true);
  if (!piece.runs(call)) return piece.blank_key_gradients(call);
  Shared& memory = shared<Shared>();
  int warp = warp_index();
  Keys keys = {call, piece, warp, piece.slice * KEYS, piece.slice * KEYS + 16 * warp};
  Visit<WINDOW> visit(ceil_div(piece.length, CHUNK));
  keys.fetch(memory.stages[0], visit);

  StateRows dS;
  dS.load_transposed(piece.start(call, true, BLOCKS), keys.first_channel);

  Snapshot S = keys.recall(visit), kept[WINDOW - 1];  // `kept` is too large for registers: it lives in local memory
  ROLLED
  for (int parity = 0; !visit.done(); visit = visit.next(), parity ^= 1) {
    Stage& stage = memory.stages[parity];
    if (visit.opens_window()) keys.open_window(S, visit);
    await_copies<0>();
    stage.v.round_to_bf16<THREADS>();
    stage.dy.round_to_bf16<THREADS>();
    publish();
    sync_block();
    keys.fetch(memory.stages[parity ^ 1], visit.next());

    Tokens tokens = piece.chunk<CHUNK>(call, visit.chunk);
    if (visit.replays) {
      kept[visit.place()] = S;
      keys.replay(stage, tokens, S);
    } else {
      keys.step(stage, tokens, S, dS, memory.dM,
                [&] { S = visit.place() == 0 ? keys.recall(visit.next()) : kept[visit.place() - 1]; });
      sync_block();
      drain_key_gradients<THREADS>(call, tokens, stage.keys, stage.w, keys.first_key);
    }
  }
  dS.store_transposed(piece.relayed(call), keys.first_channel);
  piece.release_next_leg(call);
}
