// A few tokens a sequence (scan/step.cuh), on WKV7's own inputs.
#include "scan/step.cuh"

struct Io {
  // What a token's operands leave for its result.
  struct alignas(16) Kept {};

  const Call& call;
  const Piece& piece;

  DEVICE void blank() const { piece.blank(call, call.y); }

  struct Loaded {
    Raw r, k, v, a, b;
    MaybeWide w;
  };

  static constexpr bool LOADS_TWO_AT_ONCE =
      sizeof(Pooled) == 2;  // a warp's two tokens, if there are registers for both

  DEVICE Loaded load(const Token& token) const {
    return {token.load(call.r), token.load(call.k),
            token.load(call.v), token.load(call.a),
            token.load(call.b), MaybeWide::load(call.w, call.wide_w, token.at, token.count, token.ALIGNED)};
  }

  DEVICE Operands make_operands(const Loaded& loaded, Kept&) const {
    Operands made = {widen(loaded.r), {}, widen(loaded.k), widen(loaded.v), widen(loaded.a), widen(loaded.b)};
    Channels w = loaded.w.widened(call.wide_w);
    each_exact_decay(call.decay, w.x, [&](int i, Decay decay) { made.d.x[i] = decay.d; });
    return made;
  }

  DEVICE void write(const Token& token, const Channels& y, const Kept&) const { token.write(call.y, y); }
};

KERNEL(THREADS, RESIDENT_BLOCKS) scan_step(const Call call) { step<Io>(call); }
