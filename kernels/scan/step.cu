// A few tokens a sequence (scan/step.cuh), on WKV7's own inputs.
#include "scan/step.cuh"

struct Io {
  // What a token's operands leave for its result.
  struct alignas(16) Kept {};

  const Call& call;
  const Piece& piece;

  DEVICE void blank() const { piece.blank(call, call.y); }

  DEVICE Operands make_operands(const Token& token, Kept&) const {
    Operands made = {token.read(call.r), {}, token.read(call.k), token.read(call.v), token.read(call.a),
                     token.read(call.b)};
    Channels w = is_wide(call) ? token.read(wide(call.w)) : token.read(call.w);
    each_exact_decay(call.decay, w.x, [&](int i, Decay decay) { made.d.x[i] = decay.d; });
    return made;
  }

  DEVICE void write(const Token& token, const Channels& y, const Kept&) const { token.write(call.y, y); }
};

KERNEL(THREADS, RESIDENT_BLOCKS) scan_step(const Call call) { step<Io>(call); }
