// How the scan kernels' producers, a second warpgroup, bring chunks of tokens to the consumers through STAGES buffers.
#pragma once
#include "common/ring.cuh"
#include "scan/lines.cuh"

constexpr int CHUNK = 8;  // tokens

template <class Stage>
using Stages = Ring<Stage, STAGES, GROUP_WARPS, GROUP_WARPS>;

DEVICE bool is_producer() { return warp_index() < GROUP_WARPS; }

// Whether every token is live. Moves then need no predicates, which halves their cost.
DEVICE bool is_whole(const Tokens& tokens) { return tokens.unmasked == (1 << CHUNK) - 1; }

template <class Stage>
DEVICE TokenShares token_shares(const Stage& chunk, int t) {
  return {own_share(chunk.r[t]), own_share(chunk.d[t]), own_share(chunk.k[t]), own_share(chunk.a[t]),
          own_share(chunk.b[t])};
}

// The warpgroup shares out WIDTH channels of a chunk. Calls f(which of this thread's runs, token, column).
template <int WIDTH, class F>
DEVICE void each_run(F f) {
  constexpr int RUNS = CHUNK * WIDTH / RUN;
  UNROLL
  for (int i = 0; i * WARPGROUP < RUNS; i++) {
    u32 index = i * WARPGROUP + index_in_warpgroup();
    if (RUNS % WARPGROUP == 0 || index < RUNS) f(i, index / (WIDTH / RUN), index % (WIDTH / RUN) * RUN);
  }
}

// WIDTH channels of a chunk on their way in.
template <class T, int WIDTH>
struct Incoming {
  Stored<T, RUN> runs[(CHUNK * WIDTH / RUN + WARPGROUP - 1) / WARPGROUP];

  // Padding and tokens that are not live arrive as zeros.
  template <bool WHOLE>
  DEVICE void fetch(const T* array, const Tokens& tokens, int first_channel = 0) {
    each_run<WIDTH>([&](int i, int t, int column) {
      runs[i] = {};
      if ((WHOLE || tokens.live(t)) && real_channel<WIDTH>(first_channel + column)) {
        runs[i] = Stored<T, RUN>::load(array + tokens.at(t, first_channel + column));
      }
    });
  }

  DEVICE void deposit(float (&rows)[CHUNK][WIDTH]) const {
    each_run<WIDTH>([&](int i, int t, int column) {
      Vector<float, RUN> run;
      UNROLL
      for (int j = 0; j < RUN; j++) run.x[j] = runs[i][j];
      vector_at<RUN>(&rows[t][column]) = run;
    });
  }
};

// The same for w, which arrives as the decay and its slope. A token that is not live does not decay.
template <int WIDTH>
struct IncomingDecay {
  Incoming<Element, WIDTH> narrow;
  Incoming<float, WIDTH> full;
  u32 unmasked;

  template <bool WHOLE>
  DEVICE void fetch(const Call& call, const Tokens& tokens, int first_channel = 0) {
    unmasked = tokens.unmasked;
    if (is_wide(call)) return full.template fetch<WHOLE>(wide(call.w), tokens, first_channel);
    narrow.template fetch<WHOLE>(call.w, tokens, first_channel);
  }

  DEVICE void deposit(const Call& call, float (&d)[CHUNK][WIDTH], float (*slopes)[WIDTH] = nullptr) const {
    each_run<WIDTH>([&](int i, int t, int column) {
      Vector<float, RUN> w, factors, slope;
      UNROLL
      for (int j = 0; j < RUN; j++) w.x[j] = is_wide(call) ? full.runs[i][j] : narrow.runs[i][j];
      each_exact_decay(call.decay, w.x, [&](int j, Decay decay) {
        factors.x[j] = unmasked >> t & 1 ? decay.d : 1;
        slope.x[j] = decay.slope;
      });
      vector_at<RUN>(&d[t][column]) = factors;
      if (slopes) vector_at<RUN>(&slopes[t][column]) = slope;
    });
  }
};

// Has a later fetch find its tokens in the cache.
template <int WIDTH, class T>
DEVICE void announce(const T* array, const Tokens& tokens, int first_channel = 0) {
  each_run<WIDTH>([&](int, int t, int column) {
    if (tokens.live(t) && real_channel<WIDTH>(first_channel + column)) {
      prefetch(array + tokens.at(t, first_channel + column));
    }
  });
}
