// Products in which four neighbouring warps each have their own left operand, and share a right one in shared memory.
//
//     begin_products(every sum and left operand);
//     start_product(sum, left, right); ...             sum += left rightᵀ, as add_product
//     commit_products();
//     await_products(every sum);
//
// With Hopper's `wgmma` they read the right operand once for all four, and run while the warps go on. So until they
// are finished nothing else may touch their operands. Anywhere else, each warp does each product at once, by itself.
#pragma once
#include "tile/tiles.cuh"

constexpr int BATCH = N < 64 ? N / 16 : 4;  // blocks of a row of a state whose products are started together

#if GROUPED && HAS_WGMMA

constexpr bool ASYNC = true;

DEVICE void pin(Accumulator& m) {
  UNROLL
  for (float& x : m.x) pin(x);
}

DEVICE void pin(const Fragment& m) {
  UNROLL
  for (const u32& x : m.x) pin(x);
}

template <class T, int COUNT>
DEVICE void pin(T (&all)[COUNT]) {
  UNROLL
  for (T& each : all) pin(each);
}

// After a warp has written what will be a right operand, and before it tells the others.
DEVICE void publish() { fence_for_wgmma(); }

template <class... T>
DEVICE void begin_products(T&... operands) {
  (pin(operands), ...);
  begin_wgmma();
}

DEVICE void commit_products() { commit_wgmma(); }

template <class... T>
DEVICE void await_products(T&... sums) {
  await_wgmma();
  (pin(sums), ...);
}

// Lengths are in runs of 16 bytes, and `further` is that from a transposed operand's first 16 columns to its next.
//
//     bits 62-63        32-45                           16-29      0-13
//     the swizzle       from one 8 rows to the next     further    the address
template <int WIDTH, bool TRANSPOSED>
DEVICE u64 descriptor(Block<WIDTH, TRANSPOSED> view, u32 further = 0) {
  constexpr u32 SWIZZLE = WIDTH >= 64 ? 1 : WIDTH == 32 ? 2 : 3;
  u32 address = shared_address(view.tile) / 16 + tile_offset<WIDTH>(0, view.first_column) / 8;
  return u64(SWIZZLE << 30 | WIDTH) << 32 | (address + (further << 16));
}

template <int WIDTH, bool TRANSPOSED>
DEVICE void start_product(Accumulator& sum, const Fragment& left, Block<WIDTH, TRANSPOSED> right) {
  wgmma<TRANSPOSED>(left.x, descriptor(right), sum.x);
}

// Two in the time of little more than one. The tile of q must follow that of p, unless they are transposed squares.
template <int WIDTH, bool TRANSPOSED>
DEVICE void start_products(Accumulator& with_p, Accumulator& with_q, const Fragment& left, Block<WIDTH, TRANSPOSED> p,
                           Block<WIDTH, TRANSPOSED> q) {
  wgmma<TRANSPOSED>(left.x, descriptor(p, TRANSPOSED ? (shared_address(q.tile) - shared_address(p.tile)) / 16 : 0),
                    with_p.x, with_q.x);
}

// With each block of a tile, transposed, from the `first` on.
template <int WIDTH>
DEVICE void start_batch(Accumulator* sums, const Fragment& left, Tile<WIDTH>& right, int first) {
  wgmma<true>(left.x, descriptor(right[first]), sums[0].x, sums[1].x, sums[2].x, sums[3].x);
}

// Four warps go down to COUNT registers a thread, so that four others can go up.
template <int COUNT>
DEVICE void give_up_registers() {
  take_fewer_registers<COUNT>();
}

template <int COUNT>
DEVICE void claim_registers() {
  take_more_registers<COUNT>();
}

#else

constexpr bool ASYNC = false;

DEVICE void publish() {}

template <class... T>
DEVICE void begin_products(T&...) {}

DEVICE void commit_products() {}

template <class... T>
DEVICE void await_products(T&...) {}

DEVICE void start_product(Accumulator& sum, const Fragment& left, const Fragment& right) {
  add_product(sum, left, right);
}

DEVICE void start_products(Accumulator& with_p, Accumulator& with_q, const Fragment& left, const Fragment& p,
                           const Fragment& q) {
  add_product(with_p, left, p);
  add_product(with_q, left, q);
}

template <int WIDTH>
DEVICE void start_batch(Accumulator* sums, const Fragment& left, Tile<WIDTH>& right, int first) {
  UNROLL
  for (int j = 0; j < BATCH; j++) add_product(sums[j], left, right[first + j].transposed());
}

template <int>
DEVICE void give_up_registers() {}

template <int>
DEVICE void claim_registers() {}

#endif

// The BATCH of `all` from the `first` on.
template <class T>
DEVICE T (&batch(T* all, int first)) [BATCH] { return *reinterpret_cast<T(*)[BATCH]>(all + first); }

// sums += left right, for two pairs of operands, where each right one is as many blocks of a tile as there are sums.
template <int COUNT, int WIDTH>
DEVICE void add_outer_products(Accumulator (&sums)[COUNT], const Fragment& left_p, Tile<WIDTH>& p,
                               const Fragment& left_q, Tile<WIDTH>& q, int first = 0) {
  begin_products(sums, left_p, left_q);
  UNROLL
  for (int j = 0; j < COUNT; j += BATCH) {
    start_batch(sums + j, left_p, p, first + j);
    start_batch(sums + j, left_q, q, first + j);
  }
  commit_products();
  await_products(sums);
}
