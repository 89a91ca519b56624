// Carries value rows of the state through a sequence, token by token in float32.
//
//   forward    u = S a    S ← S diag(d) + u bᵀ + v kᵀ    y = S r
//   ADJOINT    G = dS + dy rᵀ    x = G b    dv = G k    dS ← G diag(d) + x aᵀ       from the last token back
//
// The forward sweep also writes what the backward pass keeps or, as HISTORY, the state after every so many tokens.
// Asked for a summary, either carries a second set of rows from the identity, fed nothing, and writes only [Z; M].
// Rows are independent: a team of lanes owns a few (slabs.cuh), and needs the other teams only to fetch tokens.
#include "slabs.cuh"

struct Shared {
  alignas(16) float r[CHUNK][PADDED], d[CHUNK][PADDED], k[CHUNK][PADDED], a[CHUNK][PADDED], b[CHUNK][PADDED];
  float input[CHUNK][OWNED];   // v or dy
  float solved[CHUNK][OWNED];  // u or x
  // y or dv, in the team members' parts: nothing waits for their sum, so it is cheaper to add them on the way out.
  float output[TEAM][CHUNK * OWNED + 16];
};

struct Inputs {
  Incoming<Element, PADDED> r, k, a, b;
  IncomingDecay<PADDED> w;
  Incoming<Element, OWNED> input;

  DEVICE void fetch(const Call& call, const Tokens& tokens, const Element* values, int first_value) {
    r.fetch(call.r, tokens), k.fetch(call.k, tokens), a.fetch(call.a, tokens), b.fetch(call.b, tokens);
    w.fetch(call, tokens);
    input.fetch(values, tokens, first_value);
  }

  DEVICE void deposit(const Call& call, Shared& chunk) const {
    r.deposit(chunk.r), k.deposit(chunk.k), a.deposit(chunk.a), b.deposit(chunk.b);
    w.deposit(call, chunk.d);
    input.deposit(chunk.input);
  }
};

DEVICE Lines team_sums(Lines parts) {
  UNROLL
  for (int l = 0; l < LINES; l++) parts.x[l] = team_sum(parts.x[l]);
  return parts;
}

struct Results {
  Lines solved, output;
};

DEVICE Results forward_token(Slab& S, Shared& chunk, int t) {
  Lines u = team_sums(S.dot(own_share(chunk.a[t]))), v = own_lines(chunk.input[t]);
  Share d = own_share(chunk.d[t]), k = own_share(chunk.k[t]), b = own_share(chunk.b[t]);
  S.each([&](float& s, int l, int i) { s = fmaf(u.x[l], b.x[i], fmaf(s, d.x[i], v.x[l] * k.x[i])); });
  return {u, S.dot(own_share(chunk.r[t]))};
}

DEVICE Results adjoint_token(Slab& G, Shared& chunk, int t) {
  Lines dy = own_lines(chunk.input[t]);
  Share r = own_share(chunk.r[t]), d = own_share(chunk.d[t]), a = own_share(chunk.a[t]);
  G.each([&](float& g, int l, int i) { g = fmaf(dy.x[l], r.x[i], g); });
  Lines x = team_sums(G.dot(own_share(chunk.b[t]))), dv = G.dot(own_share(chunk.k[t]));
  G.each([&](float& g, int l, int i) { g = fmaf(x.x[l], a.x[i], g * d.x[i]); });
  return {x, dv};
}

DEVICE void step(Slab& S, Shared& chunk, int t) {
  Results results = ADJOINT ? adjoint_token(S, chunk, t) : forward_token(S, chunk, t);
  if (HISTORY) return;
  if (member_index() == 0) own_lines(chunk.solved[t]) = results.solved;
  own_lines(chunk.output[member_index()] + t * OWNED) = results.output;
}

DEVICE void drain(const Call& call, const Tokens& tokens, Shared& chunk, int first_value) {
  Element* outputs = ADJOINT ? call.dv : call.y;
  float* solved = static_cast<float*>(ADJOINT ? call.x : call.u);
  each_run<OWNED>([&](int, int t, int column) {
    if (t >= tokens.count || !real_channel<OWNED>(first_value + column)) return;
    i64 at = tokens.at(t, first_value + column);
    if (solved) vector_at<RUN>(solved + at) = vector_at<RUN>(&chunk.solved[t][column]);
    if (!outputs) return;
    Vector<float, RUN> sum = {};
    UNROLL
    for (int member = 0; member < TEAM; member++) {
      Vector<float, RUN> part = vector_at<RUN>(chunk.output[member] + t * OWNED + column);
      UNROLL
      for (int j = 0; j < RUN; j++) sum.x[j] += part.x[j];
    }
    Vector<Element, RUN> output;
    UNROLL
    for (int j = 0; j < RUN; j++) output.x[j] = from_float<Element>(tokens.live(t) ? sum.x[j] : 0);
    vector_at<RUN>(outputs + at) = output;
  });
}

// Where the state after `taken` tokens goes, if anywhere.
DEVICE float* history_entry(const Call& call, const Piece& piece, int taken) {
  if (taken % call.every) return nullptr;
  i64 entry = i64(piece.sequence) * (call.length / call.every) + taken / call.every - 1;
  return call.history + (entry * call.heads + piece.head) * N * N;
}

KERNEL(THREADS, RESIDENT_BLOCKS) scan_sweep(const Call call) {
  Piece piece = call.summary ? locate(call, 2 * SLICES) : locate(call, SLICES);
  if (!piece.runs(call)) return piece.blank(call, ADJOINT ? call.dv : call.y);
  Shared& chunk = shared<Shared>();
  bool from_identity = piece.slice >= SLICES;
  int first_value = piece.slice % SLICES * OWNED, top = first_value + team_index() * LINES;
  const Element* values = from_identity ? nullptr : ADJOINT ? call.dy : call.v;

  int chunks = ceil_div(piece.length, CHUNK);
  auto tokens_of = [&](int index) { return piece.chunk<CHUNK>(call, ADJOINT ? chunks - 1 - index : index); };
  Inputs inputs;
  inputs.fetch(call, tokens_of(0), values, first_value);
  Slab S;
  S.load_rows(piece.start(call, ADJOINT), top);
  if (from_identity) S.each([&](float& s, int l, int i) { s = top + l == place_of(i); });

  ROLLED
  for (int index = 0; index < chunks; index++) {
    int first = index * CHUNK;
    inputs.deposit(call, chunk);
    sync_block();
    inputs.fetch(call, tokens_of(index + 1), values, first_value);
    if (!ADJOINT && call.checkpoints && first % CHECKPOINT_TOKENS == 0 && piece.has_checkpoint(first)) {
      S.store_rows(piece.checkpoint<float>(call, first), top);
    }

    Tokens tokens = tokens_of(index);
    if (tokens.count == CHUNK && !HISTORY) {
      UNROLL
      for (int t = 0; t < CHUNK; t++) step(S, chunk, ADJOINT ? CHUNK - 1 - t : t);
    } else {
      ROLLED
      for (int t = 0; t < tokens.count; t++) {
        step(S, chunk, ADJOINT ? tokens.count - 1 - t : t);
        if (HISTORY) S.store_rows(history_entry(call, piece, first + t + 1), top);
      }
    }
    sync_block();
    if (!HISTORY) drain(call, tokens, chunk, first_value);
  }

  S.store_rows(call.summary ? piece.sequence_summary(call) + from_identity * N * N : piece.end(call, ADJOINT), top);
}
