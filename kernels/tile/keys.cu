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
constexpr bool ROOMY = N == 128;  // whether the registers hold more than dS and what one batch of products needs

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
  ChunkDecays decays;

  DEVICE Scaled(const Call& call, const Tokens& tokens, Stage& stage, int warp, int first_channel) {
    decays = read_decays(call, tokens, stage.w, warp, first_channel);
    strong = vote(decays.strong());
    if (strong) {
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

// Takes a snapshot a batch of blocks at a time. From local memory, each is loaded while the one before is used.
struct Batches {
  const Snapshot& S;
  Fragment loaded[2][BATCH];

  DEVICE explicit Batches(const Snapshot& S) : S(S) { load(0); }

  DEVICE void load(int first) {
    // Adds a zero that is known only now, or the compiler would load every batch at once.
    const Fragment* from = S.block + first + (ROOMY ? 0 : uniform(lane_index()));
    UNROLL
    for (int j = 0; j < BATCH; j++) loaded[first / BATCH % 2][j] = from[j];
  }

  // Calls f(blocks, the number of the first).
  template <class F>
  DEVICE void each(F f) {
    UNROLL
    for (int first = 0; first < BLOCKS; first += BATCH) {
      if (first + BATCH < BLOCKS) load(first + BATCH);
      f(loaded[first / BATCH % 2], first);
    }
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

  // Has that in the cache, where there are no registers to hold it.
  DEVICE void announce(const Visit<WINDOW>& visit) const {
    int t = visit.chunk * CHUNK;
    if (visit.done() || !piece.has_checkpoint(t)) return;
    UNROLL
    for (int j = 0; j < BLOCKS; j++)
      prefetch(&checkpoint_block(piece.checkpoint<bf16>(call, t), j, first_channel / 16));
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
  DEVICE void replay(Stage& stage, const Tokens& tokens, const Snapshot& S, Snapshot& next) const {
    Batches batches(S);
    Scaled chunk(call, tokens, stage, warp, first_channel);
    batches.each([&](const Fragment(&blocks)[BATCH], int first) {
      Accumulator sums[BATCH];
      UNROLL
      for (int j = 0; j < BATCH; j++) sums[j] = unpack(blocks[j]);
      if (chunk.strong) chunk.decay(sums);
      add_outer_products(sums, chunk.operands.B, stage.u, chunk.operands.K, stage.v, first);
      if (!chunk.strong) chunk.decay(sums);
      UNROLL
      for (int j = 0; j < BATCH; j++) next.block[first + j] = pack(sums[j]);
    });
  }

  // Calls `S_is_free` as soon as it has done with S, so that the next one can be on its way. A strong chunk first
  // needs those registers.
  template <class F>
  DEVICE void step(Stage& stage, const Tokens& tokens, const Snapshot& S, StateRows& dS, MatrixGradients& dM,
                   F S_is_free) const {
    Batches batches(S);
    Scaled chunk(call, tokens, stage, warp, first_channel);
    KeyGradients<KEYS> gradients = {call, tokens, stage.keys, stage.w, warp, first_channel};
    MatrixGradientSums<WARPS> sums = {warp};
    if (!chunk.strong) chunk.decay(dS.block);
    batches.each([&](const Fragment(&blocks)[BATCH], int first) {
      Fragment G[BATCH];
      UNROLL
      for (int j = 0; j < BATCH; j++) G[j] = pack(dS.block[first + j]);
      gradients.start_state_terms(blocks, G, sums, [&](int j) {
        return ValueOperands{stage.u[first + j], stage.v[first + j], stage.x[first + j], stage.dy[first + j]};
      });
      gradients.finish_terms();
    });
    sums.store(dM);
    if (chunk.strong) {
      chunk.decay(dS.block);
    } else {
      S_is_free();
    }
    add_outer_products(dS.block, chunk.operands.A, stage.x, chunk.operands.R, stage.dy);
    sync_block();
    // A warp with a strong chunk must take part, as the other three may have mild ones.
    if (chunk.strong) chunk.operands = {};
    Accumulator across = gradients.start_matrix_terms(chunk.operands, dM);
    gradients.finish_terms();
    if (chunk.strong) {
      gradients.finish_strong(dM);
      return S_is_free();
    }
    ChunkDecays decays = ROOMY ? chunk.decays : read_decays(call, tokens, stage.w, warp, first_channel);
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

  // The state before each chunk of a window lives in local memory. Given room, the one in use is S, in registers.
  Snapshot kept[WINDOW], S = ROOMY ? keys.recall(visit) : Snapshot{};
  ROLLED
  for (int parity = 0; !visit.done(); visit = visit.next(), parity ^= 1) {
    Stage& stage = memory.stages[parity];
    if (visit.opens_window()) {
      if (!ROOMY) S = keys.recall(visit);
      keys.open_window(S, visit);
      if (!ROOMY) kept[0] = S;
    }
    await_copies<0>();
    stage.v.round_to_bf16<THREADS>();
    stage.dy.round_to_bf16<THREADS>();
    publish();
    sync_block();
    keys.fetch(memory.stages[parity ^ 1], visit.next());

    Tokens tokens = piece.chunk<CHUNK>(call, visit.chunk);
    int place = visit.place();
    if (visit.replays) {
      if (ROOMY) kept[place] = S;
      keys.replay(stage, tokens, ROOMY ? S : kept[place], ROOMY ? S : kept[place + 1]);
    } else {
      if (!ROOMY && place == 0) keys.announce(visit.next());
      keys.step(stage, tokens, ROOMY ? S : kept[place], dS, memory.dM, [&] {
        if (ROOMY) S = place == 0 ? keys.recall(visit.next()) : kept[place - 1];
      });
      sync_block();
      drain_key_gradients<THREADS>(call, tokens, stage.keys, stage.w, keys.first_key);
    }
  }
  dS.store_transposed(piece.relayed(call), keys.first_channel);
  piece.release_next_leg(call);
}
