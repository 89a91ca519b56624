// A thread's SPAN neighbouring channels of one token, in float32, with arithmetic that reads as it does in NumPy.
#pragma once
#include "common/block.cuh"

struct Channels {
  float x[SPAN];
};

// The channels f(0), f(1), ...
template <class F>
DEVICE Channels channelwise(F f) {
  Channels out;
  UNROLL
  for (int i = 0; i < SPAN; i++) out.x[i] = f(i);
  return out;
}

DEVICE float channel(const Channels& p, int i) { return p.x[i]; }

DEVICE float channel(float p, int) { return p; }

// Either operand may be one number for all channels.
#define CHANNELWISE(op)                                                            \
  template <class P, class Q, class = decltype(channel(P{}, 0) * channel(Q{}, 0))> \
  DEVICE Channels operator op(const P& p, const Q& q) {                            \
    return channelwise([&](int i) { return channel(p, i) op channel(q, i); });     \
  }
CHANNELWISE(+)
CHANNELWISE(-)
CHANNELWISE(*)

DEVICE void operator+=(Channels& p, const Channels& q) { p = p + q; }

template <class T>
DEVICE Channels widen(const Vector<T, SPAN>& stored) {
  if constexpr (sizeof(T) == 4 || SPAN == 1) {
    return channelwise([&](int i) { return to_float(stored.x[i]); });
  } else {
    auto pairs = reinterpret_cast<const Vector<u32, (SPAN + 1) / 2>&>(stored);
    return channelwise([&](int i) { return pair_member(T{}, pairs.x[i / 2], i % 2); });
  }
}

template <class T>
DEVICE Vector<T, SPAN> narrow(const Channels& p) {
  Vector<T, SPAN> stored;
  UNROLL
  for (int i = 0; i < SPAN; i++) {
    if constexpr (sizeof(T) == 4 || SPAN == 1) {
      stored.x[i] = from_float<T>(p.x[i]);
    } else if (i % 2) {
      reinterpret_cast<u32*>(&stored)[i / 2] = pack_pair(T{}, p.x[i - 1], p.x[i]);
    }
  }
  return stored;
}

// The first `count` channels, and zeros for the rest. If `aligned`, it is all or none, and they move as one vector.
template <class T>
DEVICE Channels load_channels(const T* first, int count, bool aligned) {
  if (aligned) return widen(count > 0 ? vector_at<SPAN>(first) : Vector<T, SPAN>{});
  return channelwise([&](int i) { return i < count ? to_float(first[i]) : 0; });
}

template <class T>
DEVICE void store_channels(T* first, const Channels& p, int count, bool aligned) {
  if (aligned) {
    if (count > 0) vector_at<SPAN>(first) = narrow<T>(p);
    return;
  }
  UNROLL
  for (int i = 0; i < SPAN; i++) {
    if (i < count) first[i] = from_float<T>(p.x[i]);
  }
}

// Weights are of the element type, or float32 if they are `wide`.
DEVICE Channels load_weights(const void* array, bool wide, i64 at, int count, bool aligned) {
  if (wide) return load_channels(static_cast<const float*>(array) + at, count, aligned);
  return load_channels(static_cast<const Element*>(array) + at, count, aligned);
}
