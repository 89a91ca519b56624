// From the gradients of WKV7's inputs to those of the time mix's, in place. `da` may lie over `drate`.
#include "mix/strips.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) mix_gradients(const MixCall call) {
  Strip strip(call);
  Weights W = read_weights(call, strip.head), dW = {};
  strip.each_token([&](const Token& token) {
    OperandGradients of = {token.read(call.dr), token.read(call.dk), token.read(call.da), token.read(call.db)};
    Channels r = token.read(call.r), w = token.read(call.w), k = token.read(call.k), rate = token.read(call.rate);
    Channels dlog = token.read(call.dw), dv = token.read(call.dv),
             dungated = token.read(call.dout) * token.read(call.g);
    Channels v = token.read(call.v), v_first = v, v_gate = {};
    if (call.v_first) {
      v_first = token.read(call.v_first);
      v_gate = token.read(call.v_gate);
    }

    Keys keys(k, rate, W);
    of.dbonus = dot(dungated, mixed_value(v, v_first, v_gate, W));
    InputGradients inputs(of, r, k, keys, W, dW);
    token.write(call.dr, inputs.dr);
    token.write(call.dk, inputs.dk);
    token.write(call.drate, inputs.drate);

    Channels dw = dlog * log_decay(w, W) * (1.f - sigmoid(W.w0, w));
    dW.w0 += dw;
    token.write(call.dw, dw);

    dv += dungated * bonus_of(r, keys.k, W);
    if (!call.v_first) return token.write(call.dv, dv);
    ValueGradients values(dv, v, v_first, v_gate, W, dW);
    token.write(call.dv, values.dv);
    token.write(call.dv_first, values.dv_first);
    token.write(call.dv_gate, values.dv_gate);
  });
  strip.write_share(dW, dW.w0);
  strip.write_share(dW, dW.a0);
  strip.write_share(dW, dW.k_k);
  strip.write_share(dW, dW.k_a);
  strip.write_share(dW, dW.r_k);
  strip.write_share(dW, dW.v0);
}
