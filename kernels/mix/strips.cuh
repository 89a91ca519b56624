// How the kernels that run apart from WKV7 share out tokens. A thread keeps the same channels of the same head, and
// takes every `strips`-th token. So it reads its weights once, and sums its share of their gradients in registers.
#pragma once
#include "mix/between.cuh"

DEVICE bool is_live(const StripsCall& call, i64 token) {
  if (call.mask && !call.mask[token]) return false;
  if (call.slots) return slot_of(call, sequence_of(call, token)) >= 0;
  return !call.offsets || token < sequence_span(call, call.sequences).begin;
}

struct Strip {
  const StripsCall& call;
  i64 strip;
  int head;

  DEVICE explicit Strip(const StripsCall& call) : call(call) {
    i64 index = (i64(block_index()) * THREADS + thread_index()) / LANES;
    strip = index / call.heads;
    head = index % call.heads;
  }

  // Calls f(token, its place in a [B, T, H] array). Every thread goes round equally often, since lanes exchange sums.
  template <class F>
  DEVICE void each_token(F f) const {
    ROLLED
    for (i64 first = 0; first < call.tokens; first += call.strips) {
      i64 token = first + strip;
      bool real = strip < call.strips && token < call.tokens;
      f(Token{(token * call.heads + head) * N + first_channel(), real ? N - first_channel() : 0,
              real && is_live(call, token)},
        token * call.heads + head);
    }
  }

  DEVICE void write_share(Weights& dW, const Channels& sum) const {
    float* share = call.shares + ((strip * WEIGHTS + (&sum - &dW[0])) * call.heads + head) * N + first_channel();
    store_channels(share, sum, strip < call.strips ? N - first_channel() : 0, N % SPAN == 0);
  }
};

// A kernel asks for all of a token's arrays before it uses any, and with no branch between, so that it waits once.
struct RawValues {
  Raw v, v_first, v_gate;

  DEVICE RawValues(const StripsCall& call, const Token& token, bool needs_v = true)
      : v(token.load(call.v, needs_v)),
        v_first(token.load(call.v_first, call.v_first)),
        v_gate(token.load(call.v_gate, call.v_first)) {}

  DEVICE Channels mixed(const StripsCall& call, const Weights& W) const {
    return call.v_first ? mixed_value(widen(v), widen(v_first), widen(v_gate), W) : widen(v);
  }
};
