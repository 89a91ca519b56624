// The time mix as the `Io` of the step (scan/step.cuh).
#pragma once
#include "mix/equations.cuh"
#include "scan/step.cuh"

static_assert(SLICES == 1 && LANES == 32, "a block owns a whole head");

struct Io {
  // out = normalized y × scale + shift, since `ungated` is linear in that.
  struct alignas(16) Kept {
    Channels scale[LANES], shift[LANES];
  };

  const MixCall& call;
  const Piece& piece;

  DEVICE void blank() const { piece.blank(call, call.out); }

  struct Loaded {
    Raw r, w, k, v, rate, g, v_first, v_gate;
    LoadedWeights weights;
  };

  static constexpr bool LOADS_TWO_AT_ONCE = false;

  DEVICE void load_tokens(const Token& token, Loaded& loaded) const {
    loaded.r = token.load(call.r);
    loaded.w = token.load(call.w);
    loaded.k = token.load(call.k);
    loaded.v = token.load(call.v);
    loaded.rate = token.load(call.rate);
    loaded.g = token.load(call.g);
    if (call.v_first) {
      loaded.v_first = token.load(call.v_first);
      loaded.v_gate = token.load(call.v_gate);
    }
  }

  DEVICE Loaded load(const Token& token) const {
    Loaded loaded = {};
    load_tokens(token, loaded);
    loaded.weights.load(call, piece.head);
    return loaded;
  }

  DEVICE Operands make_operands(const Loaded& loaded, Kept& kept) const {
    Weights W = loaded.weights.widened(call);
    Channels r = widen(loaded.r), g = widen(loaded.g), log_d = log_decay(widen(loaded.w), W);
    Channels v = widen(loaded.v);
    if (call.v_first) v = mixed_value(v, widen(loaded.v_first), widen(loaded.v_gate), W);
    Keys keys(widen(loaded.k), widen(loaded.rate), W);
    kept.scale[lane_index()] = W.norm_weight * g;
    kept.shift[lane_index()] = (W.norm_bias + bonus_of(r, keys.k, W) * v) * g;
    return {r, channelwise([&](int i) { return exp_near_one(log_d.x[i]); }), keys.k, v, keys.a(), keys.b()};
  }

  DEVICE void write(const Token& token, const Channels& y, const Kept& kept) const {
    token.write(call.out, Normalized(y, call.eps).y * kept.scale[lane_index()] + kept.shift[lane_index()]);
  }
};
