// The four forms in which w gives the decay d.
#pragma once
#include "call.cuh"

constexpr float LOG2_E = 1.442695041f, LN_2 = 0.693147181f;
constexpr float LOGIT_SCALE = 0.606530660f;  // e^(-1/2)

struct Decay {
  float d, slope;  // slope = dd/dw
};

// An error in a factor near 1 compounds over thousands of tokens, and the series rounds better there than expf does.
DEVICE float exp_near_one(float x) {
  return fabsf(x) < 0.03f ? fmaf(x, fmaf(x, fmaf(x, fmaf(x, 1.f / 24, 1.f / 6), 0.5f), 1), 1) : expf(x);
}

// To float32 accuracy, and finite for every w that means a d from 0 to 1.
DEVICE Decay exact_decay(DecayForm form, float w) {
  if (form == DecayForm::factor) return {w, 1};
  float log_d = w, log_slope = 1;
  if (form == DecayForm::loglog) {
    log_d = log_slope = -expf(w > 80 ? 80 : w);
  } else if (form == DecayForm::logit) {
    float odds = expf(w < -80 ? 80 : -w), sigmoid = fast_reciprocal(1 + odds);
    log_d = -LOGIT_SCALE * sigmoid;
    log_slope = log_d * (odds * sigmoid);
  }
  float d = exp_near_one(log_d);
  return {d, d * log_slope};
}

template <int COUNT>
struct LogDecays {
  float log2_d[COUNT], slope[COUNT];  // slope = d(ln d)/dw
};

// For decays well above zero. Taking several at once spreads the cost of choosing the form.
template <int COUNT>
DEVICE LogDecays<COUNT> fast_log_decays(DecayForm form, const float (&w)[COUNT]) {
  LogDecays<COUNT> out;
  auto each = [&](auto convert) {
    UNROLL
    for (int i = 0; i < COUNT; i++) convert(w[i], out.log2_d[i], out.slope[i]);
  };
  if (form == DecayForm::loglog) {
    each([](float w, float& log2_d, float& slope) {
      slope = -fast_exp2(w * LOG2_E);
      log2_d = slope * LOG2_E;
    });
  } else if (form == DecayForm::logit) {
    each([](float w, float& log2_d, float& slope) {
      float odds = fast_exp2(-w * LOG2_E), sigmoid = fast_reciprocal(1 + odds);
      log2_d = -LOGIT_SCALE * LOG2_E * sigmoid;
      slope = LN_2 * log2_d * fminf(odds * sigmoid, 1);  // fminf drops the NaN of infinite odds
    });
  } else if (form == DecayForm::log) {
    each([](float w, float& log2_d, float& slope) { log2_d = w * LOG2_E, slope = 1; });
  } else {
    each([](float w, float& log2_d, float& slope) { log2_d = fast_log2(w), slope = fast_reciprocal(w); });
  }
  return out;
}

DEVICE float read_w(const Call& call, i64 at) {
  return call.wide_w ? reinterpret_cast<const float*>(call.w)[at] : to_float(call.w[at]);
}

DEVICE void write_dw(const Call& call, i64 at, float dw) {
  if (call.wide_w) {
    reinterpret_cast<float*>(call.dw)[at] = dw;
  } else {
    call.dw[at] = from_float<Element>(dw);
  }
}
