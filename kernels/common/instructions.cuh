// Every instruction that plain C++ cannot express, one to a function. The tests swap this header for an emulation.
#pragma once

#define DEVICE __device__ __forceinline__
#define PRAGMA(text) _Pragma(#text)
#define KERNEL(threads, resident_blocks) extern "C" __global__ void __launch_bounds__(threads, resident_blocks)
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define UNROLL_BY(count) PRAGMA(unroll(count))
#define OFFSET_OF(type, member) __INTADDR__(&((type*)0)->member)  // NVRTC has no `offsetof`
#define CAPABILITY (__CUDA_ARCH__ / 10)
#ifdef __CUDA_ARCH_FEAT_SM90_ALL  // the target sm_90a
#define HAS_WGMMA 1
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// Threads and their synchronisation.

DEVICE int thread_index() { return threadIdx.x; }

DEVICE int block_index() { return blockIdx.x; }

// Tells the compiler that a number is the same in every lane, so that it keeps one copy and branches on it freely.
DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

// Hides how a number was made, so that the compiler adds constants to it in the instructions that use it.
DEVICE u32 opaque(u32 x) {
  asm("" : "+r"(x));
  return x;
}

DEVICE void* plain_shared_memory() {
  extern __shared__ __align__(1024) u8 bytes[];
  return bytes;
}

// Where the compiler can see how this address is made, it makes it again and again, slowly, to save a register.
DEVICE void* shared_memory() {
  return __cvta_shared_to_generic(u32(uniform(__cvta_generic_to_shared(plain_shared_memory()))));
}

DEVICE void sync_block() { __syncthreads(); }

DEVICE void sync_warp() { __syncwarp(); }

// One of a block's 16 barriers, which opens once so many threads have arrived at it or wait there.
DEVICE void arrive_at_barrier(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void wait_at_barrier(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE float shuffle(float x, int lane) { return __shfl_sync(~0u, x, lane); }

DEVICE float shuffle_xor(float x, int lane_bits) { return __shfl_xor_sync(~0u, x, lane_bits); }

DEVICE u32 vote(bool yes) { return __ballot_sync(~0u, yes); }

DEVICE int atomic_add(int* counter, int amount) { return atomicAdd(counter, amount); }

DEVICE int poll(const int* counter) { return *static_cast<const volatile int*>(counter); }

DEVICE void fence() { __threadfence(); }

// From sm_90 a kernel may be launched to overlap the one before it in its stream. It starts once all of that one's
// blocks have let it. Until it has awaited that kernel, it must write nothing, and read nothing that any kernel may
// still write.

DEVICE void let_next_kernel_start() {
#if CAPABILITY >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous_kernel() {
#if CAPABILITY >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Left to itself, the compiler merges this with an unaligned store in another branch, and keeps the slower.
DEVICE void store_four(float* to, const float* x) {
  asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
               : "memory");
}

// The caches evict these first. Several warps share a line of the narrower kind, so the first to ask fetches all of it.
DEVICE void load_streaming(u32 (&x)[2], const void* from) {
  asm volatile(
#if CAPABILITY >= 75
      "ld.global.cs.L2::128B.v2.u32 {%0, %1}, [%2];"
#else
      "ld.global.cs.v2.u32 {%0, %1}, [%2];"
#endif
      : "=r"(x[0]), "=r"(x[1])
      : "l"(from));
}

DEVICE void load_streaming(u32 (&x)[4], const void* from) {
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "l"(from));
}

DEVICE void store_streaming(void* to, const u32 (&x)[2]) {
  asm volatile("st.global.cs.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(x[0]), "r"(x[1]) : "memory");
}

DEVICE void store_streaming(void* to, const u32 (&x)[4]) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Numbers. A pair of 16-bit numbers has its first in the low half.

DEVICE int leading_zeros(u32 x) { return __clz(x); }

DEVICE int count_ones(u32 x) { return __popc(x); }

// The low halves of two words as a pair, or the high ones.
DEVICE u32 join_halves(u32 first, u32 second, bool high) { return __byte_perm(first, second, high ? 0x7632 : 0x5410); }

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }

DEVICE u32 as_bits(float x) { return __float_as_uint(x); }

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_sqrt(float x) {
  float y;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_rsqrt(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float f16_to_float(u16 bits) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(bits));
  return y;
}

DEVICE u16 float_to_f16(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

// Unlike the kernels' other arithmetic, it keeps subnormal numbers.
DEVICE float multiply_toward_zero(float x, float y) {
  float product;
  asm("mul.rz.f32 %0, %1, %2;" : "=f"(product) : "f"(x), "f"(y));
  return product;
}

// A finite number stays finite, and a subnormal one becomes zero.
DEVICE float twice_toward_zero(float x) {
  float sum;
  asm("add.rz.ftz.f32 %0, %1, %1;" : "=f"(sum) : "f"(x));
  return sum;
}

DEVICE u32 pack_f16_toward_zero(float first, float second) {
  u32 pair;
  asm(
#if CAPABILITY >= 80
      "cvt.rz.f16x2.f32 %0, %1, %2;"
#else
      "{ .reg .b16 low, high; cvt.rz.f16.f32 high, %1; cvt.rz.f16.f32 low, %2; mov.b32 %0, {low, high}; }"
#endif
      : "=r"(pair)
      : "f"(second), "f"(first));
  return pair;
}

#if CAPABILITY >= 80

DEVICE u32 pack_bf16(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE u32 pack_f16(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// x y + z, for each half of pairs of bf16.
DEVICE u32 fma_bf16(u32 x, u32 y, u32 z) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(x), "r"(y), "r"(z));
  return pair;
}

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// A barrier in shared memory, which goes through phases. Each ends once so many threads have arrived in it.

DEVICE void start_phases(u64* barrier, int threads) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(threads) : "memory");
}

DEVICE void arrive_in_phase(u64* barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(barrier))
               : "memory");
}

// Only sm_90 and later can sleep until the phase ends.
DEVICE void await_phase(u64* barrier, int parity) {
  asm volatile(
#if CAPABILITY >= 90
      "{ .reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra again; }"
#else
      "{ .reg .pred over; again: mbarrier.test_wait.parity.shared.b64 over, [%0], %1;"
      "@!over nanosleep.u32 32; @!over bra again; }"
#endif
      :
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
}

// Copies of 16 bytes from global to shared memory, which land by the time their group is awaited.

// Writes zeros, and reads nothing, unless `live`.
DEVICE void copy_async(void* to, const void* from, bool live) {
  asm volatile("{ .reg .pred skip; setp.eq.s32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }"
               :
               : "r"(shared_address(to)), "l"(from), "r"(int(live))
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int GROUPS_LEFT_IN_FLIGHT>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(GROUPS_LEFT_IN_FLIGHT) : "memory");
}

// Four 8x8 matrices of 16-bit numbers. Lane 8i + j names row j of matrix i.

DEVICE void load_matrices(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE void load_matrices_transposed(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE u32 transpose_matrix(u32 m) {
  u32 transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(m));
  return transposed;
}

// c[0..3] (16x8) += a (16x16) times b (16x8).

DEVICE void mma_bf16(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_f16(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#endif
#if CAPABILITY >= 90

DEVICE void store_matrices(void* row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), "r"(m[0]),
               "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

DEVICE void store_matrices_transposed(void* row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

#endif
#if HAS_WGMMA

// Products that run while a group of four warps goes on. Each warp has its own c and a, and they share b, which a
// descriptor finds in shared memory: c (16 x 16, 32 or 64) += a (16x16) times b. Each pointer is to 16 columns of c.

// Between other writes to shared memory and these products' reads of it.
DEVICE void fence_for_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

DEVICE void await_wgmma() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving a register's writes and reads across the instructions above.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }

DEVICE void pin(const u32& x) { asm volatile("" ::"r"(x) : "memory"); }

// A group of four warps changes its threads' number of registers. It gets more once another group has taken fewer.

template <int COUNT>
DEVICE void take_fewer_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void take_more_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

#define EIGHT_SUMS(c) "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])
#define WGMMA_OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(TRANSPOSE_B))

template <bool TRANSPOSE_B>
DEVICE void wgmma(const u32 (&a)[4], u64 b, float* c0) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7}, "
      "{%8, %9, %10, %11}, %12, 1, 1, 1, %13;"
      : EIGHT_SUMS(c0)
      : WGMMA_OPERANDS);
}

template <bool TRANSPOSE_B>
DEVICE void wgmma(const u32 (&a)[4], u64 b, float* c0, float* c1) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, "
      "%13, %14, %15}, {%16, %17, %18, %19}, %20, 1, 1, 1, %21;"
      : EIGHT_SUMS(c0), EIGHT_SUMS(c1)
      : WGMMA_OPERANDS);
}

template <bool TRANSPOSE_B>
DEVICE void wgmma(const u32 (&a)[4], u64 b, float* c0, float* c1, float* c2, float* c3) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, "
      "%13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
      "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
      : EIGHT_SUMS(c0), EIGHT_SUMS(c1), EIGHT_SUMS(c2), EIGHT_SUMS(c3)
      : WGMMA_OPERANDS);
}

#endif
