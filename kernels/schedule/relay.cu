// Readies a relay (common/tokens.cuh): no block has started, and no warp has finished a leg.
#include "common/call.cuh"

KERNEL(THREADS, 1) schedule_relay(const Call call) {
  i64 head = i64(block_index()) * THREADS + thread_index();
  if (head < i64(call.sequences) * call.heads) call.arrivals[head] = 0;
  if (head == 0) *call.tickets = 0;
}
