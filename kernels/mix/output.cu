// From WKV7's result, its values and the bonus to `out`, which may lie over y.
#include "mix/strips.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) mix_output(const StripsCall call) {
  Strip strip(call);
  Weights W = read_weights(call, strip.head);
  strip.each_token([&](const Token& token, i64 row) {
    auto y = load_result(token, call.y, call.wide_y);
    Raw g = token.load(call.g), v = token.load(call.v_first ? call.made_v : call.v);
    float bonus = token.live ? call.bonus[row] : 0;
    token.write(call.out, ungated(Normalized(widen(y), call.eps), bonus, widen(v), W) * widen(g));
    if (IS_WIDER && call.y) KeptY::write(token, call.y, widen(y));
  });
}
