// What the time mix does to one token of one head, before and after WKV7, and the gradients of that.
//
// A head's channels lie in LANES neighbouring lanes, which must all take part. Channels past N are zeros.
#pragma once
#include "common/channels.cuh"
#include "common/decay.cuh"
#include "mix/call.cuh"

constexpr int WEIGHTS = 8;
static_assert(LANES * SPAN >= N && LANES <= 32, "a head within a warp");

// A thread's channels of each weight, or of each one's gradient.
struct Weights {
  Channels w0, a0, k_k, k_a, r_k, norm_weight, norm_bias, v0;

  DEVICE Channels& operator[](int i) { return (&w0)[i]; }
};

DEVICE int first_channel() { return u32(thread_index()) % LANES * SPAN; }

// Each half chooses the type once for all eight.
struct LoadedWeights {
  MaybeWide each[WEIGHTS];

  DEVICE void load(const MixCall& call, int head) {
    const void* arrays[] = {call.w0, call.a0, call.k_k, call.k_a, call.r_k, call.norm_weight, call.norm_bias, call.v0};
    auto load_all = [&](bool wide) {
      UNROLL
      for (int i = 0; i < WEIGHTS; i++) {
        int count = i < WEIGHTS - 1 || call.v0 ? (N == LANES * SPAN ? SPAN : N - first_channel()) : 0;
        each[i] = MaybeWide::load(arrays[i], wide, i64(head) * N + first_channel(), count, N % SPAN == 0);
      }
    };
    if (call.wide_weights) return load_all(true);
    load_all(false);
  }

  DEVICE Weights widened(const MixCall& call) const {
    auto widen_all = [&](bool wide) {
      Weights W;
      UNROLL
      for (int i = 0; i < WEIGHTS; i++) W[i] = each[i].widened(wide);
      return W;
    };
    return call.wide_weights ? widen_all(true) : widen_all(false);
  }
};

DEVICE Weights read_weights(const MixCall& call, int head) {
  LoadedWeights loaded;
  loaded.load(call, head);
  return loaded.widened(call);
}

DEVICE float across_lanes(float x) {
  UNROLL
  for (int bit = 1; bit < LANES; bit *= 2) x += shuffle_xor(x, bit);
  return x;
}

// Over the whole head.
template <class Q>
DEVICE float dot(const Channels& p, const Q& q) {
  float sum = p.x[0] * channel(q, 0);
  UNROLL
  for (int i = 1; i < SPAN; i++) sum = fmaf(p.x[i], channel(q, i), sum);
  return across_lanes(sum);
}

DEVICE Channels without_padding(const Channels& p) {
  return channelwise([&](int i) { return N == LANES * SPAN || first_channel() + i < N ? p.x[i] : 0; });
}

// σ(bias + x). Not by `tanh.approx`, whose error is absolute: a key can be proportional to a gate that is nearly shut.
DEVICE Channels sigmoid(const Channels& bias, const Channels& x) {
  return channelwise([&](int i) { return fast_reciprocal(1 + fast_exp2(fmaf(x.x[i], -LOG2_E, bias.x[i] * -LOG2_E))); });
}

DEVICE Channels log_decay(const Channels& w, const Weights& W) { return -LOGIT_SCALE * sigmoid(W.w0, w); }

DEVICE Channels mixed_value(const Channels& v, const Channels& v_first, const Channels& v_gate, const Weights& W) {
  return v + (v_first - v) * sigmoid(W.v0, v_gate);
}

struct Keys {
  Channels c, kk, k;  // the rate, the unit key and the new key
  float inverse_norm;

  DEVICE Keys(const Channels& given, const Channels& rate, const Weights& W) {
    Channels scaled = given * W.k_k;
    inverse_norm = fast_rsqrt(fmaxf(dot(scaled, scaled), 1e-24f));
    c = sigmoid(W.a0, rate);
    kk = scaled * inverse_norm;
    k = given * growth(W);
  }

  DEVICE Channels growth(const Weights& W) const { return c * W.k_a + (1.f - W.k_a); }

  DEVICE Channels a() const { return -1.f * kk; }

  DEVICE Channels b() const { return kk * c; }
};

DEVICE float bonus_of(const Channels& r, const Channels& k, const Weights& W) { return dot(r * k, W.r_k); }

struct Normalized {
  Channels y;
  float inverse_deviation;

  DEVICE Normalized(const Channels& given, float eps) {
    Channels centred = without_padding(given - dot(given, 1.f) * (1.f / N));
    inverse_deviation = fast_rsqrt(dot(centred, centred) * (1.f / N) + eps);
    y = centred * inverse_deviation;
  }
};

// `out`, before the gate g.
DEVICE Channels ungated(const Normalized& norm, float bonus, const Channels& v, const Weights& W) {
  return norm.y * W.norm_weight + W.norm_bias + bonus * v;
}

// The gradients. Each adds its token's share to `dW`, and `dungated` is dout g.

DEVICE Channels gradient_of_y(const Channels& dungated, const Normalized& norm, const Weights& W, Weights& dW) {
  dW.norm_weight += dungated * norm.y;
  dW.norm_bias += dungated;
  Channels dnorm = dungated * W.norm_weight;
  float mean = dot(dnorm, 1.f) * (1.f / N), along = dot(dnorm, norm.y) * (1.f / N);
  return (dnorm - mean - norm.y * along) * norm.inverse_deviation;
}

struct ValueGradients {
  Channels dv, dv_first, dv_gate;

  DEVICE ValueGradients(const Channels& dmixed, const Channels& v, const Channels& v_first, const Channels& v_gate,
                        const Weights& W, Weights& dW) {
    dv_first = dmixed * sigmoid(W.v0, v_gate);
    dv = dmixed - dv_first;
    dv_gate = dv * (v_first - v) * sigmoid(W.v0, v_gate);
    dW.v0 += dv_gate;
  }
};

// Those of WKV7's r, k, a and b, and of the bonus.
struct OperandGradients {
  Channels dr, dk, da, db;
  float dbonus;
};

struct InputGradients {
  Channels dr, dk, drate;

  DEVICE InputGradients(const OperandGradients& of, const Channels& r, const Channels& k, const Keys& keys,
                        const Weights& W, Weights& dW) {
    Channels through_bonus = of.dbonus * r, dnew = of.dk + through_bonus * W.r_k;
    dr = of.dr + of.dbonus * W.r_k * keys.k;
    dW.r_k += through_bonus * keys.k;

    Channels dkk = of.db * keys.c - of.da;
    Channels dscaled = (dkk - keys.kk * dot(dkk, keys.kk)) * keys.inverse_norm;
    dk = dnew * keys.growth(W) + dscaled * W.k_k;
    dW.k_k += dscaled * k;

    Channels dgrowth = dnew * k, shortfall = keys.c - 1.f;
    dW.k_a += dgrowth * shortfall;
    drate = (of.db * keys.kk + dgrowth * W.k_a) * (-1.f * keys.c * shortfall);
    dW.a0 += drate;
  }
};
