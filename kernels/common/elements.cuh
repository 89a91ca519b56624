// The element types of token arrays, on every GPU and without CUDA's headers.
#pragma once
#include "common/instructions.cuh"

struct bf16 {
  u16 bits;
};

struct f16 {
  u16 bits;
};

template <bool FIRST, class P, class Q>
struct Choice {
  using Type = P;
};

template <class P, class Q>
struct Choice<false, P, Q> {
  using Type = Q;
};

template <bool FIRST, class P, class Q>
using Either = typename Choice<FIRST, P, Q>::Type;

DEVICE float to_float(float x) { return x; }

DEVICE float to_float(bf16 x) { return as_float(u32(x.bits) << 16); }

DEVICE float to_float(f16 x) { return f16_to_float(x.bits); }

DEVICE float pair_member(bf16, u32 pair, bool second) { return as_float(second ? pair & 0xffff0000 : pair << 16); }

DEVICE float pair_member(f16, u32 pair, bool second) { return f16_to_float(u16(second ? pair >> 16 : pair)); }

template <class T>
DEVICE T from_float(float x) {
  return x;
}

template <>
DEVICE bf16 from_float<bf16>(float x) {
#if CAPABILITY >= 80
  return {u16(pack_bf16(x, 0))};
#else
  u32 bits = as_bits(x);
  return {u16(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};  // to nearest, ties to even
#endif
}

template <>
DEVICE f16 from_float<f16>(float x) {
  return {float_to_f16(x)};
}

template <class T>
DEVICE u32 pack_pair(T, float first, float second) {
  return from_float<T>(first).bits | u32(from_float<T>(second).bits) << 16;
}

#if CAPABILITY >= 80

DEVICE u32 pack_pair(bf16, float first, float second) { return pack_bf16(first, second); }

DEVICE u32 pack_pair(f16, float first, float second) { return pack_f16(first, second); }

#endif

// Neighbours in memory that move in one instruction.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Vector {
  T x[COUNT];
};

template <int COUNT, class T>
DEVICE Vector<T, COUNT>& vector_at(T* first) {
  return *reinterpret_cast<Vector<T, COUNT>*>(first);
}

template <int COUNT, class T>
DEVICE Vector<T, COUNT> vector_at(const T* first) {
  return *reinterpret_cast<const Vector<T, COUNT>*>(first);
}

// Neighbours as they were loaded. They stay in whole words, so that nothing waits for the load before they are wanted.
template <class T, int COUNT>
struct Stored {
  static constexpr int BYTES = sizeof(T) * COUNT;
  Vector<u32, (BYTES + 3) / 4> words;

  DEVICE static Stored load(const T* first) {
    if constexpr (BYTES < 4) {
      return {{{first->bits}}};
    } else {
      return *reinterpret_cast<const Stored*>(first);
    }
  }

  DEVICE void store(T* first) const {
    if constexpr (BYTES < 4) {
      first->bits = words.x[0];
    } else {
      *reinterpret_cast<Stored*>(first) = *this;
    }
  }

  // For what is not wanted again soon.
  DEVICE static Stored stream_in(const T* first) {
    if constexpr (BYTES != 8 && BYTES != 16) {
      return load(first);
    } else {
      Stored run;
      load_streaming(run.words.x, first);
      return run;
    }
  }

  DEVICE void stream_out(T* first) const {
    if constexpr (BYTES != 8 && BYTES != 16) {
      store(first);
    } else {
      store_streaming(first, words.x);
    }
  }

  DEVICE T element(int i) const {
    if constexpr (sizeof(T) == 4) {
      return as_float(words.x[i]);
    } else {
      return {u16(words.x[i / 2] >> i % 2 * 16)};
    }
  }

  // In place of a zero.
  DEVICE void insert(int i, T x) {
    if constexpr (sizeof(T) == 4) {
      words.x[i] = as_bits(x);
    } else {
      words.x[i / 2] |= u32(x.bits) << i % 2 * 16;
    }
  }

  DEVICE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return as_float(words.x[i]);
    } else {
      return pair_member(T{}, words.x[i / 2], i % 2);
    }
  }
};
