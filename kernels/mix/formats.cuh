// What the tiles hold when the time mix makes WKV7's inputs in them (tile/formats.cuh is for the plain ones).
#pragma once
#include "mix/call.cuh"

// Operands are rounded again once they are scaled, so those that fit float16 take its three more bits.
struct Format {
  using W = f16;
  using K = Element;
  using AB = f16;
  using Result = bf16;

  static constexpr bool MAY_BE_STRONG = false;  // a logit's decay is above 0.54
  static constexpr bool ROTATES_A = false;      // here that would slow the backward pass

  DEVICE static DecayForm decay(const Call&) { return DecayForm::logit; }

  DEVICE static bool wide_w(const Call&) { return false; }

  DEVICE static float reread_w(const Call& base, i64 at, i64 channel) {
    auto& call = static_cast<const MixCall&>(base);
    float w0 = call.wide_weights ? static_cast<const float*>(call.w0)[channel]
                                 : to_float(static_cast<const Element*>(call.w0)[channel]);
    return to_float(from_float<W>(w0 + to_float(call.w[at])));
  }
};
