// The gradients of r, w, k, a and b in float32, from the u and x that the sweeps have left in memory.
//
// Given those, the columns of the state are independent, and a team of lanes owns a few (slabs.cuh). Between two
// checkpoints it replays S and keeps it at the start of each chunk. Then, for each chunk from the last to the first:
//
//   project    the dot products of S with dy and x, of dS with u and v, and of those vectors with one another
//   rewind     dS through the chunk
//   finish     a thread for each channel steps the dot products into gradients (key_column.cuh)
//
// No state is ever rebuilt by dividing by the decay.
#include "key_column.cuh"
#include "slabs.cuh"
#include "visits.cuh"

constexpr int WINDOW = CHECKPOINT_TOKENS / CHUNK;
static_assert(TEAM == CHUNK && TEAMS == 2 * CHUNK, "a member for each token, and a team for each u and v");
static_assert(OWNED <= THREADS / 2, "two threads finish each channel");

using ValueRows = float[CHUNK][PADDED];
using KeyRows = float[CHUNK][OWNED];

struct Shared {
  alignas(16) ValueRows u, v, x, dy;
  KeyRows r, d, slope, k, a, b;
  KeyRows dr, da, db, dk;  // as KeyColumn starts them
  float overlap[OWNED];
  TokenProducts products[CHUNK][CHUNK];
};

struct Inputs {
  Incoming<float, PADDED> u, x;
  Incoming<Element, PADDED> v, dy;
  Incoming<Element, OWNED> r, k, a, b;
  IncomingDecay<OWNED> w;

  DEVICE void fetch(const Call& call, const Tokens& tokens, int first_key, bool replays) {
    u.fetch(static_cast<const float*>(call.u), tokens), v.fetch(call.v, tokens);
    w.fetch(call, tokens, first_key), k.fetch(call.k, tokens, first_key), b.fetch(call.b, tokens, first_key);
    if (replays) return;
    x.fetch(static_cast<const float*>(call.x), tokens), dy.fetch(call.dy, tokens);
    r.fetch(call.r, tokens, first_key), a.fetch(call.a, tokens, first_key);
  }

  DEVICE void deposit(const Call& call, Shared& chunk, bool replays) const {
    u.deposit(chunk.u), v.deposit(chunk.v), k.deposit(chunk.k), b.deposit(chunk.b);
    w.deposit(call, chunk.d, chunk.slope);
    if (!replays) x.deposit(chunk.x), dy.deposit(chunk.dy), r.deposit(chunk.r), a.deposit(chunk.a);
  }
};

DEVICE void replay(Slab& S, Shared& chunk) {
  UNROLL_BY(4)
  for (int t = 0; t < CHUNK; t++) {
    Share u = own_share(chunk.u[t]), v = own_share(chunk.v[t]);
    Lines d = own_lines(chunk.d[t]), k = own_lines(chunk.k[t]), b = own_lines(chunk.b[t]);
    S.each([&](float& s, int l, int i) { s = fmaf(u.x[i], b.x[l], fmaf(s, d.x[l], v.x[i] * k.x[l])); });
  }
}

DEVICE void rewind(Slab& dS, Shared& chunk) {
  UNROLL_BY(4)
  for (int t = CHUNK - 1; t >= 0; t--) {
    Share x = own_share(chunk.x[t]), dy = own_share(chunk.dy[t]);
    Lines d = own_lines(chunk.d[t]), r = own_lines(chunk.r[t]), a = own_lines(chunk.a[t]);
    dS.each([&](float& g, int l, int i) { g = fmaf(x.x[i], a.x[l], fmaf(dy.x[i], r.x[l], g) * d.x[l]); });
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

// Writes the products of the slab's lines with each token's vector, and returns that of `extra` with the member's own.
DEVICE float project(const Slab& slab, const Share& extra, const ValueRows& vectors, KeyRows& projections) {
  float parts[LINES + 1][CHUNK];
  UNROLL
  for (int i = 0; i < CHUNK; i++) {
    Share vector = own_share(vectors[i ^ member_index()]);
    UNROLL
    for (int l = 0; l <= LINES; l++) parts[l][i] = vector.dot(l < LINES ? slab.line[l] : extra);
  }
  Lines sums;
  UNROLL
  for (int l = 0; l < LINES; l++) sums.x[l] = sum_for_own_token(parts[l]);
  own_lines(projections[member_index()]) = sums;
  return sum_for_own_token(parts[LINES]);
}

DEVICE void project_chunk(const Slab& S, const Slab& dS, Shared& chunk) {
  int s = team_index() % CHUNK;
  bool takes_u = team_index() < CHUNK;
  Share source = own_share(takes_u ? chunk.u[s] : chunk.v[s]);
  TokenProducts& products = chunk.products[member_index()][s];
  (takes_u ? products.xu : products.xv) = project(S, source, chunk.x, chunk.da);
  (takes_u ? products.yu : products.yv) = project(S, source, chunk.dy, chunk.dr);
  project(dS, source, chunk.u, chunk.db);
  project(dS, source, chunk.v, chunk.dk);

  Lines overlap;
  UNROLL
  for (int l = 0; l < LINES; l++) overlap.x[l] = team_sum(S.line[l].dot(dS.line[l]));
  if (member_index() == 0) own_lines(chunk.overlap) = overlap;
}

template <class T>
DEVICE void write(T* channel, const Tokens& tokens, const float (&gradient)[CHUNK]) {
  UNROLL
  for (int t = 0; t < CHUNK; t++) {
    if (t < tokens.count) channel[tokens.at(t, 0)] = from_float<T>(tokens.live(t) ? gradient[t] : 0);
  }
}

// The first half of the block finishes dr, da and dw, and the second db and dk.
DEVICE void finish(const Call& call, const Tokens& tokens, Shared& chunk, int first_key) {
  int column = thread_index() % (THREADS / 2), channel = first_key + column;
  if (column >= OWNED || channel >= N) return;
  KeyColumn<CHUNK, CHUNK> key;
  auto load = [&] {
    UNROLL
    for (int t = 0; t < CHUNK; t++) {
      key.d[t] = chunk.d[t][column], key.r[t] = chunk.r[t][column], key.k[t] = chunk.k[t][column];
      key.a[t] = chunk.a[t][column], key.b[t] = chunk.b[t][column];
      key.dr[t] = chunk.dr[t][column], key.da[t] = chunk.da[t][column];
      key.db[t] = chunk.db[t][column], key.dk[t] = chunk.dk[t][column];
    }
  };
  auto products = [&](int t, int s) { return chunk.products[t][s]; };

  if (thread_index() < THREADS / 2) {
    load();
    key.step_state(chunk.overlap[column], products);
    UNROLL
    for (int t = 0; t < CHUNK; t++) key.dd[t] *= chunk.slope[t][column];
    write(call.dr + channel, tokens, key.dr), write(call.da + channel, tokens, key.da);
    call.wide_w ? write(reinterpret_cast<float*>(call.dw) + channel, tokens, key.dd) : write(call.dw + channel, tokens, key.dd);
  } else {
    load();
    key.step_gradient(products);
    write(call.db + channel, tokens, key.db), write(call.dk + channel, tokens, key.dk);
  }
}

KERNEL(THREADS, RESIDENT_BLOCKS) scan_keys(const Call call) {
  Piece piece = locate(call, SLICES);
  if (!piece.runs(call)) return piece.blank_key_gradients(call);
  Shared& chunk = shared<Shared>();
  int first_key = piece.slice * OWNED, first_line = first_key + team_index() * LINES;
  auto tokens_of = [&](const Visit<WINDOW>& visit) { return piece.chunk<CHUNK>(call, visit.chunk); };

  Visit<WINDOW> visit(ceil_div(piece.length, CHUNK));
  Inputs inputs;
  inputs.fetch(call, tokens_of(visit), first_key, visit.replays);
  Slab S, dS, kept[WINDOW - 1];  // `kept` is too large for registers: it lives in local memory
  dS.load_columns(piece.start(call, true), first_line);
  auto recall = [&](int t) {
    S.load_columns(piece.has_checkpoint(t) ? piece.checkpoint<float>(call, t) : piece.start(call, false), first_line);
  };
  if (!visit.done()) recall(visit.chunk * CHUNK);

  ROLLED
  for (; !visit.done(); visit = visit.next()) {
    Visit<WINDOW> next = visit.next();
    sync_block();
    inputs.deposit(call, chunk, visit.replays);
    sync_block();
    inputs.fetch(call, tokens_of(next), first_key, next.replays);
    if (visit.replays) {
      kept[visit.place()] = S;
      replay(S, chunk);
      continue;
    }
    project_chunk(S, dS, chunk);
    // The next visit's state is on its way while this one ends.
    if (visit.place() > 0) {
      S = kept[next.place()];
    } else if (!next.done()) {
      recall(next.chunk * CHUNK);
    }
    rewind(dS, chunk);
    sync_block();
    finish(call, tokens_of(visit), chunk, first_key);
  }
}
