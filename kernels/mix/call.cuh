// The argument of the time mix's kernels. Its r, w, k and v are the layer's own, and y is WKV7's result.
#pragma once
#include "common/call.cuh"

struct MixCall : Call {
  // [B, T, H, N]
  const Element *rate, *g, *v_first, *v_gate, *dout;
  Element *out, *drate, *dg, *dv_first, *dv_gate;
  // [H, N], in float32 if `wide_weights`
  const void *w0, *a0, *k_k, *k_a, *r_k, *norm_weight, *norm_bias, *v0;
  float* shares;  // [any, WEIGHTS, H, N]: parts of the weights' gradients, for common/sum.cu
  int wide_weights;
  float eps;
};
