// The forward scan for sequences of up to STEP_TOKENS tokens, as in decoding and in checking drafts.
//
// Its time goes on moving the state, so it asks for that before anything else. While that is on its way, each warp
// makes one token's operands in shared memory. Then all four take their lines through the tokens (scan/lines.cuh), and
// each writes one token's result. How operands are made and results leave is up to the kernel's `Io`.
//
// It is built for one type and layout of state. In float32 it gives the bits of scan/sweep.cu.
#pragma once
#include "common/channels.cuh"
#include "common/pool.cuh"
#include "scan/lines.cuh"

static_assert(THREADS == WARPGROUP && 32 * SPAN == PADDED, "a warp takes a whole token");

#if POOL_TYPE == 0
using Pooled = float;
#elif POOL_TYPE == 1
using Pooled = bf16;
#else
using Pooled = f16;
#endif

// A thread's keys come in runs of 16 bytes of the state, so in 16 bits its share is other keys than `place_of` says.
constexpr int KEY_RUN = sizeof(Pooled) == 2 && SHARE >= 8 ? 8 : 4;

DEVICE int key_of(int i, int member = member_index()) { return (i / KEY_RUN * TEAM + member) * KEY_RUN + i % KEY_RUN; }

// Where a key lies in shared memory, so that `own_share` finds it.
DEVICE int shared_place(int key) {
  int member = key / KEY_RUN % TEAM, i = key / (KEY_RUN * TEAM) * KEY_RUN + key % KEY_RUN;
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
    if (moves_in_runs(state)) {
      UNROLL
      for (int run = 0; run < RUNS; run++)
        runs[run] = state && inside(run, 0) ? Run::load(state + offset() + distance(run)) : Run{};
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

  template <class T = Pooled>
  DEVICE static Run rounded(const StateLines& S, int run, u32 (&noise)[LINES]) {
    auto x = [&](int j) { return j < LENGTH ? S.line[line(run, j)].x[entry(run, j)] : 0; };
    Run stored;
    UNROLL
    for (int word = 0; 4 * word < Run::BYTES; word++) {
      if constexpr (sizeof(T) == 2) {
        auto noisy = [&](int j) { return dithered(T{}, x(j), noise[line(run, j % LENGTH)] *= GOLDEN); };
        float first = noisy(2 * word);
        stored.words.x[word] = cut_pair(T{}, first, noisy(2 * word + 1));
      } else {
        stored.words.x[word] = as_bits(x(word));
      }
    }
    return stored;
  }

  // The noise comes from each line's part of y, which is finite only if the whole share is.
  DEVICE void store(Pooled* state, const StateLines& S, const Lines& y) const {
    u32 noise[LINES];
    UNROLL
    for (int l = 0; l < LINES; l++) {
      noise[l] = is_finite(y.x[l]) ? scramble(as_bits(y.x[l]) + as_bits(S.line[l].x[0]) + thread_index()) : 0;
    }
    bool whole = moves_in_runs(state);
    UNROLL
    for (int run = 0; run < RUNS; run++) {
      Run stored = rounded(S, run, noise);
      if (whole && inside(run, 0)) stored.store(state + offset() + distance(run));
      if (whole) continue;
      UNROLL
      for (int j = 0; j < LENGTH; j++) {
        if (inside(run, j)) (state + offset())[distance(run) + j] = stored.element(j);
      }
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

  DEVICE void deposit(const Operands& operands, bool live) {
    UNROLL
    for (int i = 0; i < SPAN; i++) {
      int channel = SPAN * lane_index() + i, place = shared_place(channel);
      r[place] = operands.r.x[i];
      d[place] = live ? operands.d.x[i] : 1;
      k[place] = operands.k.x[i];
      a[place] = operands.a.x[i];
      b[place] = operands.b.x[i];
      v[channel] = operands.v.x[i];
    }
  }
};

DEVICE Channels own_channels(const float* padded) {
  return channelwise([&](int i) { return padded[SPAN * lane_index() + i]; });
}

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
    i64 save_slots[STEP_TOKENS];
  };

  const Call& call;
  const Piece& piece;
  const Io& io;
  Shared& memory;

  DEVICE Pooled* in_pool(i64 slot) const {
    return static_cast<Pooled*>(call.pool) + slot * call.pool_stride + i64(piece.head) * N * N;
  }

  // Without a pool, a state is plain float32.
  DEVICE const Pooled* start() const {
    return call.pool ? in_pool(piece.slot) : reinterpret_cast<const Pooled*>(piece.sequence_start(call, false));
  }

  DEVICE Pooled* end(int t) const {
    if (call.save_to) return memory.save_slots[t] < 0 ? nullptr : in_pool(memory.save_slots[t]);
    if (t < piece.length - 1) return nullptr;
    return call.pool ? in_pool(piece.slot) : reinterpret_cast<Pooled*>(piece.sequence_end(call, false));
  }

  // Calls f(t, the lane's channels of it) for this warp's tokens.
  template <class F>
  DEVICE void each_own_token(F f) const {
    ROLLED
    for (int t = warp_index(); t < piece.length; t += GROUP_WARPS) {
      i64 token = piece.token(call, t);
      int first = SPAN * lane_index();
      f(t, Token{(token * call.heads + piece.head) * N + first, N - first, !call.mask || call.mask[token]});
    }
  }

  DEVICE void run() const {
    int top = piece.slice * OWNED + team_index() * LINES;
    StoredLines stored = {top};
    stored.load(start());
    each_own_token([&](int t, const Token& token) {
      if (call.save_to && lane_index() == 0) memory.save_slots[t] = save_slot(call, piece.token(call, t));
      memory.tokens[t].deposit(io.make_operands(token, memory.kept[t]), token.live);
    });
    sync_block();

    StateLines S = stored.widened();
    ROLLED
    for (int t = 0; t < piece.length; t++) {
      StepToken& token = memory.tokens[t];
      TokenShares shares = {own_share(token.r), own_share(token.d), own_share(token.k), own_share(token.a),
                            own_share(token.b)};
      Results results = forward_token(S, shares, vector_at<LINES>(token.v + top));
      if (Pooled* state = end(t)) stored.store(state, S, results.output);
      write_team_sums(results.output, token.y + top);
      if (call.u && member_index() == 0) vector_at<LINES>(token.u + top) = results.solved;
    }
    sync_block();

    each_own_token([&](int t, Token token) {
      if (SPAN * lane_index() / OWNED != piece.slice) token.count = 0;
      io.write(token, own_channels(memory.tokens[t].y), memory.kept[t]);
      if (call.u) token.write(static_cast<float*>(call.u), own_channels(memory.tokens[t].u));
    });
  }
};

template <class Io, class Arguments>
DEVICE void step(const Arguments& call) {
  Piece piece = locate_sequence(call, block_index(), SLICES);
  if (!piece.stepped(call)) return;
  Io io = {call, piece};
  if (!piece.runs(call)) return io.blank();
  Step<Io>{call, piece, io, shared<typename Step<Io>::Shared>()}.run();
}
