// A few tokens a sequence (scan/step.cuh), with the whole time mix around them.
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

  DEVICE Operands make_operands(const Token& token, Kept& kept) const {
    Channels r = token.read(call.r), w = token.read(call.w), k = token.read(call.k), rate = token.read(call.rate);
    Channels g = token.read(call.g), v = token.read(call.v);
    Channels v_first = token.read(call.v_first ? call.v_first : call.v), v_gate = token.read_if_given(call.v_gate);
    Weights W = read_weights(call, piece.head);

    v = mixed_value(v, v_first, v_gate, W);
    Keys keys(k, rate, W);
    Channels log_d = log_decay(w, W);
    kept.scale[lane_index()] = W.norm_weight * g;
    kept.shift[lane_index()] = (W.norm_bias + bonus_of(r, keys.k, W) * v) * g;
    return {r, channelwise([&](int i) { return exp_near_one(log_d.x[i]); }), keys.k, v, keys.a(), keys.b()};
  }

  DEVICE void write(const Token& token, const Channels& y, const Kept& kept) const {
    token.write(call.out, Normalized(y, call.eps).y * kept.scale[lane_index()] + kept.shift[lane_index()]);
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) mix_step(const MixCall call) { step<Io>(call); }
