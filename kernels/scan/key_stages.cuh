// The producers of scan/keys.cu, and the stages that they fill with chunks and turn into gradients.
#pragma once
#include "scan/key_column.cuh"
#include "scan/staging.cuh"
#include "common/visits.cuh"

constexpr int WINDOW = CHECKPOINT_TOKENS / CHUNK;
static_assert(TEAM == CHUNK && TEAMS == 2 * CHUNK, "a member for each token, and a team for each u and v");
static_assert(OWNED <= WARPGROUP / 2, "two producers for each channel");

using ValueRows = float[CHUNK][PADDED];
using KeyRows = float[CHUNK][OWNED];
using Projections = float[CHUNK][OWNED + 4 * LINES];  // padded so that a warp's stores cover all banks

struct Stage {
  alignas(16) ValueRows u, v, x, dy;
  KeyRows r, d, slope, k, a, b;
  KeyRows decayed[2];          // the factors of u and v, or of x and dy
  Projections dr, da, db, dk;  // as KeyColumn starts them
  float P[OWNED], overlap[OWNED];
  TokenProducts products[CHUNK][CHUNK + 1];
#if SWEEPS
  float dS[PADDED][PADDED + 4];  // after the chunk
#endif
};

struct Shared : Stages<Stage> {
#if SWEEPS
  Event<STAGES, GROUP_WARPS, GROUP_WARPS, 2 + 2 * STAGES> swept;  // between `filled` and `used`
#endif
};

struct Inputs {
  Incoming<float, PADDED> u, x;
  Incoming<Element, PADDED> v;
  Incoming<Result, PADDED> dy;
  Incoming<Element, OWNED> r, k, a, b;
  IncomingDecay<OWNED> w;

  DEVICE void fetch(const Call& call, const Tokens& tokens, int first_key, bool replays) {
    if (is_whole(tokens)) {
      load<true>(call, tokens, first_key, replays);
    } else {
      load<false>(call, tokens, first_key, replays);
    }
  }

  template <bool WHOLE>
  DEVICE void load(const Call& call, const Tokens& tokens, int first_key, bool replays) {
    u.fetch<WHOLE>(static_cast<const float*>(call.u), tokens);
    v.fetch<WHOLE>(call.v, tokens);
    k.fetch<WHOLE>(call.k, tokens, first_key);
    b.fetch<WHOLE>(call.b, tokens, first_key);
    w.fetch<WHOLE>(call, tokens, first_key);
    if (replays) return;
    if (!SWEEPS) x.fetch<WHOLE>(static_cast<const float*>(call.x), tokens);
    dy.fetch<WHOLE>(call.dy, tokens);
    r.fetch<WHOLE>(call.r, tokens, first_key);
    a.fetch<WHOLE>(call.a, tokens, first_key);
  }

  DEVICE static void announce_replay(const Call& call, const Tokens& tokens, int first_key) {
    announce<PADDED>(static_cast<const float*>(call.u), tokens);
    announce<PADDED>(call.v, tokens);
    announce<OWNED>(call.k, tokens, first_key);
    announce<OWNED>(call.b, tokens, first_key);
    if (is_wide(call)) {
      announce<OWNED>(wide(call.w), tokens, first_key);
    } else {
      announce<OWNED>(call.w, tokens, first_key);
    }
  }

  DEVICE void deposit(const Call& call, Stage& chunk, bool replays) const {
    u.deposit(chunk.u);
    v.deposit(chunk.v);
    k.deposit(chunk.k);
    b.deposit(chunk.b);
    w.deposit(call, chunk.d, chunk.slope);
    if (replays) return;
    if (!SWEEPS) x.deposit(chunk.x);
    dy.deposit(chunk.dy);
    r.deposit(chunk.r);
    a.deposit(chunk.a);
  }
};

// Each channel has a producer in each half of the warpgroup.
DEVICE int own_column() { return index_in_warpgroup() % (WARPGROUP / 2); }

DEVICE bool in_first_half() { return index_in_warpgroup() < WARPGROUP / 2; }

DEVICE void apply_decays(Stage& chunk, bool replays) {
  int column = own_column();
  if (column >= OWNED) return;
  KeyRows& from = replays ? (in_first_half() ? chunk.b : chunk.k) : in_first_half() ? chunk.a : chunk.r;
  float d[CHUNK], factor[CHUNK], P = 1;
  UNROLL
  for (int t = 0; t < CHUNK; t++) {
    d[t] = chunk.d[t][column];
    factor[t] = from[t][column];
  }
  if (replays) {
    UNROLL
    for (int t = CHUNK - 1; t >= 0; t--) {
      factor[t] *= P;
      P *= d[t];
    }
  } else {
    UNROLL
    for (int t = 0; t < CHUNK; t++) {
      factor[t] *= in_first_half() ? P : P * d[t];
      P *= d[t];
    }
  }
  UNROLL
  for (int t = 0; t < CHUNK; t++) chunk.decayed[!in_first_half()][t][column] = factor[t];
  if (in_first_half()) chunk.P[column] = P;
}

template <class T>
DEVICE void write(T* channel, const Tokens& tokens, const float (&gradient)[CHUNK]) {
  T* at = channel + tokens.origin;
  if (is_whole(tokens)) {
    UNROLL
    for (int t = 0; t < CHUNK; t++) at[i64(t) * tokens.stride] = from_float<T>(gradient[t]);
    return;
  }
  UNROLL
  for (int t = 0; t < CHUNK; t++) {
    if (t < tokens.count) at[i64(t) * tokens.stride] = from_float<T>(tokens.live(t) ? gradient[t] : 0);
  }
}

// The first half of the warpgroup finishes dr, da and dw, and the second db and dk.
DEVICE void finish(const Call& call, const Tokens& tokens, Stage& chunk, int first_key) {
  int column = own_column(), channel = first_key + column;
  if (column >= OWNED || channel >= N) return;
  KeyColumn<CHUNK> key;
  auto load = [&] {
    UNROLL
    for (int t = 0; t < CHUNK; t++) {
      key.d[t] = chunk.d[t][column];
      key.r[t] = chunk.r[t][column];
      key.k[t] = chunk.k[t][column];
      key.a[t] = chunk.a[t][column];
      key.b[t] = chunk.b[t][column];
      key.dr[t] = chunk.dr[t][column];
      key.da[t] = chunk.da[t][column];
      key.db[t] = chunk.db[t][column];
      key.dk[t] = chunk.dk[t][column];
    }
  };
  auto products = [&](int t, int s) { return chunk.products[t][s]; };

  if (in_first_half()) {
    load();
    key.step_state(chunk.overlap[column], products);
    UNROLL
    for (int t = 0; t < CHUNK; t++) key.dd[t] *= chunk.slope[t][column];
    write(call.dr + channel, tokens, key.dr);
    write(call.da + channel, tokens, key.da);
    if (is_wide(call)) {
      write(wide(call.dw) + channel, tokens, key.dd);
    } else {
      write(call.dw + channel, tokens, key.dd);
    }
  } else {
    load();
    key.step_gradient(products);
    write(call.db + channel, tokens, key.db);
    write(call.dk + channel, tokens, key.dk);
  }
}

// `visit` is the next to be staged, and `used` the next whose stage comes back.
DEVICE void produce(const Call& call, const Piece& piece, Shared& ring) {
  int first_key = piece.slice * OWNED;
  Visit<WINDOW> visit(ceil_div(piece.length, CHUNK)), used = visit;
  Inputs inputs;
  inputs.fetch(call, piece.chunk<CHUNK>(call, visit.chunk), first_key, visit.replays);
  ROLLED
  for (u32 turn = 0; !used.done(); turn++) {
    Stage& chunk = ring[turn];
    if (turn >= STAGES) {
      ring.used.await(turn - STAGES);
      if (!used.replays) {
        finish(call, piece.chunk<CHUNK>(call, used.chunk), chunk, first_key);
        sync_group<GROUP_WARPS>();
      }
      used = used.next();
    }
    if (visit.done()) continue;
    bool replays = visit.replays;
    inputs.deposit(call, chunk, replays);
    visit = visit.next();
    Tokens tokens = piece.chunk<CHUNK>(call, visit.chunk);
    inputs.fetch(call, tokens, first_key, visit.replays);
    if (replays || !SWEEPS) {
      sync_group<GROUP_WARPS>();
      apply_decays(chunk, replays);
    }
    ring.filled.post(turn);
    // A replay is over sooner than memory answers. With SWEEPS there are stages enough to wait for that.
    if (!SWEEPS && !visit.replays)
      inputs.announce_replay(call, piece.chunk<CHUNK>(call, visit.chunk - WINDOW), first_key);
  }
}
