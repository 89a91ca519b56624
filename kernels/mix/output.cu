// From WKV7's result and inputs to `out`, which may lie over y.
#include "mix/strips.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) mix_output(const MixCall call) {
  Strip strip(call);
  Weights W = read_weights(call, strip.head);
  strip.each_token([&](const Token& token) {
    Channels y = token.read(call.y), r = token.read(call.r), k = token.read(call.made_k), g = token.read(call.g);
    Channels v = token.read(call.v_first ? call.made_v : call.v);
    token.write(call.out, ungated(Normalized(y, call.eps), bonus_of(r, k, W), v, W) * g);
  });
}
