// How the token shift's kernels share out a batch. A thread keeps the same channels, and has one of two jobs:
//
//   a strip      `strip_length` consecutive positions, in the order in which their sequences take them
//   an ending    what follows the last live token of one sequence
#pragma once
#include "common/batch.cuh"
#include "common/channels.cuh"

constexpr int MOST_MIXES = 8;  // and the width is a multiple of SPAN

struct ShiftCall : Batch {
  const Element *x, *dmixed[8];  // [B, T, C]
  Element *mixed[8], *dx;
  const Element *last, *dfinal;  // [sequences, C]
  Element *final, *dlast;
  const void* mix;  // [M, C], in float32 if `wide_mix`
  float* shares;    // [strips, M, C]: parts of its gradient, for common/sum.cu
  i64 tokens, strips;
  int width, mixes, wide_mix, strip_length;
};

constexpr i64 NONE = -1;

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
      if (!call.mask || call.mask[token(call, position)]) return token(call, position);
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

  DEVICE bool has_ending() const { return !has_strip() && job - call.strips < call.sequences; }

  DEVICE Sequence ending() const { return Sequence(call, job - call.strips); }

  // A null array is zeros to read, and nothing to write.
  template <class T>
  DEVICE Channels read(const T* array, i64 row) const {
    return load_channels(array + row * call.width + first_channel, array ? call.width - first_channel : 0, true);
  }

  template <class T>
  DEVICE void write(T* array, i64 row, const Channels& p) const {
    store_channels(array + row * call.width + first_channel, p, array ? call.width - first_channel : 0, true);
  }

  DEVICE void read_mixes(Channels (&mix)[MOST_MIXES]) const {
    UNROLL
    for (int m = 0; m < MOST_MIXES; m++) {
      int count = m < call.mixes ? call.width - first_channel : 0;
      mix[m] = load_weights(call.mix, call.wide_mix, i64(m) * call.width + first_channel, count, true);
    }
  }

  // Calls skip(token) or take(token) for each token of the strip. Before the first that it takes of each sequence, it
  // calls open(sequence, the previous live token or NONE).
  template <class Open, class Take, class Skip>
  DEVICE void each_token(Open open, Take take, Skip skip) const {
    i64 position = job * call.strip_length, end = min(position + call.strip_length, call.tokens);
    while (position < end) {
      Sequence sequence(call, sequence_of(call, position));
      if (position < sequence.span.begin || position >= sequence.end()) {  // only with offsets out of order
        skip(position++);
        continue;
      }
      bool real = slot_of(call, sequence.index) >= 0, opened = false;
      for (i64 stop = min(end, sequence.end()); position < stop; position++) {
        i64 token = sequence.token(call, position);
        if (!real || (call.mask && !call.mask[token])) {
          skip(token);
          continue;
        }
        if (!opened) open(sequence.index, sequence.before(call, position));
        opened = true;
        take(token);
      }
    }
  }
};
