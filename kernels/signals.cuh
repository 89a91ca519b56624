// How warps with different jobs hand one another buffers in shared memory.
#pragma once
#include "call.cuh"

// News about a ring of SIZE buffers, where item n lies in buffer n % SIZE. Of the WARPS that take part in an item's
// signal some post it and go on, and the others await it. A ring has one signal each way, so none is posted twice over.
template <int FIRST_BARRIER, int SIZE, int WARPS>
struct Signal {
  static constexpr int NEXT_BARRIER = FIRST_BARRIER + SIZE;
  static_assert(NEXT_BARRIER <= 16, "a block has 16 barriers");

  DEVICE static void post(u32 item) {
    sync_warp();
    arrive_at_barrier(FIRST_BARRIER + item % SIZE, 32 * WARPS);
  }

  DEVICE static void await(u32 item = 0) {
    sync_warp();
    wait_at_barrier(FIRST_BARRIER + item % SIZE, 32 * WARPS);
  }
};
