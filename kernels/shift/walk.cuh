// How the token shift's kernels share out a batch. A thread keeps the same channels, and has one of two jobs:
//
//   a strip      `strip_length` consecutive positions, in the order in which their sequences take them
//   an ending    what follows the last live token of one sequence
//
// A kernel is built for up to MOST_MIXES mixes, and a width that is a multiple of SPAN.
#pragma once
#include "common/batch.cuh"
#include "common/channels.cuh"

struct ShiftCall : Batch {
  const Element *x, *dmixed[8];  // [B, T, C]
  Element *mixed[8], *dx;
  const Element *last, *dfinal;  // [sequences, C]
  Element *final, *dlast;
  const void* mix;  // [M, C], in float32 if `wide_mix`
  float* shares;    // [strips, M, C]: parts of its gradient, for common/sum.cu
  i64 tokens, strips;
  int width, mixes, wide_mix, strip_length;
  int writes_pool;  // whether this is the second of the two launches on a pool
};

constexpr i64 NONE = -1;

DEVICE bool is_live(const ShiftCall& call, i64 token) { return !call.mask || call.mask[token]; }

struct Sequence {
  int index;
  Span span;

  DEVICE Sequence(const ShiftCall& call, int index) : index(index), span(sequence_span(call, index)) {}

  DEVICE i64 end() const { return span.begin + span.length; }

  DEVICE i64 token(const ShiftCall& call, i64 position) const {
    return call.reverse ? span.begin + (end() - 1 - position) : position;
  }

  // The nearest live token before a position.
  DEVICE i64 before(const ShiftCall& call, i64 position) const {
    while (--position >= span.begin) {
      if (is_live(call, token(call, position))) return token(call, position);
    }
    return NONE;
  }
};

struct Walk {
  const ShiftCall& call;
  i64 job;
  int first_channel;

  DEVICE explicit Walk(const ShiftCall& call) : call(call) {
    i64 thread = i64(block_index()) * THREADS + thread_index(), columns = ceil_div(call.width, SPAN);
    job = thread / columns;
    first_channel = thread % columns * SPAN;
  }

  DEVICE bool has_strip() const { return job < call.strips; }

  DEVICE i64 strip_end() const { return min((job + 1) * call.strip_length, call.tokens); }

  DEVICE bool has_ending() const { return !has_strip() && job - call.strips < call.sequences; }

  DEVICE Sequence ending() const { return Sequence(call, job - call.strips); }

  DEVICE i64 at(i64 row) const { return row * call.width + first_channel; }

  // A null array is zeros.
  DEVICE static Raw read(const Element* array, i64 at) { return array ? Raw::load(array + at) : Raw{}; }

  template <class T>
  DEVICE static void write(T* array, i64 at, const Channels& p) {
    if (array) narrow<T>(p).store(array + at);
  }

  DEVICE Element* in_pool(i64 slot) const {
    return static_cast<Element*>(call.pool) + slot * call.pool_stride + first_channel;
  }

  // A slot may have any alignment.
  DEVICE Channels read_slot(i64 slot) const {
    if (slot >= call.pool_size) return channelwise([](int) { return as_float(0x7fc00000); });
    const Element* first = in_pool(slot);
    return u64(first) % sizeof(Raw) ? load_channels(first, SPAN, false) : load_channels(first, SPAN, true);
  }

  DEVICE void write_slot(i64 slot, const Channels& x) const {
    store_channels(in_pool(slot), x, SPAN, u64(in_pool(slot)) % sizeof(Raw) == 0);
  }

  // Zeros for those past M.
  DEVICE void read_mixes(Channels (&mix)[MOST_MIXES]) const {
    MaybeWide loaded[MOST_MIXES];
    UNROLL
    for (int m = 0; m < MOST_MIXES; m++)
      loaded[m] = MaybeWide::load(call.mix, call.wide_mix, at(m), m < call.mixes, true);
    UNROLL
    for (int m = 0; m < MOST_MIXES; m++) mix[m] = loaded[m].widened(call.wide_mix);
  }

  // Calls skip(at) or take(at, load(at)) for each token of the strip, with the loads of GROUP tokens under way at once.
  // Before the first that it takes of each sequence, it calls open(sequence, the previous live token or NONE).
  template <class Open, class Load, class Take, class Skip>
  DEVICE void each_token(Open open, Load load, Take take, Skip skip) const {
    i64 position = job * call.strip_length, end = strip_end();
    while (position < end) {
      Sequence sequence(call, sequence_of(call, position));
      if (position < sequence.span.begin || position >= sequence.end()) {  // only with offsets out of order
        skip(at(position++));
        continue;
      }
      i64 stop = min(end, sequence.end()), first_live = slot_of(call, sequence.index) < 0 ? stop : position;
      while (first_live < stop && !is_live(call, sequence.token(call, first_live))) first_live++;
      for (; position < first_live; position++) skip(at(sequence.token(call, position)));
      if (position < stop) open(sequence.index, sequence.before(call, position));
      ROLLED
      for (; position < stop; position += GROUP) {
        auto token = [&](int i) { return sequence.token(call, min(position + i, stop - 1)); };
        decltype(load(0)) loaded[GROUP];
        UNROLL
        for (int i = 0; i < GROUP; i++) loaded[i] = load(at(token(i)));
        UNROLL
        for (int i = 0; i < GROUP; i++) {
          if (position + i >= stop) break;
          if (is_live(call, token(i))) {
            take(at(token(i)), loaded[i]);
          } else {
            skip(at(token(i)));
          }
        }
      }
      position = stop;
    }
  }
};
