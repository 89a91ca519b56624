// Makes WKV7's inputs, with w as the logarithm of the decay, and the bonus. Before a BACKWARD pass, finds dg and dy
// too.
#include "mix/strips.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) mix_operands(const StripsCall call) {
  Strip strip(call);
  Weights W = read_weights(call, strip.head), dW = {};
  strip.each_token([&](const Token& token, i64 row) {
    Raw r = token.load(call.r), w = token.load(call.w), k = token.load(call.k), rate = token.load(call.rate);
    Raw g = token.load(call.g, BACKWARD);
    auto y = KeptY::load(token, call.y, BACKWARD);
    Raw dout = token.load(call.dout, BACKWARD);
    RawValues values(call, token, BACKWARD || call.v_first);

    Keys keys(widen(k), widen(rate), W);
    token.write(call.made_w, log_decay(widen(w), W));
    token.write(call.made_k, keys.k);
    token.write(call.made_a, keys.a());
    token.write(call.made_b, keys.b());
    float bonus = bonus_of(widen(r), keys.k, W);
    Channels v = values.mixed(call, W);
    if (call.v_first) token.write(call.made_v, v);
    if (!BACKWARD) {
      if (token.count == N) call.bonus[row] = bonus;
      return;
    }

    Normalized norm(KeptY::restore(y), call.eps);
    token.write(call.dg, widen(dout) * ungated(norm, bonus, v, W));
    token.write(call.made_dy, gradient_of_y(widen(dout) * widen(g), norm, W, dW));
  });
  if (!BACKWARD) return;
  strip.write_share(dW, dW.norm_weight);
  strip.write_share(dW, dW.norm_bias);
}
