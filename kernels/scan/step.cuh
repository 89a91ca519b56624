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
#include "common/pool.cuh"
#include "scan/lines.cuh"

static_assert(THREADS == WARPGROUP && 32 * SPAN == PADDED, "a warp takes a whole token");
static_assert(STEP_TOKENS <= 2 * GROUP_WARPS, "and two at most");

#if POOL_TYPE == 0
using Pooled = float;
#elif POOL_TYPE == 1
using Pooled = bf16;
#else
using Pooled = f16;
#endif

constexpr bool IS_ALWAYS_POOLED = POOL_TYPE || TRANSPOSED;  // only plain float32 states come without a pool

// A thread's keys come in runs of 16 bytes of the state, so in 16 bits its share is other keys than `place_of` says.
constexpr int KEY_RUN = sizeof(Pooled) == 2 && SHARE >= 8 ? 8 : 4;

DEVICE int key_of(int i, int member = member_index()) { return (i / KEY_RUN * TEAM + member) * KEY_RUN + i % KEY_RUN; }

// Where a key lies in shared memory, so that `own_share` finds it.
DEVICE int shared_place(u32 key) {
  u32 member = key / KEY_RUN % TEAM, i = key / (KEY_RUN * TEAM) * KEY_RUN + key % KEY_RUN;
  return (i / 4 * TEAM + member) * 4 + i % 4;
}

// A thread's part of a state, as the runs in which it lies in memory.
struct StoredLines {
  static constexpr int LENGTH = TRANSPOSED ? LINES : KEY_RUN, RUNS = LINES * SHARE / LENGTH;
  using Run = Stored<Pooled, LENGTH>;

  int top;
  Run runs[RUNS];

  DEVICE static int line(int run, int j) { return TRANSPOSED ? j : run * LENGTH / SHARE; }

  DEVICE static int entry(int run, int j) { return TRANSPOSED ? run : run * LENGTH % SHARE + j; }

  // Of the thread's first run in the state, and of any run from that.
  DEVICE int offset() const { return state_offset(top, key_of(0), TRANSPOSED); }

  DEVICE static int distance(int run) { return state_offset(line(run, 0), key_of(entry(run, 0), 0), TRANSPOSED); }

  DEVICE bool inside(int run, int j) const {
    return N == PADDED || (top + line(run, j) < N && key_of(entry(run, j)) < N);
  }

  DEVICE static bool moves_in_runs(const Pooled* state) { return N % LENGTH == 0 && u64(state) % 16 == 0; }

  // A null state is zeros.
  DEVICE void load(const Pooled* state) {
    if ((IS_ALWAYS_POOLED || state) && moves_in_runs(state)) {
      UNROLL
      for (int run = 0; run < RUNS; run++)
        runs[run] = inside(run, 0) ? Run::stream_in(state + offset() + distance(run)) : Run{};
      return;
    }
    UNROLL
    for (int run = 0; run < RUNS; run++) {
      runs[run] = {};
      UNROLL
      for (int j = 0; j < LENGTH; j++) {
        if (state && inside(run, j)) runs[run].insert(j, (state + offset())[distance(run) + j]);
      }
    }
  }

  DEVICE StateLines widened() const {
    StateLines S;
    UNROLL
    for (int i = 0; i < RUNS * LENGTH; i++) {
      S.line[line(i / LENGTH, i % LENGTH)].x[entry(i / LENGTH, i % LENGTH)] = runs[i / LENGTH][i % LENGTH];
    }
    return S;
  }

  // Entry i of neighbouring lines has the same noise, which saves time and adds no bias.
  template <class T = Pooled>
  DEVICE static Run rounded(const StateLines& S, int run, u32 noise) {
    auto x = [&](int j) { return j < LENGTH ? S.line[line(run, j)].x[entry(run, j)] : 0; };
    Run stored;
    UNROLL
    for (int word = 0; 4 * word < Run::BYTES; word++) {
      if constexpr (sizeof(T) == 2) {
        auto noisy = [&](int j) {
          return dithered(T{}, x(j), noise * golden_power(line(run, j) / 2 * SHARE + entry(run, j)));
        };
        stored.words.x[word] = cut_pair(T{}, noisy(2 * word), noisy(2 * word + 1));
      } else {
        stored.words.x[word] = as_bits(x(word));
      }
    }
    return stored;
  }

  // The noise comes from the lines' parts of y, which are finite only if all of the shares are.
  DEVICE void store(Pooled* state, const StateLines& S, const Lines& y) const {
    float sum = 0;
    UNROLL
    for (int l = 0; l < LINES; l++) sum += y.x[l];
    u32 noise = Noise(as_bits(sum) + as_bits(S.line[0].x[0])).bits;
    if (!is_finite(sum)) noise = 0;
    if (moves_in_runs(state)) {
      UNROLL
      for (int run = 0; run < RUNS; run++) {
        if (inside(run, 0)) rounded(S, run, noise).stream_out(state + offset() + distance(run));
      }
      return;
    }
    UNROLL
    for (int i = 0; i < RUNS * LENGTH; i++) {
      int run = i / LENGTH, j = i % LENGTH;
      if (inside(run, j)) (state + offset())[distance(run) + j] = rounded(S, run, noise).element(j);
    }
  }
};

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
    typename Io::Loaded loaded;
    if (warp < piece.length) loaded = io.load(token(warp));
    piece.slot = slot_of(call, piece.sequence);
    if (!piece.runs(call)) return io.blank();
    StoredLines stored = {piece.slice * OWNED + team_index() * LINES};
    stored.load(start());
    if (warp < piece.length) deposit(warp, loaded);
    if (int t = warp + GROUP_WARPS; t < piece.length) deposit(t, io.load(token(t)));
    sync_block();

    StateLines S = stored.widened();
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
