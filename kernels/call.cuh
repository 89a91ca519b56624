// The one argument of the WKV7 kernels. `_call.py` packs it, field for field.
#pragma once
#include "elements.cuh"

constexpr int N = HEAD_SIZE;
constexpr int CHECKPOINT_TOKENS = 64;

#if ELEMENT == 0
using Element = float;
#elif ELEMENT == 1
using Element = bf16;
#else
using Element = f16;
#endif

enum class DecayForm : int { factor, log, loglog, logit };

// One entry of a packed batch's schedule. A negative sequence marks an unused entry.
struct Job {
  int sequence, part;
};

// Arrays that a call does not use are null.
struct Call {
  // [B, T, H, N]; w and dw are float32 if `wide_w`
  const Element *r, *w, *k, *v, *a, *b, *dy;
  Element *y, *dr, *dw, *dk, *dv, *da, *db;
  // [sequences, H, N, N]
  const float *state, *dfinal;
  float *final, *dstate;
  float* history;  // [B, T / every, H, N, N]
  float* summary;  // [B, H, 2N, N]
  const u8* mask;
  const void *offsets, *slots;

  // What one launch leaves for another, in its own family's types.
  void* checkpoints;  // [B T / CHECKPOINT_TOKENS, H, N, N]
  void *u, *x;        // [B, T, H, N]: S a, and its gradient
  float* segments;    // [split_jobs, H, 2N, N]: each segment's summary, then its starting state
  Job* schedule;      // [jobs]
  float* batons;      // [sequences, H, N, N]: in a relay, the state that one leg leaves for the next
  int* arrivals;      // [sequences, H]: how many warps have finished their legs
  int* tickets;       // how many of a relay's blocks have started

  i64 state_stride, pool_size, offsets_wide, slots_wide;
  int length, heads, sequences;
  DecayForm decay;
  int wide_w, reverse, every;
  int longest_unsplit, segment_length;  // a longer sequence runs as segments, or as legs, of this length
  int jobs, split_jobs;
  int stepped;  // scan_step.cu takes the sequences of one token

  DEVICE const float* w32() const { return reinterpret_cast<const float*>(w); }

  DEVICE float* dw32() const { return reinterpret_cast<float*>(dw); }
};

// Shared memory, whose size `_programs.py` has to know before the kernel is compiled.
template <class Layout>
DEVICE Layout& shared() {
  static_assert(sizeof(Layout) == SHARED_BYTES, "_programs.py disagrees about the size of shared memory");
  return *static_cast<Layout*>(shared_memory());
}

DEVICE int lane_index() { return u32(thread_index()) % 32; }

// The whole warp must ask.
DEVICE int warp_index() { return uniform(thread_index() / 32); }

DEVICE int ceil_div(int x, int y) { return (u32(x) + y - 1) / u32(y); }
