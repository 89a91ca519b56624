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

using Raw = Stored<Element, SPAN>;

template <class T>
DEVICE Channels widen(const Stored<T, SPAN>& stored) {
  return channelwise([&](int i) { return stored[i]; });
}

template <class T>
DEVICE Stored<T, SPAN> narrow(const Channels& p) {
  Stored<T, SPAN> stored;
  UNROLL
  for (int i = 0; 4 * i < stored.BYTES; i++) {
    if constexpr (sizeof(T) == 4) {
      stored.words.x[i] = as_bits(p.x[i]);
    } else {
      stored.words.x[i] = pack_pair(T{}, p.x[2 * i], p.x[(2 * i + 1) % SPAN]);
    }
  }
  return stored;
}

// The first `count` channels, and zeros for the rest. If `aligned`, it is all or none, and they move as one vector.
template <class T, int LENGTH = SPAN>
DEVICE Stored<T, LENGTH> load_stored(const T* first, int count, bool aligned) {
  Stored<T, LENGTH> stored = {};
  if (aligned) return count > 0 ? stored.load(first) : stored;
  UNROLL
  for (int i = 0; i < LENGTH; i++) {
    if (i < count) stored.insert(i, first[i]);
  }
  return stored;
}

template <class T>
DEVICE Channels load_channels(const T* first, int count, bool aligned) {
  return widen(load_stored(first, count, aligned));
}

template <class T>
DEVICE void store_channels(T* first, const Channels& p, int count, bool aligned) {
  if (aligned) {
    if (count > 0) narrow<T>(p).store(first);
    return;
  }
  UNROLL
  for (int i = 0; i < SPAN; i++) {
    if (i < count) first[i] = from_float<T>(p.x[i]);
  }
}

// Channels of an array that is of the element type, or float32 if it is `wide`, as they were loaded.
struct MaybeWide {
  Stored<float, SPAN> stored;

  DEVICE static MaybeWide load(const void* array, bool wide, i64 at, int count, bool aligned) {
    if (sizeof(Element) == 4 || wide) return {load_stored(static_cast<const float*>(array) + at, count, aligned)};
    Raw narrow = load_stored(static_cast<const Element*>(array) + at, count, aligned);
    MaybeWide loaded;
    UNROLL
    for (int i = 0; 4 * i < narrow.BYTES; i++) loaded.stored.words.x[i] = narrow.words.x[i];
    return loaded;
  }

  DEVICE Channels widened(bool wide) const {
    if (sizeof(Element) == 4 || wide) return widen(stored);
    return widen(reinterpret_cast<const Raw&>(stored));
  }
};

#ifdef HEAD_SIZE

// A thread's channels of one token, in any [B, T, H, N] array.
struct Token {
  static constexpr bool ALIGNED = HEAD_SIZE % SPAN == 0;
  i64 at;
  int count;  // of real channels
  bool live;

  // A token that is not live reads and writes zeros.
  template <class T>
  DEVICE Channels read(const T* array) const {
    return load_channels(array + at, live ? count : 0, ALIGNED);
  }

  // The same as it lies in memory.
  template <class T>
  DEVICE Stored<T, SPAN> load(const T* array, bool wanted = true) const {
    return load_stored(array + at, live && wanted ? count : 0, ALIGNED);
  }

  template <class T>
  DEVICE void write(T* array, const Channels& p) const {
    store_channels(array + at, live ? p : Channels{}, count, ALIGNED);
  }
};

#endif
