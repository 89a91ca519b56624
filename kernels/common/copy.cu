// Fills a contiguous array from a strided one of any type:  target[i] = Σ_t source[i, t].
//
// With one term this is a gather and a cast. Types are chosen at run time, so that one compile serves every call.
// A thread owns whole results and adds their terms in order, which keeps sums deterministic.
#include "common/elements.cuh"

constexpr int AXES = 4;

enum class Type : int {
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  bfloat16,
  float16,
  float32,
  float64
};

// Strides are in bytes.
struct Copy {
  const u8* source;
  void* target;
  i64 grid_threads, terms, term_stride;
  i64 shape[4], strides[4];
  Type source_type, target_type;
};

template <class T>
DEVICE T load(const u8* address) {
  return *reinterpret_cast<const T*>(address);
}

DEVICE i64 load_integer(const u8* address, Type type) {
  if (type == Type::boolean || type == Type::uint8) return load<u8>(address);
  if (type == Type::int8) return load<signed char>(address);
  if (type == Type::uint16) return load<u16>(address);
  if (type == Type::int16) return load<short>(address);
  if (type == Type::uint32) return load<u32>(address);
  if (type == Type::int32) return load<int>(address);
  return load<i64>(address);
}

DEVICE double load_real(const u8* address, Type type) {
  if (type == Type::bfloat16) return to_float(load<bf16>(address));
  if (type == Type::float16) return to_float(load<f16>(address));
  if (type == Type::float32) return load<float>(address);
  if (type == Type::float64) return load<double>(address);
  return load_integer(address, type);
}

DEVICE void store_real(void* target, i64 i, Type type, double x) {
  if (type == Type::boolean) static_cast<u8*>(target)[i] = x != 0;
  if (type == Type::bfloat16) static_cast<bf16*>(target)[i] = from_float<bf16>(x);
  if (type == Type::float16) static_cast<f16*>(target)[i] = from_float<f16>(x);
  if (type == Type::float32) static_cast<float*>(target)[i] = x;
  if (type == Type::float64) static_cast<double*>(target)[i] = x;
}

DEVICE const u8* first_term(const Copy& call, u64 i) {
  const u8* address = call.source;
  UNROLL
  for (int axis = AXES - 1; axis > 0; axis--) {
    address += i64(i % call.shape[axis]) * call.strides[axis];
    i /= call.shape[axis];
  }
  return address + i64(i) * call.strides[0];
}

KERNEL(THREADS, 1) common_copy(const Copy call) {
  i64 count = call.shape[0] * call.shape[1] * call.shape[2] * call.shape[3];
  for (i64 i = i64(block_index()) * THREADS + thread_index(); i < count; i += call.grid_threads) {
    const u8* address = first_term(call, i);
    if (call.target_type == Type::int32) {
      static_cast<int*>(call.target)[i] = load_integer(address, call.source_type);
    } else if (call.target_type == Type::int64) {
      static_cast<i64*>(call.target)[i] = load_integer(address, call.source_type);
    } else {
      double sum = call.terms ? load_real(address, call.source_type) : 0;
      for (i64 t = 1; t < call.terms; t++) sum += load_real(address + t * call.term_stride, call.source_type);
      store_real(call.target, i, call.target_type, sum);
    }
  }
}
