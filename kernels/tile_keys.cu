// The gradients of r, w, k, a and b for heads of 128 and 256 channels, whose S and dS do not both fit one block.
//
// The sweeps have left U and X in memory. Given those, the columns of the state are independent, so a block owns 64 of
// them and a warp 16, as rows of Sᵀ and dSᵀ. Between two checkpoints it first replays the state,
//
//   S'ᵀ = diag(P) (Sᵀ + Bᵀ U + Kᵀ V)
//
// and then takes the chunks from the last to the first, for the gradients (tile_gradients.cuh) and
//
//   Gᵀ = diag(P) dS'ᵀ        dSᵀ = Gᵀ + Aᵀ X + Rᵀ dY
//
// with P applied as tile_steps.cuh says in a strong chunk. One visit's inputs are fetched during the visit before.
#include "tile_gradients.cuh"
#include "visits.cuh"

constexpr int KEYS = 16 * WARPS, BLOCKS = N / 16;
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
  ChunkDecays decays;
  RunningProducts products;
  bool strong;
  KeyOperands operands;
  Accumulator P;  // the same along each row

  DEVICE Scaled(const Call& call, const Tokens& tokens, Stage& stage, int first_channel)
      : decays(call, tokens, stage.w[warp_index()], first_channel),
        products(products_by_channel(decays)),
        strong(ballot(decays.strong())) {
    if (strong) {
      MatrixColumns unused = {};
      sync_warp();
      ROLLED
      for (int i = 0; i < 16; i++) scale_strong_channel(call, tokens, first_channel + i, stage.keys, unused);
      sync_warp();
      operands = load_operands(stage.keys, warp_index());
      P = entrywise([&](int e) { return stage.keys.P[first_channel % KEYS + row_of(e)]; });
      return;
    }
    KeyOperands raw = load_operands(stage.keys, warp_index());
    operands = {scaled(raw.R, products.through), scaled(raw.K, products.inverse), scaled(raw.A, products.before),
                scaled(raw.B, products.inverse)};
    float last[2] = {shuffle(products.through.x[5], lane_index() | 3), shuffle(products.through.x[7], lane_index() | 3)};
    P = entrywise([&](int e) { return last[e / 2 % 2]; });
  }

  DEVICE Accumulator P_if(bool wanted) const {
    return entrywise([&](int e) { return wanted ? P.x[e] : 1; });
  }
};

struct Keys {
  const Call& call;
  const Piece& piece;
  int first_key, first_channel;  // of the block, and of this warp

  DEVICE void fetch(Stage& stage, const Visit<WINDOW>& visit) const {
    if (visit.done()) return;
    Tokens tokens = piece.chunk<CHUNK>(call, visit.chunk);
    if (!call.wide_w) stage.w.fetch(call.w + first_key, tokens);
    stage.keys.k.fetch(call.k + first_key, tokens);
    stage.keys.b.fetch(call.b + first_key, tokens);
    stage.u.fetch(static_cast<const bf16*>(call.u), tokens);
    stage.v.fetch(call.v, tokens);
    if (!visit.replays) {
      stage.keys.r.fetch(call.r + first_key, tokens);
      stage.keys.a.fetch(call.a + first_key, tokens);
      stage.x.fetch(static_cast<const bf16*>(call.x), tokens);
      stage.dy.fetch(call.dy, tokens);
    }
    commit_copies();
  }

  // The state passes through bf16 here, but at most three times from a checkpoint.
  DEVICE void replay(Stage& stage, const Tokens& tokens, const Fragment* before, Fragment* after) const {
    Scaled chunk(call, tokens, stage, first_channel);
    Accumulator first = chunk.P_if(chunk.strong), last = chunk.P_if(!chunk.strong);
    UNROLL_BY(4)
    for (int j = 0; j < BLOCKS; j++) {
      Accumulator S = unpack(before[j]) * first;
      add_product(S, chunk.operands.B, stage.u[j].transposed());
      add_product(S, chunk.operands.K, stage.v[j].transposed());
      after[j] = pack(S * last);
    }
  }

  DEVICE void step(Stage& stage, const Tokens& tokens, const Fragment* S, StateRows& dS, MatrixGradients& dM) const {
    ValueTiles values = {stage.u, stage.v, stage.x, stage.dy};
    dM.compute(values);
    Scaled chunk(call, tokens, stage, first_channel);
    KeyGradients<KEYS> gradients = {call, tokens, stage.keys, stage.w, first_channel};
    Accumulator first = chunk.P_if(!chunk.strong);
    UNROLL
    for (int j = 0; j < BLOCKS; j++) {
      gradients.add_state_terms(S[j], pack(dS.block[j] * first), values, j);
      dS.block[j] = dS.block[j] * chunk.P;
      add_product(dS.block[j], chunk.operands.A, stage.x[j].transposed());
      add_product(dS.block[j], chunk.operands.R, stage.dy[j].transposed());
    }
    sync_block();
    if (chunk.strong) return gradients.finish_strong(dM);
    gradients.finish_mild(chunk.operands, chunk.decays, chunk.products, dM);
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) tile_keys(const Call call) {
  Piece piece = locate(call, N / KEYS);
  if (!piece.runs(call)) return piece.blank_key_gradients(call);
  Shared& memory = shared<Shared>();
  Keys keys = {call, piece, piece.slice * KEYS, piece.slice * KEYS + 16 * warp_index()};
  Visit<WINDOW> visit(ceil_div(piece.length, CHUNK));
  keys.fetch(memory.stages[0], visit);

  StateRows dS;
  const float* dfinal = piece.start(call, true);
  dS.fill([&](int key, int value) { return dfinal ? dfinal[value * N + keys.first_channel + key] : 0; });

  Fragment S[WINDOW][BLOCKS];  // too large for registers: it lives in local memory
  ROLLED
  for (int parity = 0; !visit.done(); visit = visit.next(), parity ^= 1) {
    Stage& stage = memory.stages[parity];
    if (visit.opens_window()) {
      UNROLL_BY(4)
      for (int j = 0; j < BLOCKS; j++) {
        S[0][j] = transpose(recall_state(call, piece, visit.chunk * CHUNK, j, keys.first_channel / 16));
      }
    }
    await_copies<0>();
    stage.v.round_to_bf16(), stage.dy.round_to_bf16();
    sync_block();
    keys.fetch(memory.stages[parity ^ 1], visit.next());

    Tokens tokens = piece.chunk<CHUNK>(call, visit.chunk);
    if (visit.replays) {
      keys.replay(stage, tokens, S[visit.place()], S[visit.place() + 1]);
    } else {
      keys.step(stage, tokens, S[visit.place()], dS, memory.dM);
      sync_block();
      drain_key_gradients(call, tokens, stage.keys, stage.w, keys.first_key);
    }
  }
}
