// Carries value rows of the state through a sequence, token by token in float32 (scan/lines.cuh has the equations).
//
//   forward             S from the first token on: writes y, the final state, and what the backward pass keeps
//   HISTORY             the same, writing only the state after every so many tokens
//   SERVING             the same from a pool, writing y and states in that pool
//   ADJOINT             dS from the last token back: writes dv, x and the initial state's gradient
//   either, as SUMMARY  2N rows from [0; I], the lower N fed nothing: writes only where they end, [Z; M]
//
// Rows are independent: each team of consumers owns a few, and the producers move tokens in and out (scan/staging.cuh).
#include "common/pool.cuh"
#include "scan/staging.cuh"

static_assert(THREADS == 2 * WARPGROUP, "producers and consumers");
constexpr bool WITH_R = !HISTORY && (!SUMMARY || ADJOINT), WITH_K = !SUMMARY || !ADJOINT;

struct Stage {
  alignas(16) float r[CHUNK][PADDED], d[CHUNK][PADDED], k[CHUNK][PADDED], a[CHUNK][PADDED], b[CHUNK][PADDED];
  float input[CHUNK][OWNED];  // v or dy
#if !SUMMARY
  float solved[CHUNK][OWNED];  // u or x
  // y or dv, in the team members' parts: nothing waits for their sum, so it is cheaper to add them on the way out.
  float output[TEAM][CHUNK * OWNED + 16];
#endif
};

using Shared = Stages<Stage>;

#if ADJOINT
using Value = Result;

DEVICE const Value* values_of(const Call& call) { return call.dy; }
#else
using Value = Element;

DEVICE const Value* values_of(const Call& call) { return call.v; }
#endif

struct Inputs {
  Incoming<Element, PADDED> r, k, a, b;
  IncomingDecay<PADDED> w;
  Incoming<Value, OWNED> input;

  DEVICE void fetch(const Call& call, const Tokens& tokens, const Value* values, int first_value) {
    if (is_whole(tokens)) {
      load<true>(call, tokens, values, first_value);
    } else {
      load<false>(call, tokens, values, first_value);
    }
  }

  template <bool WHOLE>
  DEVICE void load(const Call& call, const Tokens& tokens, const Value* values, int first_value) {
    a.fetch<WHOLE>(call.a, tokens);
    b.fetch<WHOLE>(call.b, tokens);
    w.fetch<WHOLE>(call, tokens);
    if (WITH_R) r.fetch<WHOLE>(call.r, tokens);
    if (WITH_K) k.fetch<WHOLE>(call.k, tokens);
    if (values) input.fetch<WHOLE>(values, tokens, first_value);
  }

  DEVICE void deposit(const Call& call, Stage& chunk) const {
    if (WITH_R) r.deposit(chunk.r);
    if (WITH_K) k.deposit(chunk.k);
    a.deposit(chunk.a);
    b.deposit(chunk.b);
    w.deposit(call, chunk.d);
    input.deposit(chunk.input);
  }
};

DEVICE Results step(StateLines& S, Stage& chunk, int t) {
  TokenShares token = token_shares(chunk, t);
  Lines input = own_lines(chunk.input[t]);
  return ADJOINT ? adjoint_token(S, token, input) : forward_token(S, token, input, solve(S, token.a));
}

DEVICE void leave(const Results& results, Stage& chunk, int t) {
#if !SUMMARY
  if (member_index() == 0) own_lines(chunk.solved[t]) = results.solved;
  own_lines(chunk.output[member_index()] + t * OWNED) = results.output;
#endif
}

// No load may pass a store, so each token's results wait for the next token's loads. All eight tokens unrolled would
// not fit the instruction cache.
DEVICE void take_whole_chunk(StateLines& S, Stage& chunk) {
  constexpr int GROUP = 4;
  ROLLED
  for (int first = 0; first < CHUNK; first += GROUP) {
    auto token = [&](int i) { return ADJOINT ? CHUNK - 1 - first - i : first + i; };
    Results results[GROUP];
    UNROLL
    for (int i = 0; i <= GROUP; i++) {
      if (i < GROUP) results[i] = step(S, chunk, token(i));
      if (i > 0) leave(results[i - 1], chunk, token(i - 1));
    }
  }
}

DEVICE void drain(const Call& call, const Tokens& tokens, Stage& chunk, int first_value) {
#if !SUMMARY
  Result* outputs = ADJOINT ? call.dv : call.y;
  float* solved = static_cast<float*>(ADJOINT ? call.x : call.u);
  each_run<OWNED>([&](int, int t, int column) {
    if (t >= tokens.count || !real_channel<OWNED>(first_value + column)) return;
    i64 at = tokens.at(t, first_value + column);
    if (solved) vector_at<RUN>(solved + at) = vector_at<RUN>(&chunk.solved[t][column]);
    if (!outputs) return;
    Vector<float, RUN> parts[TEAM];
    UNROLL
    for (int member = 0; member < TEAM; member++)
      parts[member] = vector_at<RUN>(chunk.output[member] + t * OWNED + column);
    Vector<Result, RUN> output;
    UNROLL
    for (int j = 0; j < RUN; j++) {
      // In the order of team_sum, so that scan/step.cu gives the same bits.
      auto pair = [&](int member) { return parts[member].x[j] + parts[member + 1].x[j]; };
      output.x[j] = from_float<Result>(tokens.live(t) ? (pair(0) + pair(2)) + (pair(4) + pair(6)) : 0);
    }
    vector_at<RUN>(outputs + at) = output;
  });
#endif
}

// Where the state after `taken` tokens goes, if anywhere.
DEVICE float* history_entry(const Call& call, const Piece& piece, int taken) {
  if (taken % call.every) return nullptr;
  i64 entry = i64(piece.sequence) * (call.length / call.every) + taken / call.every - 1;
  return call.history + (entry * call.heads + piece.head) * N * N;
}

struct Sweep {
  const Call& call;
  const Piece& piece;
  Shared& ring;
  int chunks, first_value, stretch;
  bool from_identity;

  DEVICE int chunk_of(int turn) const { return ADJOINT ? chunks - 1 - turn : turn; }

  DEVICE void produce() const {
    auto tokens_of = [&](int turn) { return piece.chunk<CHUNK>(call, chunk_of(turn)); };
    const Value* values = from_identity ? nullptr : values_of(call);
    Inputs inputs = {};  // rows from the identity fetch no values
    inputs.fetch(call, tokens_of(0), values, first_value);
    ROLLED
    for (int turn = 0; turn < chunks + STAGES; turn++) {
      Stage& chunk = ring[turn];
      if (turn >= STAGES) {
        ring.used.await(turn - STAGES);
        if (!HISTORY) drain(call, tokens_of(turn - STAGES), chunk, first_value);
      }
      if (turn >= chunks) continue;
      inputs.deposit(call, chunk);
      ring.filled.post(turn);
      inputs.fetch(call, tokens_of(turn + 1), values, first_value);
    }
  }

  DEVICE static void load(StateLines& S, const PooledState& from, int top) {
    if (from.plain()) return S.load_rows(from.plain(), top);
    S.each([&](float& s, int l, int i) { s = S.inside(top + l, i) ? from.load(top + l, place_of(i)) : 0; });
  }

  // As the state after token t.
  DEVICE void store(StateLines& S, const PooledState& to, int top, int t) const {
    if (to.plain()) return S.store_rows(to.plain(), top);
    u32 digest = seed_at(call, piece, t);
    S.each([&](float& s, int, int) { digest += as_bits(s); });
    Noise noise(digest);
    S.each([&](float& s, int l, int i) {
      if (S.inside(top + l, i)) to.store(top + l, place_of(i), s, noise);
    });
  }

  DEVICE void keep_checkpoint(StateLines& S, int t, int top) const {
    if (ADJOINT || SUMMARY || SERVING || t % CHECKPOINT_TOKENS) return;
    if (call.checkpoints && piece.has_checkpoint(t)) S.store_rows(piece.checkpoint<float>(call, t), top);
  }

  DEVICE void consume() const {
    int top = first_value + team_index() * LINES;
    StateLines S;
    if (SUMMARY) {
      S.each([&](float& s, int l, int i) { s = from_identity && top + l == place_of(i); });
    } else {
      S.load_rows(piece.start(call, ADJOINT, SLICES * GROUP_WARPS), top);
    }
    if (SERVING && piece.starts_in_pool(call)) load(S, PooledState(call, piece, piece.slot), top);
    Saves<CHUNK, SERVING> saves(call, piece);

    ROLLED
    for (int turn = 0; turn < chunks; turn++) {
      Stage& chunk = ring[turn];
      int first = chunk_of(turn) * CHUNK, left = piece.length - first;
      keep_checkpoint(S, first, top);
      u32 saved = saves.in_chunk(turn);
      ring.filled.await(turn);
      if (left >= CHUNK && !HISTORY && !saved) {
        take_whole_chunk(S, chunk);
      } else {
        ROLLED
        for (int i = 0; i < min(left, CHUNK); i++) {
          int t = ADJOINT ? left - 1 - i : i;
          Results results = step(S, chunk, t);
          if (HISTORY) {
            S.store_rows(history_entry(call, piece, first + t + 1), top);
          } else {
            leave(results, chunk, t);
          }
          if (saved >> t & 1)
            store(S, PooledState(call, piece, save_slot(call, piece.token(call, first + t))), top, first + t);
        }
      }
      ring.used.post(turn);
    }
    if (SUMMARY) return S.store_rows(piece.summary(call, stretch) + from_identity * N * N, top);
    S.store_rows(piece.end(call, ADJOINT), top);
    if (SERVING && piece.ends_in_pool(call)) store(S, PooledState(call, piece, piece.slot), top, piece.length - 1);
    piece.release_next_leg(call);
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) scan_sweep(const Call call) {
  Piece piece = locate(call, claim_work(call), SUMMARY ? 2 * SLICES * call.stretches : SLICES, ADJOINT);
  if (piece.stepped(call) || (SUMMARY && !piece.needs_summary(call, ADJOINT))) return;
  if (!piece.runs(call)) return piece.blank(call, ADJOINT ? call.dv : call.y);
  int stretch = SUMMARY ? piece.narrow_to_stretch(call, 2 * SLICES) : 0;
  Sweep sweep = {call,
                 piece,
                 shared<Shared>(),
                 ceil_div(piece.length, CHUNK),
                 piece.slice % SLICES * OWNED,
                 stretch,
                 SUMMARY && piece.slice >= SLICES};
  sweep.ring.open();
  if (is_producer()) {
    sweep.produce();
  } else {
    sweep.consume();
  }
}
