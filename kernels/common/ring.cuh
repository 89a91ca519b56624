// How warps with different jobs hand one another buffers in shared memory.
#pragma once
#include "common/call.cuh"

// A barrier for one group of warps. Only from sm_80 can a kernel have a second such group.
template <int WARPS, int GROUP = 1>
DEVICE void sync_group() {
  sync_warp();
  wait_at_barrier(GROUP, 32 * WARPS);
}

// Something that happens once to each item of a ring. POSTERS warps say so and go on, and WAITERS warps wait for that.
// Before sm_80 a block has only numbered barriers, at which those who wait also wait for one another.
template <int SIZE, int POSTERS, int WAITERS, int FIRST_BARRIER>
struct Event {
  u64 phases[SIZE];

  DEVICE void open() {
#if CAPABILITY >= 80
    if (thread_index() < SIZE) start_phases(&phases[thread_index()], 32 * POSTERS);
#endif
  }

  DEVICE void post(u32 item) {
    sync_warp();
#if CAPABILITY >= 80
    arrive_in_phase(&phases[item % SIZE]);
#else
    arrive_at_barrier(FIRST_BARRIER + item % SIZE, 32 * (POSTERS + WAITERS));
#endif
  }

  DEVICE void await(u32 item) {
#if CAPABILITY >= 80
    await_phase(&phases[item % SIZE], item / SIZE % 2);
    sync_warp();
#else
    sync_warp();
    wait_at_barrier(FIRST_BARRIER + item % SIZE, 32 * (POSTERS + WAITERS));
#endif
  }
};

// Item n lies in buffer n % SIZE. FILLERS warps fill it once item n - SIZE has been used, and then USERS warps use it.
template <class Buffer, int SIZE, int FILLERS, int USERS>
struct Ring {
  Buffer buffers[SIZE];
  Event<SIZE, FILLERS, USERS, 2> filled;
  Event<SIZE, USERS, FILLERS, 2 + SIZE> used;

  DEVICE Buffer& operator[](u32 item) { return buffers[item % SIZE]; }

  // For the whole block, before anything else.
  DEVICE void open() {
    filled.open();
    used.open();
    sync_block();
  }
};
