// Readies a relay (tokens.cuh): no warp has finished a leg yet.
#include "call.cuh"

KERNEL(THREADS, 1) relay(const Call call) {
  i64 head = i64(block_index()) * THREADS + thread_index();
  if (head < i64(call.sequences) * call.heads) call.arrivals[head] = 0;
}
