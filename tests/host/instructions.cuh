// Stands in for kernels/common/instructions.cuh, so that g++ builds the real kernels. instructions.cpp has the
// definitions. It includes no header, because NVRTC has none to offer either.

#define DEVICE inline
#define KERNEL(threads, resident_blocks) \
  constexpr int LAUNCH_BOUND = threads;  \
  extern "C" void
#define UNROLL
#define ROLLED
#define UNROLL_BY(count)
#define OFFSET_OF __builtin_offsetof
#pragma GCC diagnostic ignored "-Winvalid-offsetof"  // for a struct with a base

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// What CUDA itself provides.

extern "C" float fminf(float, float) noexcept;
extern "C" float fmaxf(float, float) noexcept;
extern "C" float fabsf(float) noexcept;
extern "C" float fmaf(float, float, float) noexcept;

inline int min(int x, int y) { return x < y ? x : y; }

inline int max(int x, int y) { return x > y ? x : y; }

inline i64 min(i64 x, i64 y) { return x < y ? x : y; }

inline i64 max(i64 x, i64 y) { return x > y ? x : y; }

// Threads and their synchronisation. The lanes of a warp must all reach a collective from the same `line`.

[[gnu::const]] int thread_index();
[[gnu::const]] int block_index();
[[gnu::const]] void* shared_memory();

inline u32 opaque(u32 x) { return x; }

inline void* plain_shared_memory() { return shared_memory(); }

void sync_block(int line = __builtin_LINE());
void sync_warp(int line = __builtin_LINE());
void arrive_at_barrier(int barrier, int threads, int line = __builtin_LINE());
void wait_at_barrier(int barrier, int threads, int line = __builtin_LINE());
int uniform(int x, int line = __builtin_LINE());
float shuffle(float x, int lane, int line = __builtin_LINE());
float shuffle_xor(float x, int lane_bits, int line = __builtin_LINE());
u32 vote(bool yes, int line = __builtin_LINE());

inline int atomic_add(int* counter, int amount) { return (*counter += amount) - amount; }

int poll(const int* counter);

inline void fence() {}

inline void let_next_kernel_start() {}

void await_previous_kernel();

inline void store_four(float* to, const float* x) {
  struct alignas(16) Four {
    float x[4];
  };

  *reinterpret_cast<Four*>(to) = {{x[0], x[1], x[2], x[3]}};
}

template <int COUNT>
struct alignas(4 * COUNT) Words {
  u32 x[COUNT];
};

template <int COUNT>
void load_streaming(u32 (&x)[COUNT], const void* from) {
  reinterpret_cast<Words<COUNT>&>(x) = *static_cast<const Words<COUNT>*>(from);
}

template <int COUNT>
void store_streaming(void* to, const u32 (&x)[COUNT]) {
  *static_cast<Words<COUNT>*>(to) = reinterpret_cast<const Words<COUNT>&>(x);
}

inline void prefetch(const void* address) { *static_cast<const volatile char*>(address); }

// Numbers.

inline int leading_zeros(u32 x) { return x ? __builtin_clz(x) : 32; }

inline int count_ones(u32 x) { return __builtin_popcount(x); }

inline u32 join_halves(u32 first, u32 second, bool high) {
  return high ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
}

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }

inline u32 as_bits(float x) { return __builtin_bit_cast(u32, x); }

inline float fast_reciprocal(float x) { return 1 / x; }

inline float fast_sqrt(float x) { return __builtin_sqrtf(x); }

inline float fast_rsqrt(float x) { return 1 / __builtin_sqrtf(x); }

float fast_exp2(float x);
float fast_log2(float x);
float f16_to_float(u16 bits);
u16 float_to_f16(float x);
float multiply_toward_zero(float x, float y);
float twice_toward_zero(float x);
u32 pack_f16_toward_zero(float first, float second);

#if CAPABILITY >= 80

u32 pack_bf16(float first, float second);
u32 fma_bf16(u32 x, u32 y, u32 z);
u32 pack_f16(float first, float second);

u32 shared_address(const void* pointer);

void start_phases(u64* barrier, int threads);
void arrive_in_phase(u64* barrier);
void await_phase(u64* barrier, int parity, int line = __builtin_LINE());

void copy_async(void* to, const void* from, bool live);
void commit_copies();
void await_copies(int groups_left_in_flight);

template <int GROUPS_LEFT_IN_FLIGHT>
void await_copies() {
  await_copies(GROUPS_LEFT_IN_FLIGHT);
}

void load_matrices(u32 (&m)[4], const void* row, int line = __builtin_LINE());
void load_matrices_transposed(u32 (&m)[4], const void* row, int line = __builtin_LINE());
u32 transpose_matrix(u32 m, int line = __builtin_LINE());
void mma_bf16(float* c, const u32 (&a)[4], u32 b0, u32 b1, int line = __builtin_LINE());
void mma_f16(float* c, const u32 (&a)[4], u32 b0, u32 b1, int line = __builtin_LINE());

#endif
#if CAPABILITY >= 90

void store_matrices(void* row, const u32 (&m)[4], int line = __builtin_LINE());
void store_matrices_transposed(void* row, const u32 (&m)[4], int line = __builtin_LINE());

#endif
#if CAPABILITY == 90
#define HAS_WGMMA 1

inline void fence_for_wgmma() {}

inline void begin_wgmma() {}

void commit_wgmma();
void await_wgmma(int line = __builtin_LINE());

inline void pin(float&) {}

inline void pin(const u32&) {}

template <int COUNT>
void take_fewer_registers() {}

template <int COUNT>
void take_more_registers() {}

void start_wgmma(const u32 (&a)[4], u64 b, bool transposed, int first_column, float* c);

template <bool TRANSPOSE_B, class... Sums>
void wgmma(const u32 (&a)[4], u64 b, Sums... sums) {
  int block = 0;
  (start_wgmma(a, b, TRANSPOSE_B, 16 * block++, sums), ...);
}

#endif
