// The gradients of r, w, k, a and b for heads of 128 and 256 channels, whose S and dS do not both fit one block.
//
// The sweeps have left U and X in memory. Given those, every entry of the state is independent. A block owns 64 keys,
// and a warp 16 of them by 128 values, as rows of Sᵀ and dSᵀ. Between two checkpoints it first replays the state,
//
//   S'ᵀ = diag(P) (Sᵀ + Bᵀ U + Kᵀ V)
//
// and then takes the chunks from the last to the first, for the gradients (tile/gradients.cuh) and
//
//   Gᵀ = diag(P) dS'ᵀ        dSᵀ = Gᵀ + Aᵀ X + Rᵀ dY
//
// with P applied as tile/steps.cuh says in a strong chunk. One visit's inputs are fetched during the visit before.
// Of 256 values a second group of four warps has half. It finds dM, and leaves its sums to the first, which finishes.
#include "tile/formats.cuh"
#include "tile/gradients.cuh"
#include "tile/state.cuh"
#include "common/visits.cuh"

constexpr int WARPS = 4, GROUP_THREADS = 32 * WARPS, KEYS = 16 * WARPS;
constexpr int VALUES = 128, BLOCKS = VALUES / 16, GROUPS = N / VALUES;
constexpr int WINDOW = CHECKPOINT_TOKENS / CHUNK;
static_assert(THREADS == GROUPS * GROUP_THREADS && GROUPS <= 2, "one group, or two");

struct Values {
  Tile<VALUES> u, v, x, dy;

  DEVICE ValueTiles<VALUES> tiles() { return {u, v, x, dy}; }
};

struct Stage {
  KeyTiles<KEYS> keys;
  Tile<KEYS> w;
  Values values[GROUPS];
};

// A warp's part of Sᵀ, and of dSᵀ.
struct Columns {
  Fragment block[BLOCKS];
};

using ColumnSums = Accumulator[BLOCKS];

// Sᵀ before each chunk of a window but the last. Where shared memory has no room for the whole block's, each thread has
// its own in local memory, which spills as far as the GPU's.
struct KeptStates {
  static constexpr int OWNERS = KEPT_IN_SHARED ? THREADS : 1;
  Fragment blocks[WINDOW - 1][BLOCKS][OWNERS];

  DEVICE void store(int place, const Columns& S) {
    UNROLL
    for (int j = 0; j < BLOCKS; j++) blocks[place][j][u32(thread_index()) % OWNERS] = S.block[j];
  }

  DEVICE Columns load(int place) const {
    Columns S;
    UNROLL
    for (int j = 0; j < BLOCKS; j++) S.block[j] = blocks[place][j][u32(thread_index()) % OWNERS];
    return S;
  }
};

struct Shared {
  Stage stages[2];
  MatrixGradients dM;
#if KEPT_IN_SHARED
  KeptStates kept;
#endif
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

// Adds the second group's sums to those of the first, through the value tiles once both have done with them.
DEVICE void join_groups(KeyGradients<KEYS>& gradients, Stage& stage, int group) {
  constexpr int SUMS = 5;
  Accumulator* sums[SUMS] = {&gradients.dR, &gradients.dK, &gradients.dA, &gradients.dB, &gradients.GS};
  auto* room = reinterpret_cast<float (*)[4 * GROUP_THREADS]>(stage.values);
  auto half = [&](int i) -> auto& { return vector_at<4>(room[i] + thread_index() % GROUP_THREADS * 4); };
  if (group > 0) {
    UNROLL
    for (int i = 0; i < 8 * SUMS; i++) half(i / 4).x[i % 4] = sums[i / 8]->x[i % 8];
  }
  sync_block();
  if (group > 0) return;
  UNROLL
  for (int i = 0; i < 8 * SUMS; i++) sums[i / 8]->x[i % 8] += half(i / 4).x[i % 4];
}

struct Keys {
  const Call& call;
  const Piece& piece;
  int warp, group;
  int first_key, first_channel, first_value;  // of the block, and of this warp

  DEVICE void fetch(Stage& stage, const Visit<WINDOW>& visit) const {
    if (visit.done()) return;
    Tokens tokens = piece.chunk<CHUNK>(call, visit.chunk);
    Values& values = stage.values[group];
    values.u.fetch<GROUP_THREADS>(static_cast<const bf16*>(call.u) + first_value, tokens);
    values.v.fetch<GROUP_THREADS>(call.v + first_value, tokens);
    if (!visit.replays) {
      values.x.fetch<GROUP_THREADS>(static_cast<const bf16*>(call.x) + first_value, tokens);
      values.dy.fetch<GROUP_THREADS>(call.dy + first_value, tokens);
    }
    if (group == 0) {
      if (thread_index() == 0) stage.keys.tokens = tokens;
      if (!call.wide_w) stage.w.fetch<GROUP_THREADS>(call.w + first_key, tokens);
      stage.keys.k.fetch<GROUP_THREADS>(call.k + first_key, tokens);
      stage.keys.b.fetch<GROUP_THREADS>(call.b + first_key, tokens);
      if (!visit.replays) {
        stage.keys.r.fetch<GROUP_THREADS>(call.r + first_key, tokens);
        stage.keys.a.fetch<GROUP_THREADS>(call.a + first_key, tokens);
      }
    }
    commit_copies();
  }

  DEVICE void drain(Stage& stage, const Tokens& tokens) const {
    if (group == 0) drain_key_gradients<GROUP_THREADS>(call, tokens, stage.keys, stage.w, first_key);
  }

  // Where an entry of this warp's block lies in a state.
  DEVICE int offset(int block, int entry) const {
    return state_offset(first_value + 16 * block + column_of(entry), first_channel + row_of(entry));
  }

  DEVICE Accumulator load(const float* state, int block) const {
    return entrywise([&](int e) { return state ? state[offset(block, e)] : 0; });
  }

  // Sᵀ before the window that `visit` opens, as yet with each block the wrong way round.
  DEVICE Columns recall(const Visit<WINDOW>& visit) const {
    Columns S = {};
    int t = visit.chunk * CHUNK;
    if (visit.done() || !piece.has_checkpoint(t)) return S;
    bf16* checkpoint = piece.checkpoint<bf16>(call, t);
    UNROLL
    for (int j = 0; j < BLOCKS; j++)
      S.block[j] = checkpoint_block(checkpoint, first_value / 16 + j, first_channel / 16);
    return S;
  }

  DEVICE void open_window(Columns& S, const Visit<WINDOW>& visit) const {
    if (piece.has_checkpoint(visit.chunk * CHUNK)) {
      UNROLL
      for (int j = 0; j < BLOCKS; j++) S.block[j] = transpose(S.block[j]);
      return;
    }
    UNROLL
    for (int j = 0; j < BLOCKS; j++) S.block[j] = pack(load(piece.sequence_start(call, false), j));
  }

  // The state passes through bf16 here, but at most three times from a checkpoint.
  DEVICE void replay(Stage& stage, const Tokens& tokens, Columns& S) const {
    Scaled chunk(call, tokens, stage, warp, first_channel);
    Values& values = stage.values[group];
    UNROLL
    for (int first = 0; first < BLOCKS; first += BATCH) {
      Accumulator sums[BATCH];
      UNROLL
      for (int j = 0; j < BATCH; j++) sums[j] = unpack(S.block[first + j]);
      if (chunk.strong) chunk.decay(sums);
      add_outer_products(sums, chunk.operands.B, values.u, chunk.operands.K, values.v, first);
      if (!chunk.strong) chunk.decay(sums);
      UNROLL
      for (int j = 0; j < BATCH; j++) S.block[first + j] = pack(sums[j]);
    }
  }

  DEVICE void find_matrix_gradients(Stage& stage, MatrixGradients& dM) const {
    MatrixGradientSums<WARPS> sums = {warp};
    UNROLL
    for (int first = 0; first < N / 16; first += BATCH)
      sums.start(stage.values[first / BLOCKS].tiles(), first % BLOCKS);
    sums.finish();
    sums.store(dM);
  }

  // Calls `S_is_free` as soon as it has done with S, so that the next one can be on its way. A strong chunk first
  // needs those registers.
  template <class F>
  DEVICE void step(Stage& stage, const Tokens& tokens, Columns& S, ColumnSums& dS, MatrixGradients& dM,
                   F S_is_free) const {
    if (group == GROUPS - 1) find_matrix_gradients(stage, dM);
    Scaled chunk(call, tokens, stage, warp, first_channel);
    KeyGradients<KEYS> gradients = {call, tokens, stage.keys, stage.w, warp, first_channel};
    Values& values = stage.values[group];
    if (!chunk.strong) chunk.decay(dS);
    UNROLL
    for (int first = 0; first < BLOCKS; first += BATCH) {
      Fragment G[BATCH];
      UNROLL
      for (int j = 0; j < BATCH; j++) G[j] = pack(dS[first + j]);
      gradients.start_state_terms(batch(S.block, first), G, values.tiles(), first);
      gradients.finish_terms();
    }
    if (chunk.strong) chunk.decay(dS);
    if (!chunk.strong || group > 0) S_is_free();
    add_outer_products(dS, chunk.operands.A, values.x, chunk.operands.R, values.dy);
    sync_block();
    if (GROUPS > 1) join_groups(gradients, stage, group);
    if (group > 0) return;
    // A warp with a strong chunk must take part, as the other three may have mild ones.
    if (chunk.strong) chunk.operands = {};
    Accumulator across = gradients.start_matrix_terms(chunk.operands, dM);
    gradients.finish_terms();
    if (chunk.strong) {
      gradients.finish_strong(dM);
      return S_is_free();
    }
    gradients.finish_mild(chunk.operands, chunk.decays, products_by_channel(chunk.decays), across);
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) tile_keys(const Call call) {
  Piece piece = locate(call, claim_work(call), N / KEYS, true);
  if (!piece.runs(call)) return piece.blank_key_gradients(call);
  Shared& memory = shared<Shared>();
  int warp = warp_index() % WARPS, group = GROUPS > 1 ? warp_index() / WARPS : 0;
  Keys keys = {call, piece, warp, group, piece.slice * KEYS, piece.slice * KEYS + 16 * warp, group * VALUES};
  Visit<WINDOW> visit(ceil_div(piece.length, CHUNK));
  keys.fetch(memory.stages[0], visit);

  ColumnSums dS;
  const float* start = piece.start(call, true, N / KEYS * GROUPS * WARPS);
  UNROLL
  for (int j = 0; j < BLOCKS; j++) dS[j] = keys.load(start, j);

#if KEPT_IN_SHARED
  KeptStates& kept = memory.kept;
#else
  KeptStates kept;
#endif
  Columns S = keys.recall(visit);
  Tokens tokens;
  bool has_gradients = false;  // whether the visit before has left some in its stage
  ROLLED
  for (int parity = 0;; visit = visit.next(), parity ^= 1) {
    Stage &stage = memory.stages[parity], &other = memory.stages[parity ^ 1];
    if (!visit.done() && visit.opens_window()) keys.open_window(S, visit);
    await_copies<0>();
    stage.values[group].v.round_to_bf16<GROUP_THREADS>();
    if (RESULT_IS_F16) stage.values[group].dy.round_to_bf16<GROUP_THREADS>();
    publish();
    sync_block();
    if (has_gradients) keys.drain(other, tokens);
    if (visit.done()) break;
    tokens = stage.keys.tokens;
    keys.fetch(other, visit.next());

    int place = visit.place();
    has_gradients = !visit.replays;
    if (visit.replays) {
      kept.store(place, S);
      keys.replay(stage, tokens, S);
    } else {
      auto take_next = [&] { S = place == 0 ? keys.recall(visit.next()) : kept.load(place - 1); };
      keys.step(stage, tokens, S, dS, memory.dM, take_next);
    }
  }
  if (float* end = piece.relayed(call)) {
    UNROLL
    for (int i = 0; i < 8 * BLOCKS; i++) end[keys.offset(i / 8, i % 8)] = dS[i / 8].x[i % 8];
  }
  piece.release_next_leg(call);
}
