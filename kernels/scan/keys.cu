// The gradients of r, w, k, a and b in float32, from the u and x that the sweeps have left in memory.
//
// Given those, the columns of the state are independent, and a team of lanes owns a few (scan/lines.cuh). Between two
// checkpoints the consumers replay S and keep it at the start of each chunk. Then, for each chunk from the last on:
//
//   project    the dot products of S with dy and x, of dS with u and v, and of those vectors with one another
//   carry      dS back through the chunk
//   finish     a producer for each channel steps the dot products into gradients (scan/key_column.cuh)
//
// With P_t the product of a chunk's decays through token t, P_(>t) that of those after it and P that of them all:
//
//   forward    S ← S P + Σ_t u_t (b_t P_(>t)) + v_t (k_t P_(>t))
//   back      dS ← dS P + Σ_t x_t (a_t P_(t-1)) + dy_t (r_t P_t)
//
// Nothing is ever divided by a decay.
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
};

using Shared = Stages<Stage>;

struct Inputs {
  Incoming<float, PADDED> u, x;
  Incoming<Element, PADDED> v, dy;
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
    x.fetch<WHOLE>(static_cast<const float*>(call.x), tokens);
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
    x.deposit(chunk.x);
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

// Through a chunk, forward or back. Each token is loaded while the one before it is added.
DEVICE void carry(StateLines& lines, const ValueRows& first, const ValueRows& second, Stage& chunk) {
  struct Token {
    Share p, q;
    Lines of_p, of_q;
  };

  auto load = [&](int t) {
    return Token{own_share(first[t]), own_share(second[t]), own_lines(chunk.decayed[0][t]),
                 own_lines(chunk.decayed[1][t])};
  };
  Lines P = own_lines(chunk.P);
  Token next = load(0);
  lines.each([&](float& s, int l, int) { s *= P.x[l]; });
  UNROLL_BY(2)
  for (int t = 0; t < CHUNK; t++) {
    Token token = next;
    if (t + 1 < CHUNK) next = load(t + 1);
    lines.each([&](float& s, int l, int i) { s = fmaf(token.p.x[i], token.of_p.x[l], s); });
    lines.each([&](float& s, int l, int i) { s = fmaf(token.q.x[i], token.of_q.x[l], s); });
  }
}

// Member t gets the team's sum of the parts for token t, where each member's part i is for token i ^ member. In that
// order the parts that a member keeps and those that it sends are the same registers in every lane.
DEVICE float sum_for_own_token(float (&parts)[CHUNK]) {
  UNROLL
  for (int half = CHUNK / 2; half > 0; half /= 2) {
    UNROLL
    for (int i = 0; i < half; i++) parts[i] += from_teammate(parts[half + i], half);
  }
  return parts[0];
}

// Writes the products of the lines's lines with each token's vector, and returns that of `extra` with the member's own.
DEVICE float project(const StateLines& lines, const Share& extra, const ValueRows& vectors, Projections& projections) {
  float parts[LINES + 1][CHUNK];
  UNROLL
  for (int i = 0; i < CHUNK; i++) {
    Share vector = own_share(vectors[i ^ member_index()]);
    UNROLL
    for (int l = 0; l <= LINES; l++) parts[l][i] = vector.dot(l < LINES ? lines.line[l] : extra);
  }
  Lines sums;
  UNROLL
  for (int l = 0; l < LINES; l++) sums.x[l] = sum_for_own_token(parts[l]);
  own_lines(projections[member_index()]) = sums;
  return sum_for_own_token(parts[LINES]);
}

// Beside its own lines, team s takes u_s and team CHUNK + s takes v_s. Member t keeps their products with x_t and dy_t.
DEVICE void project_chunk(const StateLines& S, const StateLines& dS, Stage& chunk) {
  int s = team_index() % CHUNK;
  bool takes_u = team_index() < CHUNK;
  Share source = own_share(takes_u ? chunk.u[s] : chunk.v[s]);
  TokenProducts& products = chunk.products[member_index()][s];
  // Loops, because the instruction cache cannot keep up with so much code that runs only once.
  ROLLED
  for (int of_y = 0; of_y < 2; of_y++) {
    float product = project(S, source, of_y ? chunk.dy : chunk.x, of_y ? chunk.dr : chunk.da);
    float& with_x = takes_u ? products.xu : products.xv;
    float& with_y = takes_u ? products.yu : products.yv;
    (of_y ? with_y : with_x) = product;
  }
  ROLLED
  for (int of_v = 0; of_v < 2; of_v++) project(dS, source, of_v ? chunk.v : chunk.u, of_v ? chunk.dk : chunk.db);

  Lines overlap;
  UNROLL
  for (int l = 0; l < LINES; l++) overlap.x[l] = team_sum(S.line[l].dot(dS.line[l]));
  if (member_index() == 0) own_lines(chunk.overlap) = overlap;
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
    sync_group<GROUP_WARPS>();
    apply_decays(chunk, replays);
    ring.filled.post(turn);
    // A replay is over sooner than memory answers.
    if (!visit.replays) inputs.announce_replay(call, piece.chunk<CHUNK>(call, visit.chunk - WINDOW), first_key);
  }
}

DEVICE void carry_columns(const Call& call, const Piece& piece, Shared& ring) {
  int first_line = piece.slice * OWNED + team_index() * LINES;
  StateLines S, dS;
  Lines kept[WINDOW - 1][SHARE];  // too large for registers: it lives in local memory
  auto recall = [&](const Visit<WINDOW>& visit) {
    if (visit.done()) return;
    int t = visit.chunk * CHUNK;
    S.load_columns(piece.has_checkpoint(t) ? piece.checkpoint<float>(call, t) : piece.sequence_start(call, false),
                   first_line);
  };
  Visit<WINDOW> visit(ceil_div(piece.length, CHUNK));
  recall(visit);
  dS.load_columns(piece.start(call, true, SLICES * GROUP_WARPS), first_line);

  ROLLED
  for (u32 turn = 0; !visit.done(); visit = visit.next(), turn++) {
    Stage& chunk = ring[turn];
    ring.filled.await(turn);
    if (visit.replays) {
      S.store_across([&](int i, Lines across) { kept[visit.place()][i] = across; });
      carry(S, chunk.u, chunk.v, chunk);
    } else {
      project_chunk(S, dS, chunk);
      // The next visit's state is on its way while this one ends.
      if (visit.place() > 0) {
        S.load_across([&](int i) { return kept[visit.place() - 1][i]; });
      } else {
        recall(visit.next());
      }
      carry(dS, chunk.x, chunk.dy, chunk);
    }
    ring.used.post(turn);
  }
  dS.store_columns(piece.relayed(call), first_line);
  piece.release_next_leg(call);
}

KERNEL(THREADS, RESIDENT_BLOCKS) scan_keys(const Call call) {
  Piece piece = locate(call, claim_work(call), SLICES, true);
  if (!piece.runs(call)) return piece.blank_key_gradients(call);
  Shared& ring = shared<Shared>();
  ring.open();
  if (is_producer()) {
    produce(call, piece, ring);
  } else {
    carry_columns(call, piece, ring);
  }
}
