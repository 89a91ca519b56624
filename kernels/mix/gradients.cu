// From the gradients of WKV7's inputs to those of the time mix's, which may lie over them, and `drate` over `da`.
#include "mix/strips.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) mix_gradients(const StripsCall call) {
  Strip strip(call);
  Weights W = read_weights(call, strip.head), dW = {};
  strip.each_token([&](const Token& token, i64) {
    auto dr = load_result(token, call.dr, call.wide_dr), dk = load_result(token, call.dk, call.wide_dk);
    auto da = load_result(token, call.da, call.wide_da), db = load_result(token, call.db, call.wide_db);
    Raw r = token.load(call.r), w = token.load(call.w), k = token.load(call.k), rate = token.load(call.rate);
    auto dlog = load_result(token, call.dw, call.wide_dw), dv = load_result(token, call.dv, call.wide_dv);
    Raw dout = token.load(call.dout), g = token.load(call.g);
    RawValues given(call, token);

    Keys keys(widen(k), widen(rate), W);
    Channels dungated = widen(dout) * widen(g);
    OperandGradients of = {widen(dr), widen(dk), widen(da), widen(db), dot(dungated, given.mixed(call, W))};
    InputGradients inputs(of, widen(r), widen(k), keys, W, dW);
    token.write(call.dr, inputs.dr);
    token.write(call.dk, inputs.dk);
    token.write(call.drate, inputs.drate);

    Channels dw = widen(dlog) * log_decay(widen(w), W) * (1.f - sigmoid(W.w0, widen(w)));
    dW.w0 += dw;
    token.write(call.dw, dw);

    Channels dmixed = widen(dv) + dungated * bonus_of(widen(r), keys.k, W);
    if (!call.v_first) return token.write(call.dv, dmixed);
    ValueGradients values(dmixed, widen(given.v), widen(given.v_first), widen(given.v_gate), W, dW);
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
