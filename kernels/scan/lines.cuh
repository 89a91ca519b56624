// The scan kernels' vocabulary: a state in float32 registers.
//
// A warpgroup of four warps owns OWNED lines of a state: rows in the sweeps, columns in scan/keys.cu. A team of eight
// lanes shares LINES of them, and each member holds an eighth of each, so that every number that it reads is used LINES
// times. Lines are padded with zeros to PADDED.
#pragma once
#include "common/decay.cuh"
#include "common/tokens.cuh"

constexpr int WARPGROUP = 128, GROUP_WARPS = WARPGROUP / 32;
constexpr int TEAM = 8, TEAMS = WARPGROUP / TEAM;
constexpr int SHARE = PADDED / TEAM, OWNED = TEAMS * LINES;
constexpr int SLICES = (N + OWNED - 1) / OWNED;
static_assert(PADDED >= N && SHARE % 4 == 0, "a share is whole vectors");

// Channels move to and from global memory in runs of this many.
constexpr int RUN = N % 4 ? 1 : 4;

// Whether a channel, among those that are taken WIDTH at a time, is not padding.
template <int WIDTH>
DEVICE bool real_channel(int channel) {
  return N % WIDTH == 0 || channel < N;
}

DEVICE u32 index_in_warpgroup() { return u32(thread_index()) % WARPGROUP; }

// Teammates are MEMBER_STRIDE lanes apart. At 4, neighbouring lanes read the same shared memory, which halves its cost.
// At 1, they read neighbouring entries of a state in global memory.
DEVICE int member_index() { return index_in_warpgroup() / MEMBER_STRIDE % TEAM; }

DEVICE int team_index() {
  return index_in_warpgroup() / (TEAM * MEMBER_STRIDE) * MEMBER_STRIDE + index_in_warpgroup() % MEMBER_STRIDE;
}

DEVICE float from_teammate(float x, int member_bits) { return shuffle_xor(x, MEMBER_STRIDE * member_bits); }

DEVICE float team_sum(float x) {
  UNROLL
  for (int bit = 1; bit < TEAM; bit *= 2) x += from_teammate(x, bit);
  return x;
}

// One number for each of this thread's lines.
using Lines = Vector<float, LINES>;

DEVICE Lines& own_lines(float* owned) { return vector_at<LINES>(owned + team_index() * LINES); }

DEVICE Lines team_sums(Lines parts) {
  UNROLL
  for (int l = 0; l < LINES; l++) parts.x[l] = team_sum(parts.x[l]);
  return parts;
}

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

// This thread's shares of its team's lines.
struct StateLines {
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

  // Entry i of every line moves as one vector.
  template <class F>
  DEVICE void load_across(F read) {
    UNROLL
    for (int i = 0; i < SHARE; i++) {
      Lines across = read(i);
      UNROLL
      for (int l = 0; l < LINES; l++) line[l].x[i] = across.x[l];
    }
  }

  template <class F>
  DEVICE void store_across(F write) const {
    UNROLL
    for (int i = 0; i < SHARE; i++) {
      Lines across;
      UNROLL
      for (int l = 0; l < LINES; l++) across.x[l] = line[l].x[i];
      write(i, across);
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
  DEVICE static bool inside(int line, int i) {
    return (N % OWNED == 0 || line < N) && (N == PADDED || place_of(i) < N);
  }

  DEVICE void load_columns(const float* state, int first) {
    if (state && N % LINES == 0 && u64(state) % 16 == 0) {
      return load_across([&](int i) {
        return inside(first, i) ? vector_at<LINES>(state + state_offset(place_of(i), first)) : Lines{};
      });
    }
    each([&](float& x, int l, int i) {
      x = state && inside(first + l, i) ? state[state_offset(place_of(i), first + l)] : 0;
    });
  }

  DEVICE void store_columns(float* state, int first) {
    if (!state) return;
    each([&](float& x, int l, int i) {
      if (inside(first + l, i)) state[state_offset(place_of(i), first + l)] = x;
    });
  }

  DEVICE void load_rows(const float* state, int first) {
    auto at = [&](int l, int i) { return state + state_offset(first + l, place_of(i)); };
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
    auto at = [&](int l, int i) { return state + state_offset(first + l, place_of(i)); };
    if (N % 4 || u64(state) % 16) {
      return each([&](float& x, int l, int i) {
        if (inside(first + l, i)) *at(l, i) = x;
      });
    }
    each([&](float& x, int l, int i) {
      if (i % 4 == 0 && inside(first + l, i)) store_four(at(l, i), &x);
    });
  }
};

// The vectors of one token.
struct TokenShares {
  Share r, d, k, a, b;
};

struct Results {
  Lines solved, output;  // u or x; and this member's part of y or dv
};

//   u = S a    S ← S diag(d) + u bᵀ + v kᵀ    y = S r
DEVICE Lines solve(const StateLines& S, const Share& a) { return team_sums(S.dot(a)); }

DEVICE Results forward_token(StateLines& S, const TokenShares& token, const Lines& v, const Lines& u) {
  S.each([&](float& s, int l, int i) { s = fmaf(u.x[l], token.b.x[i], fmaf(v.x[l], token.k.x[i], s * token.d.x[i])); });
  return {u, S.dot(token.r)};
}

//   G = dS + dy rᵀ    x = G b    dv = G k    dS ← G diag(d) + x aᵀ
DEVICE Results adjoint_token(StateLines& G, const TokenShares& token, const Lines& dy) {
  G.each([&](float& g, int l, int i) { g = fmaf(dy.x[l], token.r.x[i], g); });
  Lines x = team_sums(G.dot(token.b)), dv = G.dot(token.k);
  G.each([&](float& g, int l, int i) { g = fmaf(x.x[l], token.a.x[i], g * token.d.x[i]); });
  return {x, dv};
}
