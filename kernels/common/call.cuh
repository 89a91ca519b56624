// The one argument of the WKV7 kernels. Python reads its fields from the declaration below.
#pragma once
#include "common/batch.cuh"

constexpr int N = HEAD_SIZE;
constexpr int CHECKPOINT_TOKENS = 64;

// The type of y, dy and the gradients. The time mix takes them in one with more range than float16.
#ifndef RESULT
#define RESULT ELEMENT
#endif
using Result = ElementType<RESULT>;
constexpr bool RESULT_IS_F16 = RESULT == 2;

enum class DecayForm : int { factor, log, loglog, logit };

enum class PoolType : int { float32, bfloat16, float16 };

// One entry of a packed batch's schedule. A negative sequence marks an unused entry.
struct Job {
  int sequence, part;
};

struct Call : Batch {
  // [B, T, H, N]; w and dw are float32 if `wide_w`
  const Element *r, *w, *k, *v, *a, *b;
  const Result* dy;
  Result *y, *dr, *dw, *dk, *dv, *da, *db;
  // [sequences, H, N, N]
  const float *state, *dfinal;
  float *final, *dstate;
  float* history;  // [B, T / every, H, N, N]
  float* summary;  // [B, H, 2N, N]

  // What one launch leaves for another, in its own family's types.
  void* checkpoints;  // [B T / CHECKPOINT_TOKENS, H, N, N]
  void *u, *x;        // [B, T, H, N]: S a, and its gradient
  float* segments;    // [split_jobs, stretches, H, 2N, N]: each stretch's summary, then its starting state
  Job* schedule;      // [jobs]
  float* relayed;     // [sequences, H, N, N]: in a relay, the state that one leg leaves for the next
  int* arrivals;      // [sequences, H]: how many warps have finished their legs
  int* tickets;       // how many of a relay's blocks have started

  i64 state_stride;
  int heads;
  DecayForm decay;
  int wide_w, every;
  int longest_unsplit, segment_length;  // a longer sequence runs as segments, or as legs, of this length
  int jobs, split_jobs;
  int stretches;        // a segment is summarised in so many, side by side
  int longest_stepped;  // the step kernel takes the sequences of up to so many tokens
  PoolType pool_type;
  int transposed;  // whether the pool has keys as rows
};

// For w and dw, if `wide_w`.
DEVICE const float* wide(const Element* array) { return reinterpret_cast<const float*>(array); }

DEVICE float* wide(Result* array) { return reinterpret_cast<float*>(array); }

// Where an element lies in one head's state.
DEVICE int state_offset(int value, int key, bool transposed = false) {
  return transposed ? key * N + value : value * N + key;
}
