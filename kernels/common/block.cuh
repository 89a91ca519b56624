// What every kernel that works on tokens knows of its block and its element type.
#pragma once
#include "common/elements.cuh"

template <int NUMBER>
using ElementType = Either<NUMBER == 0, float, Either<NUMBER == 1, bf16, f16>>;

using Element = ElementType<ELEMENT>;
constexpr bool ELEMENT_IS_F16 = ELEMENT == 2;

// Shared memory, whose size Python has to know before the kernel is compiled.
template <class Layout>
DEVICE Layout& shared() {
  static_assert(sizeof(Layout) == SHARED_BYTES, "Python disagrees about the size of shared memory");
  return *static_cast<Layout*>(shared_memory());
}

DEVICE int lane_index() { return u32(thread_index()) % 32; }

// The whole warp must ask.
DEVICE int warp_index() { return uniform(thread_index() / 32); }

DEVICE int ceil_div(int x, int y) { return (u32(x) + y - 1) / u32(y); }
