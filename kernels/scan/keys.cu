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
//
// Where shared memory has room, the kernel also SWEEPS, and is then the whole backward pass. A third warpgroup carries
// dS back by rows, as scan/sweep.cu would. It writes dv, and leaves x and dS in each stage for the consumers.
#include "scan/key_stages.cuh"

static_assert(THREADS == (2 + SWEEPS) * WARPGROUP, "producers, consumers, and those who sweep");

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

// Writes the products of the team's lines with each token's vector, and returns that of `extra` with the member's own.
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

#if SWEEPS
static_assert(SLICES == 1 && 2 * LINES == TEAM, "a member for each line of two tokens");

// Member m gets the team's sum of part m, added in the order of team_sum.
DEVICE float sum_of_own_part(float (&parts)[TEAM]) {
  UNROLL
  for (int bit = 1; bit < TEAM; bit *= 2) {
    UNROLL
    for (int i = 0; i < TEAM; i += 2 * bit) {
      bool upper = member_index() & bit;
      parts[i] = (upper ? parts[i + bit] : parts[i]) + from_teammate(upper ? parts[i] : parts[i + bit], bit);
    }
  }
  return parts[0];
}

DEVICE void sweep_chunk(const Call& call, const Tokens& tokens, StateLines& dS, Stage& chunk, int top) {
  dS.each([&](float& x, int l, int i) {
    if (i % 4 == 0) vector_at<4>(chunk.dS[top + l] + place_of(i)) = {{x, (&x)[1], (&x)[2], (&x)[3]}};
  });
  ROLLED
  for (int first = CHUNK - 2; first >= 0; first -= 2) {
    auto step = [&](int t) { return adjoint_token(dS, token_shares(chunk, t), own_lines(chunk.dy[t])); };
    Results later = step(first + 1), earlier = step(first);
    float parts[TEAM];
    UNROLL
    for (int i = 0; i < TEAM; i++) parts[i] = (i < LINES ? earlier : later).output.x[i % LINES];
    float dv = sum_of_own_part(parts);
    int t = first + member_index() / LINES, value = top + member_index() % LINES;
    if (t < tokens.count && real_channel<OWNED>(value)) {
      call.dv[tokens.at(t, value)] = from_float<Result>(tokens.live(t) ? dv : 0);
    }
    if (member_index() > 0) continue;
    own_lines(chunk.x[first]) = earlier.solved;
    own_lines(chunk.x[first + 1]) = later.solved;
  }
}

DEVICE void carry_rows(const Call& call, const Piece& piece, Shared& ring) {
  int top = team_index() * LINES;
  StateLines dS;
  dS.load_rows(piece.start(call, true, GROUP_WARPS), top);
  Visit<WINDOW> visit(ceil_div(piece.length, CHUNK));
  ROLLED
  for (u32 turn = 0; !visit.done(); visit = visit.next(), turn++) {
    ring.filled.await(turn);
    if (!visit.replays) sweep_chunk(call, piece.chunk<CHUNK>(call, visit.chunk), dS, ring[turn], top);
    ring.swept.post(turn);
  }
  dS.store_rows(piece.end(call, true), top);
  piece.release_next_leg(call);
}
#endif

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
  if (!SWEEPS) dS.load_columns(piece.start(call, true, SLICES * GROUP_WARPS), first_line);

  ROLLED
  for (u32 turn = 0; !visit.done(); visit = visit.next(), turn++) {
    Stage& chunk = ring[turn];
#if SWEEPS
    ring.swept.await(turn);
    if (!visit.replays) dS.load_across([&](int i) { return own_lines(chunk.dS[place_of(i)]); });
#else
    ring.filled.await(turn);
#endif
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
      if (!SWEEPS) carry(dS, chunk.x, chunk.dy, chunk);
    }
    ring.used.post(turn);
  }
  if (SWEEPS) return;
  dS.store_columns(piece.relayed(call), first_line);
  piece.release_next_leg(call);
}

KERNEL(THREADS, RESIDENT_BLOCKS) scan_keys(const Call call) {
  Piece piece = locate(call, claim_work(call), SLICES, true);
  if (!piece.runs(call)) {
    if (SWEEPS) piece.blank(call, call.dv);
    return piece.blank_key_gradients(call);
  }
  Shared& ring = shared<Shared>();
#if SWEEPS
  ring.swept.open();
#endif
  ring.open();
#if SWEEPS
  if (warp_index() >= 2 * GROUP_WARPS) return carry_rows(call, piece, ring);
#endif
  if (is_producer()) {
    produce(call, piece, ring);
  } else {
    carry_columns(call, piece, ring);
  }
}
