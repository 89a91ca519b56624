// A warp's unit of a product: 64 outputs by 32 inputs of a matrix, times those inputs for eight sequences at a time.
//
// The weights are the 16-row operand of `mma`, so eight sequences cost what one does. Any order of inputs or outputs
// gives the same sums, so lane 4 g + t simply takes outputs 8 g to 8 g + 7 and inputs 8 t to 8 t + 7. Those are eight
// runs of 16 bytes whichever way the matrix lies. A lane reads back only what it fetched, so it waits for no other.
//
// Unless IN_RUNS, a run may begin at any element, and is moved element by element.
#pragma once
#include "common/block.cuh"

constexpr int UNIT_OUTPUTS = 64, UNIT_INPUTS = 32;

using Eight = Stored<Element, 8>;

struct Matrix {
  const Element* weight;
  int inputs, outputs;
  bool by_input;  // whether it lies as [inputs, outputs]
};

DEVICE int own_sequence() { return lane_index() / 4; }  // of the eight whose inputs the warp loads

DEVICE int own_output() { return lane_index() / 4 * 8; }

DEVICE int own_input() { return lane_index() % 4 * 8; }

// The first `count` elements, and zeros for the rest.
DEVICE Eight load_eight(const Element* first, int count) {
  if (IN_RUNS) return count > 0 ? Eight::load(first) : Eight{};
  Eight run = {};
  UNROLL
  for (int i = 0; i < 8; i++) {
    if (i < count) run.insert(i, first[i]);
  }
  return run;
}

// A lane's sums: for its eight outputs, and sequences 2 t and 2 t + 1.
struct Sums {
  float pairs[4][4];

  DEVICE float of(int second_sequence, int output) const { return pairs[output / 2][output % 2 * 2 + second_sequence]; }
};

struct Unit {
  Eight runs[8][32];

  // Starts to fetch run i from `count` elements at `first`.
  DEVICE void fetch_run(int i, const Element* first, int count) {
    if (IN_RUNS) return copy_line_async(&runs[i][lane_index()], first, count > 0);
    runs[i][lane_index()] = load_eight(first, count);
  }

  // Inputs from `end` on are zeros.
  DEVICE void fetch(const Matrix& W, int first_output, int first_input, int end) {
    int output = first_output + own_output(), input = first_input + own_input();
    int row = W.by_input ? input : output, rows = W.by_input ? end : W.outputs;
    int column = W.by_input ? output : input, count = (W.by_input ? W.outputs : end) - column;
    int pitch = W.by_input ? W.outputs : W.inputs;
    const Element* first = W.weight + i64(row) * pitch + column;
    UNROLL
    for (int i = 0; i < 8; i++) fetch_run(i, first + i * pitch, row + i < rows ? count : 0);
  }

  template <int COUNT>
  DEVICE void multiply(const Eight (&x)[COUNT], bool by_input, Sums (&sums)[COUNT]) const {
    auto all = [&](bool transposed) {
      Eight w[8];
      UNROLL
      for (int i = 0; i < 8; i++) w[i] = runs[i][lane_index()];
      // An output's weights for inputs 2 p and 2 p + 1.
      auto pair = [&](int output, int p) {
        if (!transposed) return w[output].words.x[p];
        return join_halves(w[2 * p].words.x[output / 2], w[2 * p + 1].words.x[output / 2], output % 2);
      };
      UNROLL
      for (int i = 0; i < 8; i++) {
        int output = i % 4 * 2, p = i / 4 * 2;
        u32 a[4] = {pair(output, p), pair(output + 1, p), pair(output, p + 1), pair(output + 1, p + 1)};
        UNROLL
        for (int n = 0; n < COUNT; n++) {
          float* c = sums[n].pairs[i % 4];
          ELEMENT_IS_F16 ? mma_f16(c, a, x[n].words.x[p], x[n].words.x[p + 1])
                         : mma_bf16(c, a, x[n].words.x[p], x[n].words.x[p + 1]);
        }
      }
    };
    by_input ? all(true) : all(false);
  }
};
