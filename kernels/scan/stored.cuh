// How the step (scan/step.cuh) moves a state of one type and layout between memory and its lines.
#pragma once
#include "common/pool.cuh"
#include "scan/lines.cuh"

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

// With keys as rows, a warp's lines are a quarter of each row, and the cache would serve each quarter by itself. So if
// STAGED, the block moves whole rows between the pool and this copy in shared memory.
struct StagedState {
  static constexpr int LENGTH = 16 / sizeof(Pooled);
  alignas(16) Pooled elements[STAGED ? N * N : 1];

  // The rows that a team's members take at once lie eight apart. Permuting their quarters puts those in all banks.
  DEVICE Pooled* at(u32 offset) { return elements + (offset ^ offset / (8 * N) % 4 * (N / 4)); }

  template <class F>
  DEVICE void each_own(F f) {
    UNROLL
    for (int first = 0; first < N * N; first += THREADS * LENGTH) f(first + thread_index() * LENGTH);
  }

  DEVICE void fetch(const Pooled* state) {
#if STAGED
    each_own([&](int offset) { copy_async(at(offset), state + offset, true); });
    commit_copies();
#endif
  }

  // Before the barrier after which it is read.
  DEVICE void await() {
#if STAGED
    await_copies<0>();
#endif
  }

  // For the whole block.
  DEVICE void drain(Pooled* state) {
    sync_block();
    each_own([&](int offset) { Stored<Pooled, LENGTH>::load(at(offset)).stream_out(state + offset); });
    sync_block();
  }
};

// A thread's part of a state, as the runs in which it lies in memory.
struct StoredLines {
  static constexpr int LENGTH = TRANSPOSED ? LINES : KEY_RUN, RUNS = LINES * SHARE / LENGTH;
  using Run = Stored<Pooled, LENGTH>;

  StagedState& staged;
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
  DEVICE void start_load(const Pooled* state) {
    if (STAGED && moves_in_runs(state)) return staged.fetch(state);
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

  // Also a barrier for the whole block.
  DEVICE StateLines finish_load(const Pooled* state) {
    staged.await();
    sync_block();
    if (STAGED && moves_in_runs(state)) {
      UNROLL
      for (int run = 0; run < RUNS; run++) runs[run] = Run::load(staged.at(offset()) + distance(run));
    }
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
    if (STAGED && moves_in_runs(state)) {
      UNROLL
      for (int run = 0; run < RUNS; run++) rounded(S, run, noise).store(staged.at(offset()) + distance(run));
      return staged.drain(state);
    }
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
