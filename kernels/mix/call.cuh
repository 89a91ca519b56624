// The argument of the time mix's kernels. Its r, w, k and v are the layer's own, and y is WKV7's result.
#pragma once
#include "common/call.cuh"

struct MixCall : Call {
  // [B, T, H, N]
  const Element *rate, *g, *v_first, *v_gate, *dout;
  Element *out, *drate, *dg, *dv_first, *dv_gate;
  // The same, for kernels that run apart from WKV7: its inputs, and the gradient of its result.
  Element *made_w, *made_k, *made_v, *made_a, *made_b, *made_dy;
  float* bonus;  // [B, T, H]
  // [H, N], in float32 if `wide_weights`
  const void *w0, *a0, *k_k, *k_a, *r_k, *norm_weight, *norm_bias, *v0;
  float* shares;  // [any, WEIGHTS, H, N]: parts of the weights' gradients, for common/sum.cu
  i64 tokens;     // B T
  int strips, wide_weights;
  float eps;
};
