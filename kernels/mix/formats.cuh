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

  DEVICE static DecayForm decay(const Call&) { return DecayForm::logit; }

  DEVICE static bool wide_w(const Call&) { return false; }
};
