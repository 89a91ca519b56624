// Runs a grid on one host thread: blocks from the last to the first, and a block's threads as fibers.
//
// The schedule is as uneven as CUDA allows, so that a missing barrier gives a wrong result. A lane runs alone up to its
// next collective, a warp runs alone until a barrier stops it, and every other block takes both in reverse order.

#include "scheduler.h"

#include <execinfo.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cfenv>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <utility>

namespace emulator {

int thread, block;
unsigned live_lanes;
unsigned char* shared;
size_t shared_bytes;

struct Failure {
  char message[256];
  void* address;  // of a bad access
  void* frames[32];
  int depth;
};

namespace {

constexpr size_t STACK_BYTES = 256 << 10;
constexpr int BARRIERS = 16;
constexpr Collective BARRIER{"a barrier", nullptr, false};

// swapcontext makes a system call on every switch, so it only starts fibers. These five words switch between them.
using Context = void* [5];

struct Fiber {
  Context context, ending;
  const Collective* waits_at;  // null once it has returned
  int line;
};

// One bit for each warp.
struct Barrier {
  unsigned arrived, waiting;
  int threads;
};

Barrier barriers[BARRIERS];
unsigned asleep, woken;
Arrival latest_arrival;
Fiber fibers[MAX_THREADS];
Context scheduler;
int started_fibers;
void (*kernel)();
Failure* failure;
sigjmp_buf abandon;

[[gnu::noipa]] void jump(Context to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void transfer(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void suspend(const Collective* collective, int line) {
  fibers[thread].waits_at = collective;
  fibers[thread].line = line;
  transfer(fibers[thread].context, scheduler);
}

void fiber_main() {
  for (;;) {
    suspend(nullptr, 0);
    if (!__builtin_setjmp(fibers[thread].ending)) kernel();
  }
}

[[gnu::noipa]] void start_fiber() {
  static char* stacks = static_cast<char*>(
      mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  static ucontext_t start;
  thread = started_fibers++;
  getcontext(&start);
  // The lower quarter stays unmapped to catch overflow. Tops are staggered so that lanes use different cache sets.
  start.uc_stack.ss_sp = stacks + thread * STACK_BYTES + STACK_BYTES / 4;
  start.uc_stack.ss_size = STACK_BYTES / 4 * 3 - thread % WARP * 1152;
  mprotect(start.uc_stack.ss_sp, STACK_BYTES / 4 * 3, PROT_READ | PROT_WRITE);
  makecontext(&start, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// Runs the lanes that have not returned up to the next barrier, and says which those still are.
unsigned run_warp(int warp, unsigned lanes, bool reversed) {
  while (lanes) {
    const Fiber* leader = nullptr;
    for (int i = 0; i < WARP; i++) {
      const int lane = reversed ? WARP - 1 - i : i;
      if (!(lanes >> lane & 1)) continue;
      thread = warp * WARP + lane;
      Fiber& fiber = fibers[thread];
      transfer(scheduler, fiber.context);
      if (!fiber.waits_at) {
        lanes &= ~(1u << lane);
      } else if (!leader) {
        leader = &fiber;
      } else if (fiber.waits_at != leader->waits_at || fiber.line != leader->line) {
        fail("deadlock: it waits at %s on line %d, but thread %d at %s on line %d", fiber.waits_at->name, fiber.line,
             int(leader - fibers), leader->waits_at->name, leader->line);
      }
    }
    if (!leader || leader->waits_at == &BARRIER) break;
    if (leader->waits_at->needs_every_lane && lanes != ~0u) {
      fail("%s on line %d needs all 32 lanes, but has %#x", leader->waits_at->name, leader->line, lanes);
    }
    live_lanes = lanes;
    if (leader->waits_at->complete) leader->waits_at->complete();
  }
  return lanes;
}

// Returns the warps that may go on.
unsigned open_barriers(unsigned running) {
  unsigned released = std::exchange(woken, 0);
  for (Barrier& barrier : barriers) {
    const bool full = barrier.threads == EVERY_THREAD ? barrier.arrived == running
                                                      : __builtin_popcount(barrier.arrived) * WARP == barrier.threads;
    if (full) released |= barrier.waiting, barrier = {};
  }
  return released;
}

void count_in(int warp, Arrival arrival) {
  if (arrival.barrier == UNTIL_WOKEN) return void(asleep |= 1u << warp);
  if (arrival.barrier < 0 || arrival.barrier >= BARRIERS) fail("there is no barrier %d", arrival.barrier);
  Barrier& barrier = barriers[arrival.barrier];
  if (barrier.arrived >> warp & 1) fail("it arrives at barrier %d twice before that opens", arrival.barrier);
  if (barrier.arrived && barrier.threads != arrival.threads) fail("barrier %d has two sizes", arrival.barrier);
  barrier.arrived |= 1u << warp;
  barrier.waiting |= unsigned(arrival.waits) << warp;
  barrier.threads = arrival.threads;
}

void run_block(int threads, bool reversed) {
  memset(shared, 0xff, shared_bytes);  // NaN in every float format
  begin_block();
  std::fill(barriers, barriers + BARRIERS, Barrier{});
  asleep = woken = 0;
  const int warps = (threads + WARP - 1) / WARP;
  unsigned lanes[MAX_THREADS / WARP];
  for (int warp = 0; warp < warps; warp++) lanes[warp] = ~0u >> (WARP - std::min(WARP, threads - warp * WARP));
  for (unsigned running = ~0u >> (WARP - warps), ready = running; running; ready |= open_barriers(running)) {
    if (!ready) fail("deadlock: every warp waits at a barrier");
    const int warp = reversed ? WARP - 1 - __builtin_clz(ready) : __builtin_ctz(ready);
    lanes[warp] = run_warp(warp, lanes[warp], reversed);
    if (lanes[warp]) {
      count_in(warp, latest_arrival);
    } else {
      running &= ~(1u << warp);
    }
    if (!lanes[warp] || latest_arrival.waits) ready &= ~(1u << warp);
  }
  for (const Barrier& barrier : barriers) {
    if (barrier.arrived) fail("the block ends with barrier %td half full", &barrier - barriers);
  }
}

// CuPy compiles every kernel with -ftz=true.
void flush_denormals_to_zero() {
#ifdef __aarch64__
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#else
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#endif
}

void on_fault(int signal, siginfo_t* info, void*) {
  if (signal == SIGFPE) fail("integer division by zero");
  failure->address = info->si_addr;
  fail("access outside its memory");
}

}  // namespace

void meet(const Collective& collective, int line) { suspend(&collective, line); }

void meet_at_barrier(Arrival arrival, int line) {
  latest_arrival = arrival;
  suspend(&BARRIER, line);
}

void wake_warps() { woken |= std::exchange(asleep, 0); }

extern "C" {
bool stops_at_the_wait;
int stopped_threads;
}

void pass_the_wait() {
  if (!stops_at_the_wait) return;
  stopped_threads++;
  jump(fibers[thread].ending);
}

void fail(const char* format, ...) {
  const int prefix = sprintf(failure->message, "block %d, thread %d: ", block, thread);
  va_list values;
  va_start(values, format);
  vsnprintf(failure->message + prefix, sizeof failure->message - prefix, format, values);
  va_end(values);
  failure->depth = backtrace(failure->frames, std::size(failure->frames));
  started_fibers = 0;  // they are stuck inside the kernel
  siglongjmp(abandon, 1);
}

// Called by code built with -fsanitize=alignment.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void* address) {
  failure->address = address;
  fail("misaligned access");
}

extern "C" void run_grid(void (*entry)(), int blocks, int threads, unsigned char* memory, size_t bytes, bool reversed,
                         Failure* report) {
  kernel = entry, shared = memory, shared_bytes = bytes, failure = report;
  struct sigaction handler = {}, old_segv, old_fpe;
  handler.sa_sigaction = on_fault;
  handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &handler, &old_segv);
  sigaction(SIGFPE, &handler, &old_fpe);
  fenv_t environment;
  fegetenv(&environment);
  flush_denormals_to_zero();
  if (!sigsetjmp(abandon, 1)) {
    while (started_fibers < threads) start_fiber();
    for (int started = 0; started < blocks; started++) {
      block = blocks - 1 - started;
      run_block(threads, reversed != block % 2);
    }
  }
  fesetenv(&environment);
  sigaction(SIGSEGV, &old_segv, nullptr);
  sigaction(SIGFPE, &old_fpe, nullptr);
}

}  // namespace emulator
