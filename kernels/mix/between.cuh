// What passes between the time mix's small kernels and WKV7's.
//
// The norm undoes the size of y. So y, dy and the gradients of WKV7's inputs can be out of float16's range when `out`
// and the layer's gradients are not. Beside float16 tokens they are therefore bfloat16 or float32.
#pragma once
#include "mix/equations.cuh"

#ifndef BETWEEN
#define BETWEEN ELEMENT
#endif
using Between = ElementType<BETWEEN>;

// Each of WKV7's results lies over the array that it will become, unless it is wider.
constexpr bool IS_WIDER = sizeof(Between) > sizeof(Element);

struct StripsCall : MixCall {
  // [B, T, H, N]
  Element *made_w, *made_k, *made_v, *made_a, *made_b;
  Between* made_dy;
  const Between *wide_y, *wide_dr, *wide_dw, *wide_dk, *wide_dv, *wide_da, *wide_db;  // if IS_WIDER
  float* bonus;                                                                       // [B, T, H]
  i64 tokens;                                                                         // B T
  int strips;
};

DEVICE Stored<Between, SPAN> load_result(const Token& token, const Element* in_place, const Between* wider) {
  return token.load(IS_WIDER ? wider : reinterpret_cast<const Between*>(in_place));
}

// The backward pass has room for 16 bits of y. A float32 y is kept in float16, each head divided by a power of two
// near its size. The norm ignores a head's mean, so the mean holds that exponent, in steps far above its rounding.
struct KeptY {
  using Type = Either<IS_WIDER, Element, Between>;
  static constexpr float STEP = 1.f / 64;

  DEVICE static float nearest_integer(float x) { return int(x + 128.5f) - 128.f; }

  DEVICE static void write(const Token& token, Element* kept, const Channels& y) {
    float exponent = nearest_integer(0.5f * fast_log2(mean(y * y) + 1e-30f));
    token.write(kept, (y - mean(y)) * fast_exp2(-exponent) + exponent * STEP);
  }

  DEVICE static Stored<Type, SPAN> load(const Token& token, const Element* kept, bool wanted) {
    return token.load(reinterpret_cast<const Type*>(kept), wanted);
  }

  // y, but for its mean.
  DEVICE static Channels restore(const Stored<Type, SPAN>& stored) {
    Channels kept = widen(stored);
    return IS_WIDER ? kept * fast_exp2(nearest_integer(mean(kept) / STEP)) : kept;
  }

  DEVICE static float mean(const Channels& p) { return dot(p, 1.f) * (1.f / N); }
};
