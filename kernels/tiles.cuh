// The tile kernels' vocabulary: 16x16 matrices in a warp's registers, and tiles of them in shared memory.
#pragma once
#include "tokens.cuh"

static_assert(CAPABILITY >= 80 && sizeof(Element) == 2 && N % 16 == 0, "the tile kernels' domain");

constexpr int CHUNK = 16;  // tokens
constexpr int WARPS = THREADS / 32;

// A matrix of 16-bit numbers, bf16 unless said otherwise. Word i is a pair in the i-th 8x8 quarter, by columns.
struct alignas(16) Fragment {
  u32 x[4];
};

// A float32 matrix. Entries 2i and 2i + 1 lie where a fragment's word i does.
struct Accumulator {
  float x[8];
};

DEVICE int row_of(int entry) { return lane_index() / 4 + (entry & 2) * 4; }

DEVICE int column_of(int entry) { return lane_index() % 4 * 2 + (entry & 1) + (entry & 4) * 2; }

// The matrix of f(entry).
template <class F>
DEVICE Accumulator entrywise(F f) {
  Accumulator out;
  UNROLL
  for (int entry = 0; entry < 8; entry++) out.x[entry] = f(entry);
  return out;
}

DEVICE Accumulator operator*(const Accumulator& p, const Accumulator& q) {
  return entrywise([&](int e) { return p.x[e] * q.x[e]; });
}

DEVICE Accumulator operator+(const Accumulator& p, const Accumulator& q) {
  return entrywise([&](int e) { return p.x[e] + q.x[e]; });
}

DEVICE Accumulator operator-(const Accumulator& p, const Accumulator& q) {
  return entrywise([&](int e) { return p.x[e] - q.x[e]; });
}

DEVICE Accumulator lower(const Accumulator& m) {
  return entrywise([&](int e) { return column_of(e) <= row_of(e) ? m.x[e] : 0; });
}

DEVICE Accumulator strictly_lower(const Accumulator& m) {
  return entrywise([&](int e) { return column_of(e) < row_of(e) ? m.x[e] : 0; });
}

// Each entry becomes the sum of its row.
DEVICE Accumulator row_sums(const Accumulator& m) {
  float sums[2];
  UNROLL
  for (int half = 0; half < 2; half++) {
    float sum = (m.x[2 * half] + m.x[2 * half + 1]) + (m.x[2 * half + 4] + m.x[2 * half + 5]);
    sum += shuffle_xor(sum, 1);
    sums[half] = sum + shuffle_xor(sum, 2);
  }
  return entrywise([&](int e) { return sums[e / 2 % 2]; });
}

DEVICE Accumulator diagonal(const Accumulator& m) {
  return entrywise([&](int e) { return e / 2 % 2 == e / 4 && column_of(e) == row_of(e) ? m.x[e] : 0; });
}

DEVICE u32 pack_pair(bf16, float first, float second) { return pack_bf16(first, second); }

DEVICE u32 pack_pair(f16, float first, float second) { return pack_f16(first, second); }

DEVICE float pair_member(bf16, u32 pair, bool second) { return as_float(second ? pair & 0xffff0000 : pair << 16); }

DEVICE float pair_member(f16, u32 pair, bool second) { return f16_to_float(u16(second ? pair >> 16 : pair)); }

template <class T = bf16>
DEVICE Fragment pack(const Accumulator& m) {
  Fragment out;
  UNROLL
  for (int i = 0; i < 4; i++) out.x[i] = pack_pair(T{}, m.x[2 * i], m.x[2 * i + 1]);
  return out;
}

template <class T = bf16>
DEVICE Accumulator unpack(const Fragment& m) {
  return entrywise([&](int e) { return pair_member(T{}, m.x[e / 2], e % 2); });
}

DEVICE Fragment swap_corners(const Fragment& m) { return {{m.x[0], m.x[2], m.x[1], m.x[3]}}; }

DEVICE Fragment transpose(Fragment m) {
  UNROLL
  for (int i = 0; i < 4; i++) m.x[i] = transpose_matrix(m.x[i]);
  return swap_corners(m);
}

// sum += left rightᵀ, the one product there is: both operands are summed along their rows.
DEVICE void add_product(Accumulator& sum, const Fragment& left, const Fragment& right) {
  mma_bf16(sum.x, left.x, right.x[0], right.x[2]);
  mma_bf16(sum.x + 4, left.x, right.x[1], right.x[3]);
}

DEVICE Accumulator product(const Fragment& left, const Fragment& right) {
  Accumulator out = {};
  add_product(out, left, right);
  return out;
}

DEVICE Accumulator product_f16(const Fragment& left, const Fragment& right) {
  Accumulator out = {};
  mma_f16(out.x, left.x, right.x[0], right.x[2]);
  mma_f16(out.x + 4, left.x, right.x[1], right.x[3]);
  return out;
}

// Triangles of ones, by which a product sums over the tokens up to each token, or before it.
template <class T>
DEVICE Fragment ones_through() {
  return pack<T>(lower(entrywise([](int) { return 1.f; })));
}

template <class T>
DEVICE Fragment ones_before() {
  return pack<T>(strictly_lower(entrywise([](int) { return 1.f; })));
}

// A view of a 16x16 matrix in shared memory, whose rows are 16-byte aligned runs of eight.
template <int ROW_PITCH, int HALF_PITCH, bool TRANSPOSED = false>
struct Block {
  u16* first;

  DEVICE Block<ROW_PITCH, HALF_PITCH, !TRANSPOSED> transposed() const { return {first}; }

  DEVICE u16& stored(int row, int column) const { return first[row * ROW_PITCH + column / 8 * HALF_PITCH + column % 8]; }

  // The run that this lane names when the view's quarters move by columns, or else by rows.
  DEVICE u16* lane_run(bool by_columns) const {
    int row = lane_index() % 8, second = lane_index() & 8, third = lane_index() / 16 * 8;
    return by_columns != TRANSPOSED ? &stored(row + second, third) : &stored(row + third, second);
  }

  DEVICE Fragment load(bool by_columns = true) const {
    Fragment m;
    TRANSPOSED ? load_matrices_transposed(m.x, lane_run(by_columns)) : load_matrices(m.x, lane_run(by_columns));
    return by_columns ? m : swap_corners(m);
  }

  DEVICE void store(const Fragment& m) const {
#if CAPABILITY >= 90
    TRANSPOSED ? store_matrices_transposed(lane_run(true), m.x) : store_matrices(lane_run(true), m.x);
#else
    Fragment upright = TRANSPOSED ? transpose(m) : m;
    UNROLL
    for (int i = 0; i < 4; i++) reinterpret_cast<u32&>(stored(row_of(2 * i), column_of(2 * i))) = upright.x[i];
#endif
  }

  // As a right operand. Loaded by rows, the words land in the register pairs that the instruction takes.
  DEVICE operator Fragment() const { return load(false); }
};

// Token by token.
struct alignas(16) Square {
  using View = Block<8, 128>;
  u16 data[CHUNK * CHUNK];

  DEVICE View block() { return {data}; }
};

// Sixteen rows, as a rule a chunk's tokens. The padding spreads any eight rows over all banks.
template <int WIDTH>
struct alignas(16) Tile {
  static constexpr int BLOCKS = WIDTH / 16;
  u16 data[CHUNK][WIDTH + 8];

  DEVICE Block<WIDTH + 8, 8> operator[](int block) { return {&data[0][16 * block]}; }

  // All threads share the moves below, and each always takes the same 16 bytes. So a thread may fetch into a tile that
  // it has just drained, or round one that it has just awaited, with no barrier between.
  template <class F>
  DEVICE void each_own(F f) {
    constexpr int RUNS = WIDTH / 8;
    UNROLL
    for (int i = 0; i < CHUNK * RUNS; i += THREADS) {
      u32 index = i + thread_index(), token = index / RUNS, channel = index % RUNS * 8;
      if (CHUNK * RUNS % THREADS == 0 || token < CHUNK) {
        f(reinterpret_cast<Fragment&>(data[token][channel]), token, channel);
      }
    }
  }

  // Tokens that are not live arrive as zeros.
  template <class T>
  DEVICE void fetch(const T* array, const Tokens& tokens) {
    each_own([&](Fragment& run, int t, int channel) { copy_async(&run, array + tokens.at(t, channel), tokens.live(t)); });
  }

  // Tokens that are not live leave as zeros.
  template <class T>
  DEVICE void drain(T* array, const Tokens& tokens) {
    each_own([&](Fragment& run, int t, int channel) {
      Fragment out = tokens.live(t) ? run : Fragment{};
      if (t < tokens.count) *reinterpret_cast<Fragment*>(array + tokens.at(t, channel)) = out;
    });
  }

  DEVICE void round_to_bf16() {
    if (ELEMENT == 2) each_own([](Fragment& run, int, int) { run = pack(unpack<f16>(run)); });
  }
};

// Sixteen rows of a state or of its gradient, which a warp carries in float32.
struct StateRows {
  static constexpr int BLOCKS = N / 16;
  Accumulator block[BLOCKS];

  // Entry (row, column) becomes f(row, column).
  template <class F>
  DEVICE void fill(F f) {
    UNROLL
    for (int j = 0; j < BLOCKS; j++) block[j] = entrywise([&](int e) { return f(row_of(e), 16 * j + column_of(e)); });
  }

  // Calls f(entries, offset) on runs of COUNT neighbours.
  template <int COUNT, class F>
  DEVICE void each_run(int top, F f) {
    UNROLL
    for (int i = 0; i < 8 * BLOCKS; i += COUNT) {
      f(&block[i / 8].x[i % 8], (top + row_of(i % 8)) * N + i / 8 * 16 + column_of(i % 8));
    }
  }

  // A pool of states may have any alignment.
  DEVICE void load(const float* state, int top) {
    if (!state) return fill([](int, int) { return 0.f; });
    if (u64(state) % 8) return each_run<1>(top, [&](float* x, int at) { *x = state[at]; });
    each_run<2>(top, [&](float* x, int at) {
      Vector<float, 2> pair = vector_at<2>(state + at);
      x[0] = pair.x[0], x[1] = pair.x[1];
    });
  }

  DEVICE void store(float* state, int top) {
    if (!state) return;
    if (u64(state) % 8) return each_run<1>(top, [&](float* x, int at) { state[at] = *x; });
    each_run<2>(top, [&](float* x, int at) { vector_at<2>(state + at) = {{x[0], x[1]}}; });
  }

  DEVICE void scale_columns(const float* factors) {
    UNROLL
    for (int i = 0; i < 2 * BLOCKS; i++) {
      Vector<float, 2> pair = vector_at<2>(factors + 8 * i + column_of(0));
      UNROLL
      for (int e = 0; e < 4; e++) block[i / 2].x[i % 2 * 4 + e] *= pair.x[e % 2];
    }
  }
};

// A checkpoint is stored as bf16 fragments, [value block][key block][lane].
DEVICE Fragment& checkpoint_block(bf16* checkpoint, int value_block, int key_block) {
  return reinterpret_cast<Fragment*>(checkpoint)[(value_block * (N / 16) + key_block) * 32 + lane_index()];
}

// A block of the state before token t, a multiple of CHECKPOINT_TOKENS.
DEVICE Fragment recall_state(const Call& call, const Piece& piece, int t, int value_block, int key_block) {
  if (piece.has_checkpoint(t)) return checkpoint_block(piece.checkpoint<bf16>(call, t), value_block, key_block);
  const float* state = piece.sequence_start(call, false);
  if (!state) return {};
  state += 16 * (value_block * N + key_block);
  return pack(entrywise([&](int e) { return state[row_of(e) * N + column_of(e)]; }));
}
