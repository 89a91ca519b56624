// The instructions as the PTX manual describes them. Where it leaves a choice, the one that shows a mistake is taken.

#define CAPABILITY 90
#include "instructions.cuh"

#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "scheduler.h"

using namespace emulator;

namespace {

// Lanes leave operands in `sent`, and a collective's completion leaves results in `received`. One pair serves all
// warps, because a warp runs alone between barriers.
struct Registers {
  u32 a[4], b[2];
  float c[4];
} sent[WARP], received[WARP];

int lane() { return thread % WARP; }

u16 half(u32 pair, int which) { return pair >> 16 * which; }

float bf16_to_float(u16 bits) { return as_float(u32(bits) << 16); }

u16 float_to_bf16(float x) { return x != x ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16; }

void check_aligned(const void* address, const char* instruction) {
  if (reinterpret_cast<uintptr_t>(address) % 16) fail("%s needs 16-byte alignment, but has %p", instruction, address);
}

void check_shared(const void* address, const char* instruction) {
  check_aligned(address, instruction);
  const ptrdiff_t offset = static_cast<const u8*>(address) - shared;
  if (offset < 0 || size_t(offset) + 16 > shared_bytes) {
    fail("%s at byte %td, outside the %zu of shared memory", instruction, offset, shared_bytes);
  }
}

struct Copy {
  void* to;
  int group;
  u8 bytes[16];
};

struct Copies {
  std::vector<Copy> in_flight;
  int open_group;
} copies[MAX_THREADS];

// Sixteen columns of a wgmma that has been started.
struct Product {
  u32 a[4], b[4];
  u64 descriptor;
  bool transposed, committed;
  int first_column;
  float* c;

  // The manual's layouts with a swizzle. A row of `width` bytes runs along k, or along n if transposed.
  u16 element(int k, int n) const {
    const u32 start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
    const u32 stride = (descriptor >> 32 & 0x3fff) * 16, width = 256 >> (descriptor >> 62);
    const u32 plain = transposed ? start + 2 * n / width * leading + 2 * n % width + k / 8 * stride + k % 8 * width
                                 : start + n / 8 * stride + n % 8 * width + 2 * k;
    const u32 address = plain ^ (plain / 128 * 16 & (width - 1));
    check_shared(shared + address / 16 * 16, "wgmma");
    return *reinterpret_cast<const u16*>(shared + address);
  }

  // This lane's words of b, as two of `mma` would take them.
  void read_b(u32 (&words)[4]) const {
    for (int i = 0; i < 4; i++) {
      const int k = lane() % 4 * 2 + i % 2 * 8, n = first_column + lane() / 4 + i / 2 * 8;
      words[i] = element(k, n) | element(k + 1, n) << 16;
    }
  }
};

std::vector<Product> products[MAX_THREADS];

int polls;

// An 8x8 matrix is spread over a warp with columns 2j and 2j + 1 of row i in lane 4i + j.

template <bool TRANSPOSED>
void rows_to_fragments() {
  for (int to = 0; to < WARP; to++) {
    const int i = to / 4, j = to % 4;
    for (int m = 0; m < 4; m++) {
      const Registers* rows = sent + 8 * m;
      received[to].a[m] =
          TRANSPOSED ? half(rows[2 * j].a[i / 2], i % 2) | half(rows[2 * j + 1].a[i / 2], i % 2) << 16 : rows[i].a[j];
    }
  }
}

// Columns 2j and 2j + 1 of row i of the transpose of matrix m.
u32 transposed_pair(int m, int i, int j) {
  return half(sent[8 * j + i / 2].a[m], i % 2) | half(sent[8 * j + 4 + i / 2].a[m], i % 2) << 16;
}

template <bool TRANSPOSED>
void fragments_to_rows() {
  for (int to = 0; to < WARP; to++) {
    const int m = to / 8, i = to % 8;
    for (int j = 0; j < 4; j++) received[to].a[j] = TRANSPOSED ? transposed_pair(m, i, j) : sent[4 * i + j].a[m];
  }
}

// A lane reads its row before the others arrive and writes it after they have left, so a missing sync_warp shows.

template <bool TRANSPOSED>
void ldmatrix(u32 (&m)[4], const void* row, int line) {
  static constexpr Collective LDMATRIX{"ldmatrix", rows_to_fragments<TRANSPOSED>, true};
  check_shared(row, LDMATRIX.name);
  memcpy(sent[lane()].a, row, 16);
  meet(LDMATRIX, line);
  memcpy(m, received[lane()].a, 16);
}

template <bool TRANSPOSED>
void stmatrix(void* row, const u32 (&m)[4], int line) {
  static constexpr Collective STMATRIX{"stmatrix", fragments_to_rows<TRANSPOSED>, true};
  check_shared(row, STMATRIX.name);
  memcpy(sent[lane()].a, m, 16);
  meet(STMATRIX, line);
  memcpy(row, received[lane()].a, 16);
}

template <float (*DECODE)(u16)>
void multiply() {
  float a[16][16], b[16][8], c[16][8];
  for (int from = 0; from < WARP; from++) {
    const int i = from / 4, j = from % 4 * 2;
    for (int h = 0; h < 2; h++) {
      for (int m = 0; m < 4; m++) a[i + m % 2 * 8][j + h + m / 2 * 8] = DECODE(half(sent[from].a[m], h));
      for (int m = 0; m < 2; m++) b[j + h + m * 8][i] = DECODE(half(sent[from].b[m], h));
      for (int m = 0; m < 2; m++) c[i + m * 8][j + h] = sent[from].c[2 * m + h];
    }
  }
  for (int k = 0; k < 16; k++) {
    for (int i = 0; i < 16; i++) {
      for (int j = 0; j < 8; j++) c[i][j] += a[i][k] * b[k][j];
    }
  }
  for (int to = 0; to < WARP; to++) {
    for (int n = 0; n < 4; n++) received[to].c[n] = c[to / 4 + n / 2 * 8][to % 4 * 2 + n % 2];
  }
}

template <float (*DECODE)(u16)>
void mma(float* c, const u32 (&a)[4], u32 b0, u32 b1, int line) {
  static constexpr Collective MMA{"mma", multiply<DECODE>, true};
  sent[lane()] = {{a[0], a[1], a[2], a[3]}, {b0, b1}, {c[0], c[1], c[2], c[3]}};
  meet(MMA, line);
  memcpy(c, received[lane()].c, 16);
}

}  // namespace

void emulator::begin_block() {
  for (Copies& own : copies) own.in_flight.clear();
  for (auto& own : products) own.clear();
  polls = 0;
}

// Threads and their synchronisation.

int thread_index() { return thread; }

int block_index() { return block; }

void* shared_memory() { return shared; }

void sync_block(int line) { meet_at_barrier({0, EVERY_THREAD, true}, line); }

void arrive_at_barrier(int barrier, int threads, int line) { meet_at_barrier({barrier, threads, false}, line); }

void wait_at_barrier(int barrier, int threads, int line) { meet_at_barrier({barrier, threads, true}, line); }

void sync_warp(int line) {
  static constexpr Collective SYNC{"sync_warp", nullptr, false};
  meet(SYNC, line);
}

float shuffle(float x, int source, int line) {
  static constexpr Collective SHUFFLE{"shuffle",
                                      [] {
                                        for (int to = 0; to < WARP; to++) {
                                          const u32 from = sent[to].a[0] % WARP;
                                          received[to].c[0] = live_lanes >> from & 1 ? sent[from].c[0] : NAN;
                                        }
                                      },
                                      false};
  sent[lane()].c[0] = x;
  sent[lane()].a[0] = source;
  meet(SHUFFLE, line);
  return received[lane()].c[0];
}

float shuffle_xor(float x, int lane_bits, int line) { return shuffle(x, lane() ^ lane_bits, line); }

int uniform(int x, int line) { return as_bits(shuffle(as_float(x), 0, line)); }

u32 vote(bool yes, int line) {
  static u32 votes;
  static constexpr Collective VOTE{"vote",
                                   [] {
                                     votes = 0;
                                     for (int from = 0; from < WARP; from++)
                                       votes |= (live_lanes >> from & sent[from].a[0] & 1) << from;
                                   },
                                   false};
  sent[lane()].a[0] = yes;
  meet(VOTE, line);
  return votes;
}

void await_previous_kernel() { pass_the_wait(); }

// Every other block has finished or has not begun, so a count that is short by now always will be.
int poll(const int* counter) {
  if (++polls > 1 << 20) fail("deadlock: it polls a counter that no finished block has raised");
  return *counter;
}

// Numbers.

float fast_exp2(float x) { return exp2f(x); }

// Around 1 the instruction's error is absolute, not relative.
float fast_log2(float x) {
  if (fabsf(x) < 0x1p-126f) return -INFINITY;
  return x > 0.5f && x < 2 ? rintf(log2f(x) * 0x1p22f) * 0x1p-22f : log2f(x);
}

float f16_to_float(u16 bits) {
  const u32 magnitude = bits & 0x7fff;
  const float x = magnitude < 0x400    ? magnitude * 0x1p-24f
                  : magnitude < 0x7c00 ? as_float((magnitude << 13) + (112 << 23))
                                       : as_float(magnitude << 13 | 0x7f800000);
  return bits >> 15 ? -x : x;
}

u16 float_to_f16(float x) {
  if (x != x) return 0x7fff;
  const float magnitude = fminf(fabsf(x), 0x1p16f);
  const u32 bits = as_bits(magnitude) - (112 << 23);
  const u32 rounded = magnitude < 0x1p-14f ? u32(rintf(magnitude * 0x1p24f)) : (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  return as_bits(x) >> 31 << 15 | rounded;
}

// The host flushes subnormal numbers as the kernels do, so they go through their bits. A double holds any product.
float multiply_toward_zero(float x, float y) {
  auto exact = [](float z) { return as_bits(z) << 1 >> 24 ? fabs(z) : (as_bits(z) << 1 >> 1) * 0x1p-149; };
  const double product = exact(x) * exact(y);
  const u32 sign = (as_bits(x) ^ as_bits(y)) >> 31 << 31;
  if (!std::isfinite(product)) return product != product ? as_float(0x7fffffff) : x * y;
  if (product < 0x1p-126) return as_float(sign | u32(product * 0x1p149));
  const float nearest = fmin(product, 0x1.fffffep127);
  return as_float(sign | (as_bits(nearest) - (nearest > product)));
}

float twice_toward_zero(float x) { return multiply_toward_zero(as_bits(x) << 1 >> 24 ? x : x * 0, 2); }

u32 pack_f16_toward_zero(float first, float second) {
  auto cut = [](float x) {
    const u16 nearest = float_to_f16(x);
    return u32(nearest - (fabsf(f16_to_float(nearest)) > fabsf(x)));
  };
  return cut(first) | cut(second) << 16;
}

u32 pack_bf16(float first, float second) { return float_to_bf16(first) | float_to_bf16(second) << 16; }

u32 fma_bf16(u32 x, u32 y, u32 z) {
  auto of_half = [&](int h) {
    return fmaf(bf16_to_float(half(x, h)), bf16_to_float(half(y, h)), bf16_to_float(half(z, h)));
  };
  return pack_bf16(of_half(0), of_half(1));
}

u32 pack_f16(float first, float second) { return float_to_f16(first) | float_to_f16(second) << 16; }

u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - shared; }

// A barrier in shared memory.

struct Phases {
  u16 threads, missing;
  u32 ended;
};

void start_phases(u64* barrier, int threads) { *reinterpret_cast<Phases*>(barrier) = {u16(threads), u16(threads), 0}; }

void arrive_in_phase(u64* barrier) {
  Phases& phases = *reinterpret_cast<Phases*>(barrier);
  if (phases.threads > MAX_THREADS) fail("it arrives at a barrier that was never started");
  if (--phases.missing) return;
  phases.missing = phases.threads;
  phases.ended++;
  wake_warps();
}

void await_phase(u64* barrier, int parity, int line) {
  while (reinterpret_cast<Phases*>(barrier)->ended % 2 == u32(parity)) meet_at_barrier({UNTIL_WOKEN, 0, true}, line);
}

// A copy leaves NaN at its destination until its group is awaited.

void copy_async(void* to, const void* from, bool live) {
  check_shared(to, "cp.async");
  check_aligned(from, "cp.async");
  Copy copy{to, copies[thread].open_group, {}};
  if (live) memcpy(copy.bytes, from, 16);
  copies[thread].in_flight.push_back(copy);
  memset(to, 0xff, 16);
}

void commit_copies() { copies[thread].open_group++; }

void await_copies(int groups_left_in_flight) {
  auto& [in_flight, open_group] = copies[thread];
  auto copy = in_flight.begin();
  for (; copy != in_flight.end() && copy->group < open_group - groups_left_in_flight; ++copy) {
    memcpy(copy->to, copy->bytes, 16);
  }
  in_flight.erase(in_flight.begin(), copy);
}

// Matrices.

void load_matrices(u32 (&m)[4], const void* row, int line) { ldmatrix<false>(m, row, line); }

void load_matrices_transposed(u32 (&m)[4], const void* row, int line) { ldmatrix<true>(m, row, line); }

void store_matrices(void* row, const u32 (&m)[4], int line) { stmatrix<false>(row, m, line); }

void store_matrices_transposed(void* row, const u32 (&m)[4], int line) { stmatrix<true>(row, m, line); }

u32 transpose_matrix(u32 m, int line) {
  static constexpr Collective MOVMATRIX{"movmatrix",
                                        [] {
                                          for (int to = 0; to < WARP; to++)
                                            received[to].a[0] = transposed_pair(0, to / 4, to % 4);
                                        },
                                        true};
  sent[lane()].a[0] = m;
  meet(MOVMATRIX, line);
  return received[lane()].a[0];
}

void mma_bf16(float* c, const u32 (&a)[4], u32 b0, u32 b1, int line) { mma<bf16_to_float>(c, a, b0, b1, line); }

void mma_f16(float* c, const u32 (&a)[4], u32 b0, u32 b1, int line) { mma<f16_to_float>(c, a, b0, b1, line); }

// A wgmma adds to its sums only when it is awaited, and its right operand must stay as it is until then.

void start_wgmma(const u32 (&a)[4], u64 b, bool transposed, int first_column, float* c) {
  Product product{{a[0], a[1], a[2], a[3]}, {}, b, transposed, false, first_column, c};
  product.read_b(product.b);
  products[thread].push_back(product);
}

void commit_wgmma() {
  for (Product& product : products[thread]) product.committed = true;
}

void await_wgmma(int line) {
  for (const Product& product : products[thread]) {
    u32 b[4];
    product.read_b(b);
    if (!product.committed) fail("line %d awaits a wgmma that was never committed", line);
    if (memcmp(b, product.b, sizeof b)) fail("line %d awaits a wgmma whose operand has changed", line);
    for (int half = 0; half < 2; half++) mma_bf16(product.c + 4 * half, product.a, b[2 * half], b[2 * half + 1], line);
  }
  products[thread].clear();
}
