// Readies a relay (tokens.cuh): no block has started, and no warp has finished a leg.
#include "call.cuh"

KERNEL(THREADS, 1) relay(const Call call) {
  i64 head = i64(block_index()) * THREADS + thread_index();
  if (head < i64(call.sequences) * call.heads) call.arrivals[head] = 0;
  if (head == 0) *call.tickets = 0;
}
