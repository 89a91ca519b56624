// Several products of a matrix and a few sequences' vectors, with an activation or float32 partial sums on the way out.
//
// A block takes 64 outputs, a span of the inputs and 8 TILES sequences. Its warps take units (decode/unit.cuh) in turn,
// each through a ring of STAGES that it fills before it waits for the kernel before. They then add their sums in order.
//
// For up to SPARSE sequences, a warp first lists the inputs that are not zero for all, and fetches only their rows.
#include "decode/unit.cuh"

constexpr int WARPS = THREADS / 32, SEQUENCES = 8 * TILES, JOBS = 7;
constexpr int MOST_LISTED = 1024;
static_assert(SPAN == 8 && (!SPARSE || TILES == 1), "a lane has eight outputs");

enum class Ending : int { plain, tanh, sigmoid, squared_relu, parts };

struct Job {
  Matrix matrix;
  const Element* x;  // [sequences, inputs]
  void* y;           // [sequences, outputs], or as `parts` [spans, sequences, outputs] in float32
  Ending ending;
  int span, end_block;
};

struct Products {
  Job jobs[7];
  int sequences;
};

struct WarpMemory {
  union {
    Unit ring[STAGES];
    Vector<float, 4> sums[2 * TILES][2][32];  // by a lane's sequence, half of its outputs, and lane
  };
#if SPARSE
  u16 listed[MOST_LISTED];
#endif
};

struct Shared {
  WarpMemory of_warp[WARPS];
};

// A block's part of a job.
struct Work {
  const Matrix matrix;
  const Element* x;
  int sequences, first_output, begin, end;

  DEVICE const Element* inputs_of(int sequence) const { return x + sequence * matrix.inputs; }
};

// A warp's units, where all inputs count.
struct EveryInput {
  const Work& work;
  int first, units;

  DEVICE EveryInput(const Work& work, WarpMemory&, int warp)
      : work(work),
        first(work.begin + warp * UNIT),
        units(ceil_div(max(work.end - first, 0), WARPS * UNIT)) {}

  DEVICE int start(int unit) const { return first + unit * WARPS * UNIT; }

  DEVICE void fetch(Unit& to, int unit) const { to.fetch(work.matrix, work.first_output, start(unit), work.end); }

  DEVICE UnitInputs load(int unit, int sequence) const {
    return UnitInputs::load(work.inputs_of(sequence) + start(unit), sequence < work.sequences ? work.end - start(unit) : 0);
  }
};

#if SPARSE

// The same, of the listed inputs alone. The matrix lies by input.
struct ActiveInputs {
  const Work& work;
  u16* listed;
  int count = 0, units;

  DEVICE ActiveInputs(const Work& work, WarpMemory& memory, int warp) : work(work), listed(memory.listed) {
    constexpr int ROUNDS = MOST_LISTED / 256;
    auto first = [&](int round) { return ((round * 4 + lane_index() / 8) * WARPS + warp) * UNIT + own_column(); };
    Eight any[ROUNDS] = {};
    UNROLL
    for (int i = 0; i < SPARSE * ROUNDS; i++) {
      int sequence = i / ROUNDS, input = work.begin + first(i % ROUNDS);
      Eight x = load_eight(work.inputs_of(sequence) + input, sequence < work.sequences ? work.end - input : 0);
      UNROLL
      for (int word = 0; word < 4; word++) any[i % ROUNDS].words.x[word] |= x.words.x[word];
    }
    UNROLL
    for (int round = 0; round < ROUNDS; round++) {
      if (round * 256 * WARPS >= work.end - work.begin) break;
      UNROLL
      for (int i = 0; i < 8; i++) {
        bool active = any[round].element(i).bits;
        u32 lanes = vote(active);
        if (active) listed[count + count_ones(lanes & ((1u << lane_index()) - 1))] = first(round) + i;
        count += count_ones(lanes);
      }
    }
    units = ceil_div(count, UNIT);
    sync_warp();
  }

  // Calls f(i, input, whether there is one) for eight entries of the list.
  template <class F>
  DEVICE void each_of_eight(int first, F f) const {
    Eight entries = Eight::load(reinterpret_cast<const Element*>(listed + first));
    UNROLL
    for (int i = 0; i < 8; i++) f(i, work.begin + entries.element(i).bits, first + i < count);
  }

  DEVICE void fetch(Unit& to, int unit) const {
    int output = work.first_output + own_column(), outputs = work.matrix.outputs;
    UNROLL
    for (int row = 0; row < OWN_ROWS; row += 8) {
      each_of_eight(unit * UNIT + own_row() + row, [&](int i, int input, bool real) {
        to.fetch_run(row + i, work.matrix.weight + i64(input) * outputs + output, real ? outputs - output : 0);
      });
    }
  }

  DEVICE UnitInputs load(int unit, int sequence) const {
    UnitInputs x = {};
    UNROLL
    for (int half = 0; half < 2; half++) {
      each_of_eight(unit * UNIT + own_input(half), [&](int i, int input, bool real) {
        x.halves[half].insert(i, real && sequence < work.sequences ? work.inputs_of(sequence)[input] : Element{});
      });
    }
    return x;
  }
};

using Inputs = ActiveInputs;
#else
using Inputs = EveryInput;
#endif

DEVICE void multiply(const Work& work, WarpMemory& memory, int warp, Sums (&sums)[TILES]) {
  if (SPARSE) await_previous_kernel();
  Inputs inputs(work, memory, warp);
  auto fetch = [&](int stage, int unit) {
    if (unit < inputs.units) inputs.fetch(memory.ring[stage], unit);
    commit_copies();
  };
  UnitInputs x[STAGES][TILES];
  auto load = [&](int stage, int unit) {
    UNROLL
    for (int n = 0; n < TILES; n++) {
      if (unit < inputs.units) x[stage][n] = inputs.load(unit, 8 * n + own_sequence());
    }
  };
  UNROLL
  for (int stage = 0; stage < STAGES; stage++) fetch(stage, stage);
  if (!SPARSE) await_previous_kernel();
  UNROLL
  for (int stage = 0; stage < STAGES; stage++) load(stage, stage);
  ROLLED
  for (int first = 0; first < inputs.units; first += STAGES) {
    UNROLL
    for (int stage = 0; stage < STAGES; stage++) {
      if (first + stage >= inputs.units) break;
      await_copies<STAGES - 1>();
      memory.ring[stage].multiply(x[stage], work.matrix.by_input, sums);
      load(stage, first + stage + STAGES);
      fetch(stage, first + stage + STAGES);
    }
  }
}

DEVICE float activated(float y, Ending ending) {
  auto sigmoid = [](float z) { return fast_reciprocal(1 + fast_exp2(-1.442695041f * z)); };
  if (ending == Ending::tanh) return fabsf(y) < 0.02f ? y - y * y * y * (1.f / 3) : 2 * sigmoid(2 * y) - 1;
  if (ending == Ending::sigmoid) return sigmoid(y);
  return ending != Ending::squared_relu ? y : y <= 0 ? 0 : y * y;
}

DEVICE void write(const Job& job, i64 at, int count, const Channels& y) {
  if (job.ending == Ending::parts) return store_channels(static_cast<float*>(job.y) + at, y, count, IN_RUNS);
  Channels result = channelwise([&](int i) { return activated(y.x[i], job.ending); });
  store_channels(static_cast<Element*>(job.y) + at, result, count, IN_RUNS);
}

KERNEL(THREADS, RESIDENT_BLOCKS) decode_products(const Products call) {
  let_next_kernel_start();
  int index = 0, block = block_index();
  UNROLL
  for (int i = 0; i < JOBS - 1; i++) index += block >= call.jobs[i].end_block;
  const Job job = call.jobs[index];
  if (index) block -= call.jobs[index - 1].end_block;

  // Blocks with the same weights are neighbours, so that those are read from memory once.
  int groups = ceil_div(call.sequences, SEQUENCES), across = ceil_div(job.matrix.outputs, UNIT);
  int first_sequence = u32(block) % groups * SEQUENCES, part = u32(block) / groups / across;
  Work work = {job.matrix,
               job.x + i64(first_sequence) * job.matrix.inputs,
               call.sequences - first_sequence,
               int(u32(block) / groups % across * UNIT),
               part * job.span,
               min((part + 1) * job.span, job.matrix.inputs)};
  Shared& memory = shared<Shared>();
  int warp = warp_index(), lane = lane_index();
  Sums sums[TILES] = {};
  multiply(work, memory.of_warp[warp], warp, sums);

  // A lane has two sequences of each tile. The warps take those in turn.
  auto sequence_of = [&](int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; };
  UNROLL
  for (int i = 0; i < 4 * TILES; i++) {
    auto sum = [&](int j) { return sums[i / 4].of(i / 2 % 2, i % 2 * 4 + j); };
    if (sequence_of(i / 2) < work.sequences) memory.of_warp[warp].sums[i / 2][i % 2][lane] = {{sum(0), sum(1), sum(2), sum(3)}};
  }
  sync_block();
  UNROLL
  for (int first = 0; first < 2 * TILES; first += WARPS) {
    int i = first + warp, output = work.first_output + own_output();
    if (i >= 2 * TILES || sequence_of(i) >= work.sequences) return;
    Channels y = {};
    UNROLL
    for (const WarpMemory& each : memory.of_warp) {
      Vector<float, 4> halves[2] = {each.sums[i][0][lane], each.sums[i][1][lane]};
      y += channelwise([&](int j) { return halves[j / 4].x[j % 4]; });
    }
    i64 row = i64(part) * call.sequences + first_sequence + sequence_of(i);
    write(job, row * job.matrix.outputs + output, job.matrix.outputs - output, y);
  }
}
