// Makes WKV7's inputs, with w as the logarithm of the decay. Before a BACKWARD pass it also finds dg and dy.
#include "mix/strips.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) mix_operands(const MixCall call) {
  Strip strip(call);
  Weights W = read_weights(call, strip.head), dW = {};
  strip.each_token([&](const Token& token) {
    Channels w = token.read(call.w), k = token.read(call.k), rate = token.read(call.rate), r, g, y, dout;
    if (BACKWARD) {
      r = token.read(call.r);
      g = token.read(call.g);
      y = token.read(call.y);
      dout = token.read(call.dout);
    }
    Channels v = BACKWARD || call.v_first ? read_value(call, token, W) : Channels{};
    Keys keys(k, rate, W);
    token.write(call.made_w, log_decay(w, W));
    token.write(call.made_k, keys.k);
    token.write(call.made_a, keys.a());
    token.write(call.made_b, keys.b());
    if (call.v_first) token.write(call.made_v, v);
    if (!BACKWARD) return;

    Normalized norm(y, call.eps);
    token.write(call.dg, dout * ungated(norm, bonus_of(r, keys.k, W), v, W));
    token.write(call.made_dy, gradient_of_y(dout * g, norm, W, dW));
  });
  if (!BACKWARD) return;
  strip.write_share(dW, dW.norm_weight);
  strip.write_share(dW, dW.norm_bias);
}
