// A residual sum, the layer norm after it and the token shift after that. A block holds whole tokens, and a thread the
// same SPAN channels of each.
//
//   total = x + added      n = (total - mean) scale      y = n weight + bias      mixed[m] = y + (previous y - y)
//   mix[m]
//
// `total` and `y` are rounded as if they had been stored, so a sequence gives the same bits however it is cut.
#pragma once
#include "common/batch.cuh"
#include "common/channels.cuh"
#include "model/row.cuh"

#if WIDE_RESIDUAL
using Residual = float;
#else
using Residual = Element;
#endif
#if WIDE_WEIGHTS
using Weight = float;
#else
using Weight = Element;
#endif

struct NormShift : Batch {
  const Residual *x, *dtotal;  // [B, T, C], as are the next three lines
  Residual *total, *dx;
  const Element *added, *dmixed[6];
  Element *dadded, *mixed[6];
  float* moments;                        // [B, T, 2]: mean and scale
  const Weight *weight, *bias, *mix[6];  // [C]
  const Element *last, *dfinal;          // [sequences, C]
  Element *final, *dlast;
  float* shares;  // [strips, 2 + MIXES, C]: parts of the gradients of weight, bias and mix, for common/sum.cu
  i64 tokens, strips, strip_length;
  float eps;
};

constexpr i64 NONE = -1;

// The threads that fill the last warp read the first channels again, write nothing and add nothing to a sum.
DEVICE bool owns_channels() { return THREADS * SPAN == WIDTH || thread_index() * SPAN < WIDTH; }

template <class T>
DEVICE T* own_channels(T* array, i64 row) {
  return array + row * WIDTH + (owns_channels() ? thread_index() * SPAN : 0);
}

template <class T>
DEVICE Stored<T, SPAN> load(const T* array, i64 row = 0) {
  return Stored<T, SPAN>::load(own_channels(array, row));
}

template <class T>
DEVICE Channels read(const T* array, i64 row = 0) {
  return widen(load(array, row));
}

template <class T>
DEVICE void write(T* array, i64 row, const Channels& p) {
  if (owns_channels()) narrow<T>(p).store(own_channels(array, row));
}

// This thread's part of the dot product of two rows.
template <class Q>
DEVICE float dot(const Channels& p, const Q& q) {
  float sum = 0;
  UNROLL
  for (int i = 0; i < SPAN; i++) sum = fmaf(p.x[i], channel(q, i), sum);
  return owns_channels() ? sum : 0;
}

struct alignas(8) Moments {
  float mean, scale;

  DEVICE static Moments& of(const NormShift& call, i64 token) {
    return reinterpret_cast<Moments*>(call.moments)[token];
  }

  DEVICE Channels standardise(const Channels& total) const { return (total - mean) * scale; }
};

DEVICE Raw affine(const Channels& n, const Channels& weight, const Channels& bias) {
  return narrow<Element>(channelwise([&](int i) { return fmaf(n.x[i], weight.x[i], bias.x[i]); }));
}

DEVICE bool is_unmasked(const NormShift& call, i64 token) { return !call.mask || call.mask[token]; }

DEVICE Element* in_pool(const NormShift& call, i64 slot) {
  return own_channels(static_cast<Element*>(call.pool) + slot * call.pool_stride, 0);
}

struct Sequence {
  int index;
  i64 begin, end, slot;

  DEVICE Sequence(const NormShift& call, int index) : index(index), slot(slot_of(call, index)) {
    Span span = sequence_span(call, index);
    begin = span.begin;
    end = span.begin + span.length;
  }

  DEVICE static Sequence of(const NormShift& call, i64 token) { return Sequence(call, sequence_of(call, token)); }

  DEVICE bool holds(i64 token) const { return begin <= token && token < end; }

  DEVICE bool is_live(const NormShift& call, i64 token) const {
    return slot >= 0 && holds(token) && is_unmasked(call, token);
  }

  // The first live token among `token`, `token + step` and so on. Only the far end is tested: given `holds(token)`,
  // NVRTC 13 drops the loop when it starts at `begin`.
  DEVICE i64 seek(const NormShift& call, i64 token, int step) const {
    ROLLED
    for (; step > 0 ? token < end : token >= begin; token += step) {
      if (is_unmasked(call, token)) return token;
    }
    return NONE;
  }

  // What comes before its first token. A slot may have any alignment.
  DEVICE Channels start(const NormShift& call) const {
    if (slot < 0 || !(call.last || call.pool)) return {};
    if (call.last) return read(call.last, index);
    if (slot >= call.pool_size) return channelwise([](int) { return as_float(0x7fc00000); });
    return load_channels(in_pool(call, slot), SPAN, u64(in_pool(call, slot)) % sizeof(Raw) == 0);
  }
};
