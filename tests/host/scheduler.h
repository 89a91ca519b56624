// What the emulated instructions need from the scheduler.
#pragma once

#include <cstddef>

namespace emulator {

constexpr int WARP = 32, MAX_THREADS = 1024;

// A collective. `complete` runs once, when every lane has arrived, on what the lanes have left for it.
struct Collective {
  const char* name;
  void (*complete)();
  bool needs_every_lane;
};

extern int thread, block;
extern unsigned live_lanes;  // of the running warp
extern unsigned char* shared;
extern size_t shared_bytes;

// Suspends this thread until the rest of its warp arrives.
void meet(const Collective& collective, int line);

constexpr int EVERY_THREAD = 0;  // that has not returned
constexpr int UNTIL_WOKEN = -1;  // in place of a barrier

struct Arrival {
  int barrier, threads;
  bool waits;
};

// Counts this warp in at one of the block's barriers and, if it waits, suspends it until the barrier opens.
void meet_at_barrier(Arrival arrival, int line);

void wake_warps();

// Ends this thread, if the launch is to show only what a kernel does while the one before it may still run.
void pass_the_wait();

// Abandons the launch.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// Defined beside the instructions: drops what the previous block left in flight.
void begin_block();

}  // namespace emulator
