// The time mix on a chunk in shared memory, as a producer warp of the tile kernels does it.
//
// The warp takes four tokens at a time, and a lane eight channels of one. Those are the 16 bytes that the same lane
// moves to and from global memory, so nothing here waits for another lane.
#pragma once
#include "mix/equations.cuh"
#include "tile/decay.cuh"

static_assert(N == 64 && SPAN == 8 && LANES == 8, "a block owns a whole head");

// A lane's channels of one of the chunk's tokens.
struct Row {
  const Tokens& tokens;
  int token;

  template <class T = Element>
  DEVICE Channels get(Tile<N>& tile) const {
    Vector<T, SPAN> stored = vector_at<SPAN>(reinterpret_cast<const T*>(&tile(token, first_channel())));
    return widen(stored);
  }

  template <class T>
  DEVICE void put(Tile<N>& tile, const Channels& p) const {
    vector_at<SPAN>(reinterpret_cast<T*>(&tile(token, first_channel()))) = narrow<T>(p);
  }

  // A token that is not live leaves as zeros.
  DEVICE void write(Element* array, const Channels& p) const {
    Vector<Element, SPAN> stored = narrow<Element>(p);
    Fragment run = select(tokens.live(token), reinterpret_cast<Fragment&>(stored), {});
    if (token < tokens.count) *reinterpret_cast<Fragment*>(array + tokens.at(token, first_channel())) = run;
  }
};

template <class F>
DEVICE void each_row(const Tokens& tokens, F f) {
  UNROLL_BY(ROW_UNROLL)
  for (int first = 0; first < CHUNK; first += 32 / LANES) f(Row{tokens, first + lane_index() / LANES});
}

// The head's weights, in halves of a lane's channels, so that a warp's loads cover all banks.
struct SharedWeights {
  Vector<float, 4> halves[WEIGHTS][2][LANES];

  DEVICE void fill(const MixCall& call, int head) {
    if (thread_index() >= LANES) return;
    Weights W = read_weights(call, head);
    UNROLL
    for (int i = 0; i < WEIGHTS * SPAN; i++) halves[i / 8][i / 4 % 2][thread_index()].x[i % 4] = W[i / 8].x[i % 8];
  }

  // The compiler drops the loads of those that go unused.
  DEVICE Weights load() const {
    Weights W;
    UNROLL
    for (int i = 0; i < WEIGHTS; i++) {
      Vector<float, 4> both[2] = {halves[i][0][lane_index() % LANES], halves[i][1][lane_index() % LANES]};
      W[i] = channelwise([&](int c) { return both[c / 4].x[c % 4]; });
    }
    return W;
  }
};

// A number for each token.
struct alignas(128) TokenNumbers {
  float of[CHUNK];

  DEVICE void put(const Row& row, float x) {
    if (first_channel() == 0) of[row.token] = x;
  }
};

// Until the operands are made, the tile of b holds the rate.
template <bool WITH_R>
DEVICE void fetch_keys(const MixCall& call, const Tokens& tokens, KeyTiles<N>& keys, Tile<N>& w) {
  w.fetch(call.w, tokens);
  keys.k.fetch(call.k, tokens);
  keys.b.fetch(call.rate, tokens);
  if (WITH_R) keys.r.fetch(call.r, tokens);
}

DEVICE void fetch_values(const MixCall& call, const Tokens& tokens, Tile<N>& v, Tile<N>& v_first, Tile<N>& v_gate) {
  v.fetch(call.v, tokens);
  if (!call.v_first) return;
  v_first.fetch(call.v_first, tokens);
  v_gate.fetch(call.v_gate, tokens);
}

DEVICE void make_values(const MixCall& call, const Tokens& tokens, const SharedWeights& weights, Tile<N>& v,
                        Tile<N>& v_first, Tile<N>& v_gate) {
  if (!call.v_first) return v.round_to_bf16();
  Weights W = weights.load();
  each_row(tokens, [&](Row row) { row.put<bf16>(v, mixed_value(row.get(v), row.get(v_first), row.get(v_gate), W)); });
}

template <bool WITH_BONUS>
DEVICE void make_keys(const Tokens& tokens, const SharedWeights& weights, KeyTiles<N>& tiles, Tile<N>& w,
                      TokenNumbers& bonus) {
  Weights W = weights.load();
  sync_warp();
  each_row(tokens, [&](Row row) {
    Channels logit = W.w0 + row.get(w);
    Keys keys(row.get(tiles.k), row.get(tiles.b), W);
    if (WITH_BONUS) bonus.put(row, bonus_of(row.get(tiles.r), keys.k, W));
    row.put<Format::W>(w, logit);
    row.put<Format::K>(tiles.k, keys.k);
    row.put<Format::AB>(tiles.a, keys.a());
    row.put<Format::AB>(tiles.b, keys.b());
  });
  sync_warp();
}
