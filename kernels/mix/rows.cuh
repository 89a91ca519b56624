// The time mix on a chunk in shared memory, as the tile kernels' warps do it.
//
// A warp takes a row of four tokens at a time, and a lane eight channels of one. Those are the 16 bytes that the same
// lane moves when its warp fetches a tile, so it need not wait for any other.
#pragma once
#include "mix/equations.cuh"
#include "tile/decay.cuh"

static_assert(N == 64 && SPAN == 8 && LANES == 8, "a block owns a whole head");

constexpr int ROW_WARPS = 4;  // so many take a whole chunk at once

template <class T>
DEVICE Channels widen_as(const Fragment& run) {
  return widen(Stored<T, SPAN>{{{run.x[0], run.x[1], run.x[2], run.x[3]}}});
}

template <class T>
DEVICE Fragment as_run(const Channels& p) {
  Vector<u32, 4> words = narrow<T>(p).words;
  return {{words.x[0], words.x[1], words.x[2], words.x[3]}};
}

// A lane's channels of one of a chunk's tokens, in any tile.
struct Row {
  int token;
  u32 offset;

  DEVICE explicit Row(int index)
      : token(4 * index + lane_index() / LANES), offset(tile_offset<N>(token, first_channel())) {}

  DEVICE Fragment& run(Tile<N>& tile) const { return reinterpret_cast<Fragment&>(tile.data[offset]); }

  template <class T = Element>
  DEVICE Channels get(Tile<N>& tile) const {
    Fragment stored = run(tile);
    return widen_as<T>(stored);
  }

  template <class T>
  DEVICE void put(Tile<N>& tile, const Channels& p) const {
    run(tile) = as_run<T>(p);
  }
};

// Rolled, because the instruction cache cannot keep up with more code.
template <class F>
DEVICE void each_row(F f) {
  ROLLED
  for (int index = 0; index < ROW_WARPS; index++) f(Row(index));
}

// The same channels in any [B, T, H, N] array.
struct Place {
  i64 at;
  bool inside, live;  // within the piece; and not masked either

  Place() = default;

  DEVICE Place(const Tokens& tokens, const Row& row)
      : at(tokens.at(row.token, first_channel())), inside(row.token < tokens.count), live(tokens.live(row.token)) {}

  // For token t of a piece. Nothing waits for the mask until `live` is used.
  DEVICE Place(const Call& call, const Piece& piece, int t) : inside(u32(t) < piece.length), live(inside) {
    at = (piece.token(call, t) * call.heads + piece.head) * N + first_channel();
    if (call.mask && inside) live = call.mask[piece.token(call, t)];
  }

  DEVICE Raw read(const Element* array) const { return live ? Raw::load(array + at) : Raw{}; }

  // A token that is not live leaves as zeros.
  DEVICE void write(Element* array, const Fragment& run) const {
    Fragment out = select(live, run, {});
    if (inside) *reinterpret_cast<Fragment*>(array + at) = out;
  }

  DEVICE void write(Element* array, const Channels& p) const { write(array, as_run<Element>(p)); }
};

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

template <bool WITH_BONUS>
DEVICE void make_keys(const SharedWeights& weights, KeyTiles<N>& tiles, Tile<N>& w, TokenNumbers& bonus) {
  Weights W = weights.load();
  sync_warp();
  each_row([&](Row row) {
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
