// A warp's unit of a product: 64 inputs by 64 outputs of a matrix, times those inputs for eight sequences at a time.
//
// Whichever way the matrix lies, a unit is 64 rows of 128 bytes. Eight lanes fetch each row, since a multiprocessor can
// have only so many requests under way, however small they are.
//
// The weights are the 16-row operand of `mma`, so eight sequences cost what one does. Any order of inputs or outputs
// gives the same sums, so lane 4 g + t simply takes outputs 8 g to 8 g + 7, and 8 t to 8 t + 7 of each half of the
// inputs.
//
// Unless IN_RUNS, eight neighbours may begin at any element, and are moved one by one.
#pragma once
#include "common/channels.cuh"

constexpr int UNIT = 64, OWN_ROWS = 16;

using Eight = Stored<Element, 8>;

struct Matrix {
  const Element* weight;
  int inputs, outputs;
  bool by_input;  // whether it lies as [inputs, outputs]
};

// What a lane fetches.
DEVICE int own_row() { return lane_index() / 8 * OWN_ROWS; }

DEVICE int own_column() { return lane_index() % 8 * 8; }

// What it multiplies.
DEVICE int own_sequence() { return lane_index() / 4; }

DEVICE int own_output() { return lane_index() / 4 * 8; }

DEVICE int own_input(int half) { return 32 * half + lane_index() % 4 * 8; }

// The first `count` elements, and zeros for the rest.
DEVICE Eight load_eight(const Element* first, int count) { return load_stored<Element, 8>(first, count, IN_RUNS); }

// A lane's inputs, for one sequence of eight.
struct UnitInputs {
  Eight halves[2];

  DEVICE static UnitInputs load(const Element* first, int count) {
    auto half = [&](int h) { return load_eight(first + own_input(h), count - own_input(h)); };
    return {{half(0), half(1)}};
  }
};

// A lane's sums: for its eight outputs, and sequences 2 t and 2 t + 1.
struct Sums {
  float pairs[4][4];

  DEVICE float of(int second_sequence, int output) const { return pairs[output / 2][output % 2 * 2 + second_sequence]; }
};

// A warp's sums in shared memory, for one sequence. The order and the padding let its stores cover all banks.
struct alignas(16) SumRow {
  float places[UNIT + 4];

  DEVICE static int output_at(u32 place) { return place % 32 / 4 * 8 + place / 32 * 4 + place % 4; }

  DEVICE void store(const Sums& sums, int second_sequence) {
    UNROLL
    for (int first = 0; first < 8; first += 4) {
      auto sum = [&](int j) { return sums.of(second_sequence, first + j); };
      vector_at<4>(places + 8 * first + own_output() / 2) = {{sum(0), sum(1), sum(2), sum(3)}};
    }
  }
};

struct Unit {
  Eight runs[UNIT][8];

  // In row i of the eight from `top` on. Those are permuted alike, so that a warp's reads cover all banks either way.
  DEVICE Eight& run(u32 top, int i, u32 column) {
    return runs[top + i][column / 8 ^ (top / 8 % 2 * 4 + top / 16 % 2 * 2)];
  }

  // Starts to fetch the lane's run of its row i, from `count` elements at `first`.
  DEVICE void fetch_run(int i, const Element* first, int count) {
    Eight& to = run(own_row() + i / 8 * 8, i % 8, own_column());
    if (IN_RUNS) return copy_async(&to, first, count > 0);
    to = load_eight(first, count);
  }

  // Inputs from `end` on are zeros.
  DEVICE void fetch(const Matrix& W, int first_output, int first_input, int end) {
    int row = (W.by_input ? first_input : first_output) + own_row(), rows = W.by_input ? end : W.outputs;
    int column = (W.by_input ? first_output : first_input) + own_column();
    int count = (W.by_input ? W.outputs : end) - column, pitch = W.by_input ? W.outputs : W.inputs;
    const Element* first = W.weight + i64(row) * pitch + column;
    UNROLL
    for (int i = 0; i < OWN_ROWS; i++) fetch_run(i, first + i64(i) * pitch, row + i < rows ? count : 0);
  }

  // Once this lane's copies have landed. The unit is then free.
  template <int COUNT>
  DEVICE void multiply(const UnitInputs (&x)[COUNT], bool by_input, Sums (&sums)[COUNT]) {
    sync_warp();
    if (by_input) {
      multiply_half<true>(0, x, sums);
      multiply_half<true>(1, x, sums);
    } else {
      multiply_half<false>(0, x, sums);
      multiply_half<false>(1, x, sums);
    }
    sync_warp();
  }

  template <bool BY_INPUT, int COUNT>
  DEVICE void multiply_half(int half, const UnitInputs (&x)[COUNT], Sums (&sums)[COUNT]) {
    Eight w[8];
    UNROLL
    for (int i = 0; i < 8; i++) {
      w[i] = BY_INPUT ? run(own_input(half), i, own_output()) : run(own_output(), i, own_input(half));
    }
    // An output's weights for inputs 2 p and 2 p + 1.
    auto pair = [&](int output, int p) {
      if (!BY_INPUT) return w[output].words.x[p];
      return join_halves(w[2 * p].words.x[output / 2], w[2 * p + 1].words.x[output / 2], output % 2);
    };
    UNROLL
    for (int i = 0; i < 8; i++) {
      int output = i % 4 * 2, p = i / 4 * 2;
      u32 a[4] = {pair(output, p), pair(output + 1, p), pair(output, p + 1), pair(output + 1, p + 1)};
      UNROLL
      for (int n = 0; n < COUNT; n++) {
        const u32* b = x[n].halves[half].words.x + p;
        ELEMENT_IS_F16 ? mma_f16(sums[n].pairs[i % 4], a, b[0], b[1]) : mma_bf16(sums[n].pairs[i % 4], a, b[0], b[1]);
      }
    }
  }
};
