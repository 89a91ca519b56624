// The forward scan for sequences of up to STEP_TOKENS tokens, as in decoding and in checking drafts.
//
// Its time goes on waiting for memory, so it asks for the tokens, the slot and the state before it uses any. While the
// state is on its way, each warp makes one token's operands in shared memory. Then all four take their lines through
// the tokens (scan/lines.cuh), and each writes one token's result. How operands are made and results leave is up to the
// kernel's `Io`.
//
// It is built for one type and layout of state. In float32 it gives the bits of scan/sweep.cu.
#pragma once
#include "common/channels.cuh"
#include "scan/stored.cuh"

static_assert(THREADS == WARPGROUP && 32 * SPAN == PADDED, "a warp takes a whole token");
static_assert(STEP_TOKENS <= 2 * GROUP_WARPS, "and two at most");

// WKV7's inputs, with the decay itself.
struct Operands {
  Channels r, d, k, v, a, b;
};

struct StepToken {
  alignas(16) float r[PADDED], d[PADDED], k[PADDED], a[PADDED], b[PADDED], v[PADDED];
  float y[PADDED], u[PADDED];
  bool live;

  // A masked token's operands may be NaN, and become those that change nothing.
  DEVICE void deposit(Operands operands, bool counts) {
    if (!counts) operands = {{}, 1.f + Channels{}};
    if (lane_index() == 0) live = counts;
    int first = SPAN * lane_index();
    auto put = [&](float* row, const Channels& p) {
      UNROLL
      for (int i = 0; i < SPAN; i++) row[shared_place(first + i / 4 * 4) + i % 4] = p.x[i];
    };
    put(r, operands.r);
    put(d, operands.d);
    put(k, operands.k);
    put(a, operands.a);
    put(b, operands.b);
    store_channels(v + first, operands.v, SPAN, true);
  }
};

DEVICE Channels own_channels(const float* padded) { return load_channels(padded + SPAN * lane_index(), SPAN, true); }

// Writes the team's sum of each line's parts. Members halve the lines among them, in the order of `team_sum`.
DEVICE void write_team_sums(Lines parts, float* sums) {
  int line = 0;
  UNROLL
  for (int bit = 1; bit < TEAM; bit *= 2) {
    int half = LINES / (2 * bit);
    bool upper = member_index() & bit;
    if (half == 0) parts.x[0] += from_teammate(parts.x[0], bit);
    UNROLL
    for (int l = 0; l < half; l++) {
      float kept = upper ? parts.x[half + l] : parts.x[l], sent = upper ? parts.x[l] : parts.x[half + l];
      parts.x[l] = kept + from_teammate(sent, bit);
    }
    line += upper * half;
  }
  if (member_index() < LINES) sums[line] = parts.x[0];
}

template <class Io>
struct Step {
  struct Shared {
    StagedState staged;
    StepToken tokens[STEP_TOKENS];
    typename Io::Kept kept[STEP_TOKENS];
    i64 ends[STEP_TOKENS];  // the slot for the state after each token, or -1
  };

  const Call& call;
  Piece& piece;
  const Io& io;
  Shared& memory;

  DEVICE Pooled* in_pool(i64 slot) const {
    return static_cast<Pooled*>(call.pool) + slot * call.pool_stride + i64(piece.head) * N * N;
  }

  DEVICE static bool is_pooled(const Call& call) { return IS_ALWAYS_POOLED || call.pool; }

  DEVICE const Pooled* start() const {
    return is_pooled(call) ? in_pool(piece.slot) : reinterpret_cast<const Pooled*>(piece.sequence_start(call, false));
  }

  DEVICE i64 end_slot(int t) const {
    if (!is_pooled(call)) return call.final ? 0 : -1;
    return call.save_to ? save_slot(call, piece.position + t) : t == piece.length - 1 ? piece.slot : -1;
  }

  DEVICE Pooled* end(i64 slot) const {
    return is_pooled(call) ? in_pool(slot) : reinterpret_cast<Pooled*>(piece.sequence_end(call, false));
  }

  // The lane's channels of token t, whether or not that is masked.
  DEVICE Token token(int t) const {
    int first = SPAN * lane_index();
    return {((piece.position + t) * call.heads + piece.head) * N + first, N == PADDED ? SPAN : N - first, true};
  }

  DEVICE void deposit(int t, const typename Io::Loaded& loaded) const {
    bool live = !call.mask || call.mask[piece.position + t];
    i64 slot = end_slot(t);
    memory.tokens[t].deposit(io.make_operands(loaded, memory.kept[t]), live);
    if (lane_index() == 0) memory.ends[t] = slot;
  }

  DEVICE void take(StateLines& S, const StoredLines& stored, int t, bool may_end) const {
    StepToken& token = memory.tokens[t];
    Lines u = solve(S, own_share(token.a));
    sync_warp();  // keeps the compiler from starting the update early, in a second set of registers
    TokenShares shares = {own_share(token.r), own_share(token.d), own_share(token.k), {}, own_share(token.b)};
    Results results = forward_token(S, shares, vector_at<LINES>(token.v + stored.top), u);
    if (i64 slot = memory.ends[t]; may_end && slot >= 0) stored.store(end(slot), S, results.output);
    write_team_sums(results.output, token.y + stored.top);
    if (!is_pooled(call) && member_index() == 0) vector_at<LINES>(token.u + stored.top) = results.solved;
  }

  DEVICE void write(int t) const {
    Token own = token(t);
    own.live = memory.tokens[t].live;
    if (SLICES > 1 && SPAN * lane_index() / OWNED != piece.slice) own.count = 0;
    io.write(own, own_channels(memory.tokens[t].y), memory.kept[t]);
    if (!is_pooled(call) && call.u) own.write(static_cast<float*>(call.u), own_channels(memory.tokens[t].u));
  }

  DEVICE void run() const {
    int warp = warp_index();
    int later = warp + GROUP_WARPS;
    typename Io::Loaded loaded[2];
    if (warp < piece.length) loaded[0] = io.load(token(warp));
    piece.slot = slot_of(call, piece.sequence);
    if (!piece.runs(call)) return io.blank();
    StoredLines stored = {memory.staged, piece.slice * OWNED + team_index() * LINES};
    stored.start_load(start());
    if (later < piece.length && Io::LOADS_TWO_AT_ONCE) loaded[1] = io.load(token(later));
    if (warp < piece.length) deposit(warp, loaded[0]);
    if (later < piece.length) deposit(later, Io::LOADS_TWO_AT_ONCE ? loaded[1] : io.load(token(later)));
    StateLines S = stored.finish_load(start());

    // Storing a state that is carried on takes more registers than there are, so only `save_to` pays for that.
    int last = piece.length - 1;
    ROLLED
    for (int t = 0; t < last && call.save_to; t++) take(S, stored, t, true);
    ROLLED
    for (int t = 0; t < last && !call.save_to; t++) take(S, stored, t, false);
    take(S, stored, last, true);
    sync_block();
    ROLLED
    for (int t = warp; t < piece.length; t += GROUP_WARPS) write(t);
  }
};

template <class Io, class Arguments>
DEVICE void step(const Arguments& call) {
  Piece piece = locate_sequence(call, block_index(), SLICES);
  if (!piece.stepped(call)) return;
  Io io = {call, piece};
  using Shared = typename Step<Io>::Shared;
  static_assert(sizeof(Shared) == SHARED_BYTES, "Python disagrees about the size of shared memory");
  Step<Io>{call, piece, io, *static_cast<Shared*>(plain_shared_memory())}.run();
}
