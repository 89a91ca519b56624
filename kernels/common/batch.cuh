// How the B T tokens of a call form sequences. Every operator's argument begins with this.
#pragma once
#include "common/block.cuh"

// Arrays that a call does not use are null.
struct Batch {
  const u8* mask;
  const void *offsets, *slots, *save_to;
  void* pool;  // [pool_size, ...], in place of the initial and the final states
  i64 pool_stride, pool_size;
  int offsets_wide, slots_wide, save_to_wide;
  int length, sequences, reverse;
};

DEVICE i64 read_index(const void* indices, bool wide, i64 i) {
  return wide ? static_cast<const i64*>(indices)[i] : static_cast<const int*>(indices)[i];
}

// A sequence's place among all B T tokens.
struct Span {
  i64 begin;
  int length;
};

// In a packed batch, the tokens past the last offset count as one more sequence. Offsets are clamped, not trusted.
DEVICE Span sequence_span(const Batch& call, int sequence) {
  if (!call.offsets) return {i64(sequence) * call.length, call.length};
  auto offset = [&](int i) {
    i64 given = i > call.sequences ? call.length : read_index(call.offsets, call.offsets_wide, i);
    return given < 0 ? 0 : given > call.length ? call.length : int(given);
  };
  int begin = offset(sequence);
  return {begin, max(offset(sequence + 1) - begin, 0)};
}

DEVICE int sequence_of(const Batch& call, i64 token) {
  if (!call.offsets) return token / call.length;
  int first = 0, last = call.sequences;
  while (first < last) {
    int middle = last - (last - first) / 2;
    if (read_index(call.offsets, call.offsets_wide, middle) <= token) {
      first = middle;
    } else {
      last = middle - 1;
    }
  }
  return first;
}

// Where a sequence's state lies. Negative if it is skipped, or is not a real sequence.
DEVICE i64 slot_of(const Batch& call, int sequence) {
  if (sequence < 0 || sequence >= call.sequences) return -1;
  return call.slots ? read_index(call.slots, call.slots_wide, sequence) : sequence;
}
