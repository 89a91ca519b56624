// Sixteen channels of a strong chunk, as [channel, token]. Decays are only multiplied here, so any d will do.
//
// Cut the chunk into runs of 1, 2, 4 or 8 tokens. For exactly one of those lengths, their level, two tokens s < t lie
// in the two halves of a run of twice that length:
//
//     t = 1   1
//         2   2 2
//         3   2 2 1
//         4   4 4 4 4
//         5   4 4 4 4 1    and so on
//         s = 0 1 2 3 4
//
// The decay between them is then that after s in its run, times that before t in its own. So one product of operands
//
//   R = r d before    A = a before    B = b after    K = k after
//
// gives all of a level's entries of a matrix. With one run of 16, these are the chunk's own operands (tile/decay.cuh).
#pragma once
#include "tile/decay.cuh"

// Calls `mild(i)` for i = first, first + stride and so on while `more(i)`, and `strong(i)` after each that declines.
// As a branch in one loop, the strong path would cost every mild chunk its registers and its room in the instruction
// cache. The assembler keeps both for the innermost loop.
template <bool MAY_DECLINE = Format::MAY_BE_STRONG, class More, class Mild, class Strong>
DEVICE void mostly_mild(int first, int stride, More more, Mild mild, Strong strong) {
  ROLLED
  for (int i = first;; i += stride) {
    sync_warp();  // keeps the two loops apart
    ROLLED
    while (more(i) && mild(i)) i += stride;
    if (!MAY_DECLINE || !more(i)) return;
    strong(i);
  }
}

// The products of the decays before and after each token, within its run of `length`.
//
// A lane and an entry give different bits of a row or column. They are tested apart, or the compiler would keep a
// number for every entry in registers that mild chunks need.
struct Runs {
  int length = 1;
  Accumulator before = filled(1), after = filled(1);

  // Whether an entry of a matrix of tokens by tokens joins runs whose numbers differ in just these bits.
  DEVICE bool joins(int e, int bits) const {
    return ((row_of(0) ^ column_of(0) ^ bits * length) & -length) == ((row_in_lane(e) ^ column_in_lane(e)) & -length);
  }

  DEVICE bool at_level(int e) const { return joins(e, 1); }

  DEVICE bool within_run(int e) const { return joins(e, 0); }

  DEVICE bool in_second_half(int e) const { return (column_of(0) & length) | (column_in_lane(e) & length); }

  // The product over each token's whole run.
  DEVICE Accumulator total(const Accumulator& d) const { return before * d * after; }

  // Joins the runs in pairs. Of a column's bits, 2 and 4 are the lane's.
  DEVICE void lengthen(const Accumulator& d) {
    Accumulator own = total(d);
    UNROLL
    for (int e = 0; e < 8; e++) {
      float other = shuffle_xor(length == 1 ? own.x[e ^ 1] : length == 8 ? own.x[e ^ 4] : own.x[e], length / 2 % 4);
      before.x[e] *= in_second_half(e) ? other : 1;
      after.x[e] *= in_second_half(e) ? 1 : other;
    }
    length *= 2;
  }
};

DEVICE Runs whole_chunk(const Accumulator& d) {
  Runs runs;
  ROLLED
  while (runs.length < CHUNK) runs.lengthen(d);
  return runs;
}

// Puts a block's r, k, a and b back in the tiles, over what was made of them. Summaries do without r or without k.
template <bool WITH_R = true, bool WITH_K = true>
DEVICE void fetch_again(const Call& call, const Tokens& tokens, KeyTiles<N>& keys, int block) {
  int t = lane_index() / 2, channel = 16 * block + lane_index() % 2 * 8;
  auto fetch = [&](Tile<N>& tile, const Element* array) {
    copy_async(&tile(t, channel), array + tokens.at(t, channel), tokens.live(t));
  };
  sync_warp();
  if (WITH_R) fetch(keys.r, call.r);
  if (WITH_K) fetch(keys.k, call.k);
  fetch(keys.a, call.a);
  fetch(keys.b, call.b);
  commit_copies();
  await_copies<0>();
  sync_warp();
}

// The tiles must hold the inputs as they were given. Those are read at each use, to spare registers.
template <int WIDTH>
struct StrongBlock {
  KeyTiles<WIDTH>& keys;
  int block;
  Accumulator d, slope;  // slope = dd/dw

  DEVICE StrongBlock(const Call& call, const Tokens& tokens, KeyTiles<WIDTH>& keys, Tile<WIDTH>& w_tile, int block,
                     int first_channel)
      : keys(keys), block(block) {
    float w[8];
    read_w<1>(w, call, tokens, w_tile, block, first_channel);
    each_exact_decay(call.decay, w, [&](int e, Decay decay) {
      d.x[e] = decay.d;
      slope.x[e] = decay.slope;
    });
    d = entrywise([&](int e) { return tokens.live(column_of(e)) ? d.x[e] : 1; });
  }

  DEVICE Accumulator input(Tile<WIDTH>& tile) const { return unpack<Element>(tile[block].transposed().load()); }

  DEVICE Fragment R(const Runs& runs) const { return pack(input(keys.r) * d * runs.before); }

  DEVICE Fragment K(const Runs& runs) const { return pack(input(keys.k) * runs.after); }

  DEVICE Fragment A(const Runs& runs) const { return pack(input(keys.a) * runs.before); }

  DEVICE Fragment B(const Runs& runs) const { return pack(input(keys.b) * runs.after); }

  DEVICE KeyOperands operands(const Runs& runs) const { return {R(runs), K(runs), A(runs), B(runs)}; }
};
