// The tile kernels' vocabulary: 16x16 matrices in a warp's registers, and tiles of them in shared memory.
#pragma once
#include "common/tokens.cuh"

static_assert(CAPABILITY >= 80 && sizeof(Element) == 2 && N % 16 == 0, "the tile kernels' domain");

constexpr int CHUNK = 16;  // tokens

// A matrix of 16-bit numbers, bf16 unless said otherwise. Word i is a pair of neighbours in the i-th 8x8 quarter. In
// each quarter, lane l has row l / 4, at columns 2 (l % 4) and the next.
//
//                 columns 0-7    columns 8-15
//     rows 0-7    word 0         word 2
//     rows 8-15   word 1         word 3
struct alignas(16) Fragment {
  u32 x[4];
};

// A float32 matrix. Entries 2i and 2i + 1 lie where a fragment's word i does.
struct Accumulator {
  float x[8];
};

DEVICE int row_in_lane(int entry) { return (entry & 2) * 4; }

DEVICE int column_in_lane(int entry) { return (entry & 1) + (entry & 4) * 2; }

DEVICE int row_of(int entry) { return lane_index() / 4 + row_in_lane(entry); }

DEVICE int column_of(int entry) { return lane_index() % 4 * 2 + column_in_lane(entry); }

// The matrix of f(entry).
template <class F>
DEVICE Accumulator entrywise(F f) {
  Accumulator out;
  UNROLL
  for (int entry = 0; entry < 8; entry++) out.x[entry] = f(entry);
  return out;
}

DEVICE Accumulator filled(float x) {
  return entrywise([&](int) { return x; });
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

// Each entry becomes the last of its row, which the fourth of that row's lanes holds.
DEVICE Accumulator last_column(const Accumulator& m) {
  constexpr int UPPER_RIGHT = 5, LOWER_RIGHT = 7;
  float last[2] = {shuffle(m.x[UPPER_RIGHT], lane_index() | 3), shuffle(m.x[LOWER_RIGHT], lane_index() | 3)};
  return entrywise([&](int e) { return last[e / 2 % 2]; });
}

DEVICE Accumulator diagonal(const Accumulator& m) {
  return entrywise([&](int e) { return e / 2 % 2 == e / 4 && column_of(e) == row_of(e) ? m.x[e] : 0; });
}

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

DEVICE Fragment operator&(const Fragment& p, const Fragment& q) {
  return {{p.x[0] & q.x[0], p.x[1] & q.x[1], p.x[2] & q.x[2], p.x[3] & q.x[3]}};
}

// `bits` wherever f(entry) holds, and zero elsewhere.
template <class F>
DEVICE Fragment where(u32 bits, F f) {
  Fragment out;
  UNROLL
  for (int i = 0; i < 4; i++) out.x[i] = (f(2 * i) ? bits : 0) | (f(2 * i + 1) ? bits << 16 : 0);
  return out;
}

DEVICE Fragment select(bool first, const Fragment& p, const Fragment& q) {
  Fragment out;
  UNROLL
  for (int i = 0; i < 4; i++) out.x[i] = first ? p.x[i] : q.x[i];
  return out;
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

constexpr u32 BF16_ONE = 0x3f80;

// `bits` wherever the column lies `gap` or more before the row, and zero elsewhere. A product with it sums over tokens.
DEVICE Fragment triangle(u32 bits, int gap) {
  int reach = row_of(0) - column_of(0) - gap;
  u32 both = bits << 16 | bits, corner = reach > 0 ? both : reach == 0 ? bits : 0;
  return {{corner, both, 0, corner}};
}

DEVICE Fragment lower(const Fragment& m, bool strictly = false) { return m & triangle(0xffff, strictly); }

// Where a number lies in a tile of 16 rows. Each row's runs of eight are permuted, so that any eight rows cover all
// banks. Padding the rows would do that too, but copies from global memory would then take twice the work.
//
//     row 0 holds its runs in the order   0 1 2 3 4 5 6 7
//     row 1                               1 0 3 2 5 4 7 6
//     row 2                               2 3 0 1 6 7 4 5    and so on
//
// The banks span 64 numbers. In a narrower tile, the rows that lie in one such span have the same order. A wider one
// has eight rows of its first 64 columns, eight of the next 64, and so on. These are also the layouts of `wgmma`.
template <int WIDTH>
DEVICE u32 tile_offset(u32 row, u32 column) {
  constexpr u32 ROWS_A_SPAN = WIDTH < 64 ? 64 / WIDTH : 1;
  u32 swizzle = row % 8 / ROWS_A_SPAN;
  if (WIDTH <= 64) return row * WIDTH + (column ^ (8 * swizzle));
  return row / 8 * 8 * WIDTH + (column / 64 * 8 + row % 8) * 64 + (column % 64 ^ (8 * swizzle));
}

// For an offset that depends on the lane. Taken as bytes, it serves every tile from one register.
DEVICE u16* lane_place(u16* tile, u32 offset) {
  return reinterpret_cast<u16*>(reinterpret_cast<u8*>(tile) + opaque(2 * offset));
}

// A view of a 16x16 matrix in such a tile.
template <int WIDTH, bool TRANSPOSED = false>
struct Block {
  u16* tile;
  u32 first_column;
  bool rotates = false;

  DEVICE Block<WIDTH, !TRANSPOSED> transposed() const { return {tile, first_column, rotates}; }

  // Each row of the tile one higher, and the first last. Only to load and store.
  DEVICE Block rotated() const { return {tile, first_column, true}; }

  // The swizzle stays within a span of 64 columns, where adding a block's first column is an exclusive or. Written so,
  // the part that depends on the lane is the same for every block of every tile, and takes one register.
  DEVICE u16& stored(u32 row, u32 column) const {
    if (rotates) row = (row + 1) % CHUNK;
    u16* span = tile + tile_offset<WIDTH>(0, first_column / 64 * 64);
    return *lane_place(span, tile_offset<WIDTH>(row, column) ^ (first_column % 64));
  }

  // The run that this lane names when the view's quarters move by columns, or else by rows.
  DEVICE u16* lane_run(bool by_columns) const {
    int row = lane_index() % 8, second = lane_index() & 8, third = lane_index() / 16 * 8;
    return by_columns != TRANSPOSED ? &stored(row + second, third) : &stored(row + third, second);
  }

  DEVICE Fragment load(bool by_columns = true) const {
    Fragment m;
    if (TRANSPOSED) {
      load_matrices_transposed(m.x, lane_run(by_columns));
    } else {
      load_matrices(m.x, lane_run(by_columns));
    }
    return by_columns ? m : swap_corners(m);
  }

  DEVICE void store(const Fragment& m, bool by_columns = true) const {
#if CAPABILITY >= 90
    Fragment ordered = by_columns ? m : swap_corners(m);
    u16* run = lane_run(by_columns);
    if (TRANSPOSED) {
      store_matrices_transposed(run, ordered.x);
    } else {
      store_matrices(run, ordered.x);
    }
#else
    Fragment upright = TRANSPOSED ? transpose(m) : m;
    UNROLL
    for (int i = 0; i < 4; i++) {
      // Eight rows on, the swizzle is the same. Saying so halves the registers that hold these addresses.
      u16* place = rotates ? &stored(row_of(2 * i), column_of(2 * i))
                           : &stored(row_of(0), column_of(2 * i)) + tile_offset<WIDTH>(row_in_lane(2 * i), 0);
      *reinterpret_cast<u32*>(place) = upright.x[i];
    }
#endif
  }

  // As a right operand. Loaded by rows, the words land in the register pairs that the instruction takes.
  DEVICE operator Fragment() const { return load(false); }
};

template <int WIDTH>
DEVICE Block<WIDTH> select(bool first, Block<WIDTH> p, Block<WIDTH> q) {
  return {first ? p.tile : q.tile, p.first_column};
}

// A number for each column of a tile, stored in the order in which lanes hold those.
template <int WIDTH>
struct ColumnFactors {
  Vector<float, 4> of_lane[WIDTH / 16][4];

  DEVICE float& operator[](int column) {
    return of_lane[column / 16][column % 8 / 2].x[column % 16 / 8 * 2 + column % 2];
  }

  // The same in every row.
  DEVICE Accumulator load(int block) const {
    Vector<float, 4> four = of_lane[block][lane_index() % 4];
    return entrywise([&](int e) { return four.x[e / 4 * 2 + e % 2]; });
  }

  DEVICE void store_last_row(int block, const Accumulator& m) {
    if (row_of(2) == 15) of_lane[block][lane_index() % 4] = {{m.x[2], m.x[3], m.x[6], m.x[7]}};
  }

  // For a matrix whose rows are the tile's columns.
  DEVICE void store_first_column(int block, const Accumulator& m) {
    if (column_of(0) > 0) return;
    (*this)[16 * block + row_of(0)] = m.x[0];
    (*this)[16 * block + row_of(2)] = m.x[2];
  }
};

// Sixteen rows, as a rule a chunk's tokens. `wgmma` takes the swizzle from the address, so there it must start afresh.
template <int WIDTH>
struct alignas(!GROUPED     ? 128
               : WIDTH < 64 ? 16 * WIDTH
                            : 1024) Tile {
  static constexpr int BLOCKS = WIDTH / 16;
  u16 data[CHUNK * WIDTH];

  DEVICE Block<WIDTH> operator[](u32 block) { return {data, 16 * block}; }

  DEVICE u16& operator()(int row, int column) { return data[tile_offset<WIDTH>(row, column)]; }

  // MOVERS consecutive threads share each move below, and each always takes the same 16 bytes. So a thread may fetch
  // into a tile that it has just drained, or round one that it has just awaited, with no barrier between.
  //
  // Calls f(run, token, how far that lies from the thread's first run where tokens are `stride` apart).
  template <int MOVERS, class F>
  DEVICE void each_own(i64 stride, F f) {
    constexpr int SPAN_RUNS = WIDTH < 64 ? WIDTH / 8 : 8, AT_ONCE = MOVERS / SPAN_RUNS;
    static_assert(CHUNK % AT_ONCE == 0, "whole tokens at a time");
    u32 mover = u32(thread_index()) % MOVERS, own = mover / SPAN_RUNS, channel = mover % SPAN_RUNS * 8;
    UNROLL
    for (int first = 0; first < CHUNK; first += AT_ONCE) {
      u16* row = lane_place(data, tile_offset<WIDTH>(first % 8 + own, channel));
      UNROLL
      for (int span = 0; span < WIDTH; span += 64) {
        f(*reinterpret_cast<Fragment*>(row + tile_offset<WIDTH>(first / 8 * 8, span)), first + own,
          first * stride + span);
      }
    }
  }

  // Calls f(run, token, its place in the array).
  template <int MOVERS, class T, class F>
  DEVICE void each_move(T* array, const Tokens& tokens, F f) {
    constexpr int COLUMNS = WIDTH < 64 ? WIDTH : 64;
    u32 first = u32(thread_index()) % MOVERS * 8;
    T* place = array + tokens.at(first / COLUMNS, first % COLUMNS);
    each_own<MOVERS>(tokens.stride, [&](Fragment& run, int t, i64 further) { f(run, t, place + further); });
  }

  // Tokens that are not live arrive as zeros.
  template <int MOVERS = 32, class T>
  DEVICE void fetch(const T* array, const Tokens& tokens) {
    each_move<MOVERS>(array, tokens,
                      [&](Fragment& run, int t, const T* from) { copy_async(&run, from, tokens.live(t)); });
  }

  // Tokens that are not live leave as zeros.
  template <int MOVERS = 32, class T>
  DEVICE void drain(T* array, const Tokens& tokens) {
    if (tokens.unmasked != 0xffff) {
      each_own<MOVERS>(0, [&](Fragment& run, int t, i64) {
        if (!tokens.live(t)) run = {};
      });
    }
    each_move<MOVERS>(array, tokens, [&](Fragment& run, int t, T* to) {
      Fragment out = run;
      if (t < tokens.count) *reinterpret_cast<Fragment*>(to) = out;
    });
  }

  template <int MOVERS = 32>
  DEVICE void round_to_bf16() {
    if (ELEMENT_IS_F16) each_own<MOVERS>(0, [](Fragment& run, int, i64) { run = pack(unpack<f16>(run)); });
  }
};

// Token by token.
struct Square : Tile<CHUNK> {
  using View = Block<CHUNK>;

  DEVICE View block() { return {data, 0}; }
};
