// The four forms in which w gives the decay d.
#pragma once
#include "common/call.cuh"

constexpr float LOG2_E = 1.442695041f;
constexpr float LOGIT_SCALE = 0.606530660f;  // e^(-1/2)

struct Decay {
  float d, slope;  // slope = dd/dw
};

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// An error in a factor near 1 compounds over thousands of tokens, and the series rounds better there.
DEVICE float exp_near_one(float x) {
  return fabsf(x) < 0.03f ? fmaf(x, fmaf(x, fmaf(x, fmaf(x, 1.f / 24, 1.f / 6), 0.5f), 1), 1) : fast_exp(x);
}

// To float32 accuracy, and finite for every w that means a d from 0 to 1.
DEVICE Decay exact_decay(DecayForm form, float w) {
  if (form == DecayForm::factor) return {w, 1};
  float log_d = w, log_slope = 1;
  if (form == DecayForm::loglog) {
    log_d = log_slope = -fast_exp(w > 80 ? 80 : w);
  } else if (form == DecayForm::logit) {
    float odds = fast_exp(w < -80 ? 80 : -w), sigmoid = fast_reciprocal(1 + odds);
    log_d = -LOGIT_SCALE * sigmoid;
    log_slope = log_d * (odds * sigmoid);
  }
  float d = exp_near_one(log_d);
  return {d, d * log_slope};
}

// Calls f(i, decay) for each w[i]. Each form gets a loop of its own, with no branch inside.
template <int COUNT, class F>
DEVICE void each_exact_decay(DecayForm form, const float (&w)[COUNT], F f) {
  auto all = [&](DecayForm known) {
    UNROLL
    for (int i = 0; i < COUNT; i++) f(i, exact_decay(known, w[i]));
  };
  if (form == DecayForm::loglog) return all(DecayForm::loglog);
  if (form == DecayForm::logit) return all(DecayForm::logit);
  if (form == DecayForm::log) return all(DecayForm::log);
  all(DecayForm::factor);
}

// The tile kernels take logarithms to the base 2^LOG_UNIT (tile/decay.cuh says why).
constexpr float LOG_UNIT = 2.5f;

template <int COUNT>
struct LogDecays {
  float log_d[COUNT], slope[COUNT];  // slope = d(ln d)/dw
};

// For decays well above zero. Taking several at once spreads the cost of choosing the form.
template <int COUNT>
DEVICE LogDecays<COUNT> fast_log_decays(DecayForm form, const float (&w)[COUNT]) {
  constexpr float LOG_E = LOG2_E / LOG_UNIT, LOG2_OF_LOG_E = -0.793161722f;
  static_assert(LOG_UNIT == 2.5f, "which that logarithm is for");
  LogDecays<COUNT> out;
  if (form == DecayForm::loglog) {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      out.log_d[i] = -fast_exp2(fmaf(w[i], LOG2_E, LOG2_OF_LOG_E));
      out.slope[i] = out.log_d[i] * (1 / LOG_E);
    }
  } else if (form == DecayForm::logit) {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      constexpr float TO_SIGMOID = -1 / (LOGIT_SCALE * LOG_E);
      float odds = fast_exp(-w[i]);
      out.log_d[i] = fast_reciprocal(fmaf(odds, TO_SIGMOID, TO_SIGMOID));
      float sigmoid = out.log_d[i] * TO_SIGMOID;
      out.slope[i] = -LOGIT_SCALE * sigmoid * fminf(odds * sigmoid, 1);  // fminf drops the NaN of infinite odds
    }
  } else if (form == DecayForm::log) {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      out.log_d[i] = w[i] * LOG_E;
      out.slope[i] = 1;
    }
  } else {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      out.log_d[i] = fast_log2(w[i]) * (1 / LOG_UNIT);
      out.slope[i] = fast_reciprocal(w[i]);
    }
  }
  return out;
}

// Whether w and dw are float32.
DEVICE bool is_wide(const Call& call) { return sizeof(Element) == 4 || call.wide_w; }

DEVICE float read_w(const Call& call, i64 at) { return call.wide_w ? wide(call.w)[at] : to_float(call.w[at]); }
