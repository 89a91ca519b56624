// The scan kernels' vocabulary: a state in float32 registers, and chunks of tokens in shared memory.
//
// A block owns OWNED lines of a state: rows in the sweeps, columns in scan_keys.cu. A team of eight lanes shares LINES
// of them, and each member holds an eighth of each, so that every number read from shared memory is used LINES times.
// Lines are padded with zeros to PADDED.
#pragma once
#include "decay.cuh"
#include "tokens.cuh"

constexpr int CHUNK = 8;  // tokens
constexpr int TEAM = 8, TEAMS = THREADS / TEAM;
constexpr int SHARE = PADDED / TEAM, OWNED = TEAMS * LINES;
constexpr int SLICES = (N + OWNED - 1) / OWNED;
static_assert(PADDED >= N && SHARE % 4 == 0, "a share is whole vectors");

// Neighbouring lanes are the same member of different teams, so they read the same addresses, which halves the cost.
DEVICE int member_index() { return lane_index() / 4; }

DEVICE int team_index() { return warp_index() * 4 + lane_index() % 4; }

DEVICE float from_teammate(float x, int member_bits) { return shuffle_xor(x, 4 * member_bits); }

DEVICE float team_sum(float x) {
  UNROLL
  for (int bit = 1; bit < TEAM; bit *= 2) x += from_teammate(x, bit);
  return x;
}

// One number for each of this thread's lines.
using Lines = Vector<float, LINES>;

DEVICE Lines& own_lines(float* owned) { return vector_at<LINES>(owned + team_index() * LINES); }

// Where entry i of this thread's share lies along a line.
DEVICE int place_of(int i) { return i / 4 * 4 * TEAM + member_index() * 4 + i % 4; }

// This thread's eighth of a vector.
struct Share {
  float x[SHARE];

  DEVICE float dot(const Share& other) const {
    float sum = x[0] * other.x[0];
    UNROLL
    for (int i = 1; i < SHARE; i++) sum = fmaf(x[i], other.x[i], sum);
    return sum;
  }
};

DEVICE Share own_share(const float* padded) {
  Share share;
  UNROLL
  for (int i = 0; i < SHARE; i += 4) {
    Vector<float, 4> four = vector_at<4>(padded + place_of(i));
    UNROLL
    for (int j = 0; j < 4; j++) share.x[i + j] = four.x[j];
  }
  return share;
}

struct alignas(16) Slab {
  Share line[LINES];

  // Calls f(entry, line, i).
  template <class F>
  DEVICE void each(F f) {
    UNROLL
    for (int l = 0; l < LINES; l++) {
      UNROLL
      for (int i = 0; i < SHARE; i++) f(line[l].x[i], l, i);
    }
  }

  // This member's part of each line's product with a vector.
  DEVICE Lines dot(const Share& vector) const {
    Lines sums;
    UNROLL
    for (int l = 0; l < LINES; l++) sums.x[l] = line[l].dot(vector);
    return sums;
  }

  // In what follows `first` is the team's first line, and a null state is zeros to read and nothing to write.
  DEVICE static bool inside(int line, int i) { return (N % OWNED == 0 || line < N) && (N == PADDED || place_of(i) < N); }

  DEVICE void load_columns(const float* state, int first) {
    each([&](float& x, int l, int i) { x = state && inside(first + l, i) ? state[place_of(i) * N + first + l] : 0; });
  }

  DEVICE void load_rows(const float* state, int first) {
    auto at = [&](int l, int i) { return state + (first + l) * N + place_of(i); };
    if (!state || N % 4 || u64(state) % 16) {
      return each([&](float& x, int l, int i) { x = state && inside(first + l, i) ? *at(l, i) : 0; });
    }
    Vector<float, 4> four;
    each([&](float& x, int l, int i) {
      if (i % 4 == 0) four = inside(first + l, i) ? vector_at<4>(at(l, i)) : Vector<float, 4>{};
      x = four.x[i % 4];
    });
  }

  DEVICE void store_rows(float* state, int first) {
    if (!state) return;
    auto at = [&](int l, int i) { return state + (first + l) * N + place_of(i); };
    if (N % 4 || u64(state) % 16) {
      return each([&](float& x, int l, int i) {
        if (inside(first + l, i)) *at(l, i) = x;
      });
    }
    Vector<float, 4> four;
    each([&](float& x, int l, int i) {
      four.x[i % 4] = x;
      if (i % 4 == 3 && inside(first + l, i)) vector_at<4>(at(l, i - 3)) = four;
    });
  }
};

// Channels move between global and shared memory in runs of this many.
constexpr int RUN = N % 4 ? 1 : 4;

// The block shares out WIDTH channels of a chunk. Calls f(which of this thread's runs, token, column).
template <int WIDTH, class F>
DEVICE void each_run(F f) {
  constexpr int RUNS = CHUNK * WIDTH / RUN;
  UNROLL
  for (int i = 0; i * THREADS < RUNS; i++) {
    u32 index = i * THREADS + thread_index();
    if (RUNS % THREADS == 0 || index < RUNS) f(i, index / (WIDTH / RUN), index % (WIDTH / RUN) * RUN);
  }
}

template <int WIDTH>
DEVICE bool real_channel(int channel) {
  return N % WIDTH == 0 || channel < N;
}

// WIDTH channels of a chunk on their way in. They wait in registers, unconverted, so that nothing stalls on the load.
template <class T, int WIDTH>
struct Incoming {
  Vector<T, RUN> runs[(CHUNK * WIDTH / RUN + THREADS - 1) / THREADS];

  // Padding, tokens that are not live and a null array all arrive as zeros.
  DEVICE void fetch(const T* array, const Tokens& tokens, int first_channel = 0) {
    each_run<WIDTH>([&](int i, int t, int column) {
      runs[i] = {};
      if (array && tokens.live(t) && real_channel<WIDTH>(first_channel + column)) {
        runs[i] = vector_at<RUN>(array + tokens.at(t, first_channel + column));
      }
    });
  }

  DEVICE void deposit(float (&rows)[CHUNK][WIDTH]) const {
    each_run<WIDTH>([&](int i, int t, int column) {
      Vector<float, RUN> run;
      UNROLL
      for (int j = 0; j < RUN; j++) run.x[j] = to_float(runs[i].x[j]);
      vector_at<RUN>(&rows[t][column]) = run;
    });
  }
};

// The same for w, which arrives as the decay and its slope. A token that is not live does not decay.
template <int WIDTH>
struct IncomingDecay {
  Incoming<Element, WIDTH> narrow;
  Incoming<float, WIDTH> wide;
  u32 unmasked;

  DEVICE static bool is_wide(const Call& call) { return sizeof(Element) == 4 || call.wide_w; }

  DEVICE void fetch(const Call& call, const Tokens& tokens, int first_channel = 0) {
    unmasked = tokens.unmasked;
    if (is_wide(call)) return wide.fetch(reinterpret_cast<const float*>(call.w), tokens, first_channel);
    narrow.fetch(call.w, tokens, first_channel);
  }

  DEVICE void deposit(const Call& call, float (&d)[CHUNK][WIDTH], float (*slopes)[WIDTH] = nullptr) const {
    each_run<WIDTH>([&](int i, int t, int column) {
      Vector<float, RUN> factors, slope;
      UNROLL
      for (int j = 0; j < RUN; j++) {
        Decay decay = exact_decay(call.decay, is_wide(call) ? wide.runs[i].x[j] : to_float(narrow.runs[i].x[j]));
        factors.x[j] = unmasked >> t & 1 ? decay.d : 1, slope.x[j] = decay.slope;
      }
      vector_at<RUN>(&d[t][column]) = factors;
      if (slopes) vector_at<RUN>(&slopes[t][column]) = slope;
    });
  }
};
