// Several products of a matrix and a few sequences' vectors, with an activation or float32 partial sums on the way out.
//
// A block takes 64 outputs, a span of the inputs and 8 TILES sequences. Its warps take units (decode/unit.cuh) in turn,
// each through a ring of STAGES that it fills before it waits for the kernel before. They then add their sums in order.
//
// If SPARSE, a warp first lists the inputs that are not zero for some sequence, and fetches only their rows.
#include "common/channels.cuh"
#include "decode/unit.cuh"

constexpr int WARPS = THREADS / 32, SEQUENCES = 8 * TILES, JOBS = 7;
constexpr int AHEAD = TILES <= 2 ? STAGES : 1;  // units whose inputs are on their way, as registers allow
constexpr int MOST_LISTED = 512;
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
    Vector<float, 4> sums[TILES][2][2][32];  // by sequence of the lane's two, half of its outputs, and lane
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
};

// A warp's units, where all inputs count.
struct EveryInput {
  const Work& work;
  int first, units;

  DEVICE EveryInput(const Work& work, WarpMemory&, int warp)
      : work(work),
        first(work.begin + warp * UNIT_INPUTS),
        units(ceil_div(max(work.end - first, 0), WARPS * UNIT_INPUTS)) {}

  DEVICE int start(int unit) const { return first + unit * WARPS * UNIT_INPUTS; }

  DEVICE void fetch(Unit& to, int unit) const { to.fetch(work.matrix, work.first_output, start(unit), work.end); }

  DEVICE Eight load(int unit, int sequence) const {
    int input = start(unit) + own_input();
    return load_eight(work.x + sequence * work.matrix.inputs + input, sequence < work.sequences ? work.end - input : 0);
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
    auto first = [&](int round) { return ((round * 8 + lane_index() / 4) * WARPS + warp) * UNIT_INPUTS + own_input(); };
    Eight any[ROUNDS] = {};
    UNROLL
    for (int i = 0; i < SPARSE * ROUNDS; i++) {
      int sequence = i / ROUNDS, input = work.begin + first(i % ROUNDS);
      Eight x = load_eight(work.x + sequence * work.matrix.inputs + input, sequence < work.sequences ? work.end - input : 0);
      UNROLL
      for (int word = 0; word < 4; word++) any[i % ROUNDS].words.x[word] |= x.words.x[word];
    }
    UNROLL
    for (int i = 0; i < 8 * ROUNDS; i++) {
      if (i == 8 && work.end - work.begin <= 256 * WARPS) break;
      bool active = any[i / 8].element(i % 8).bits;
      u32 lanes = vote(active);
      if (active) listed[count + count_ones(lanes & ((1u << lane_index()) - 1))] = first(i / 8) + i % 8;
      count += count_ones(lanes);
    }
    units = ceil_div(count, UNIT_INPUTS);
    sync_warp();
  }

  // Calls f(i, input, whether there is one) for the lane's eight.
  template <class F>
  DEVICE void each(int unit, F f) const {
    int first = unit * UNIT_INPUTS + own_input();
    Eight places = Eight::load(reinterpret_cast<const Element*>(listed + first));
    UNROLL
    for (int i = 0; i < 8; i++) f(i, work.begin + places.element(i).bits, first + i < count);
  }

  DEVICE void fetch(Unit& to, int unit) const {
    int output = work.first_output + own_output(), outputs = work.matrix.outputs;
    each(unit, [&](int i, int input, bool real) {
      to.fetch_run(i, work.matrix.weight + i64(input) * outputs + output, real ? outputs - output : 0);
    });
  }

  DEVICE Eight load(int unit, int sequence) const {
    Eight x = {};
    each(unit, [&](int i, int input, bool real) {
      x.insert(i, real && sequence < work.sequences ? work.x[sequence * work.matrix.inputs + input] : Element{});
    });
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
  Eight x[AHEAD][TILES];
  auto load = [&](int stage, int unit) {
    UNROLL
    for (int n = 0; n < TILES; n++) {
      if (unit < inputs.units) x[stage % AHEAD][n] = inputs.load(unit, 8 * n + own_sequence());
    }
  };
  UNROLL
  for (int stage = 0; stage < STAGES; stage++) fetch(stage, stage);
  if (!SPARSE) await_previous_kernel();
  UNROLL
  for (int stage = 0; stage < AHEAD; stage++) load(stage, stage);
  ROLLED
  for (int first = 0; first < inputs.units; first += STAGES) {
    UNROLL
    for (int stage = 0; stage < STAGES; stage++) {
      if (first + stage >= inputs.units) break;
      await_copies<STAGES - 1>();
      memory.ring[stage].multiply(x[stage % AHEAD], work.matrix.by_input, sums);
      load(stage, first + stage + AHEAD);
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

KERNEL(THREADS, RESIDENT_BLOCKS) decode_products(const Products call) {
  let_next_kernel_start();
  int index = 0, block = block_index();
  UNROLL
  for (int i = 0; i < JOBS - 1; i++) index += block >= call.jobs[i].end_block;
  const Job job = call.jobs[index];
  if (index) block -= call.jobs[index - 1].end_block;

  // Blocks with the same weights are neighbours, so that those are read from memory once.
  int groups = ceil_div(call.sequences, SEQUENCES), across = ceil_div(job.matrix.outputs, UNIT_OUTPUTS);
  int first_sequence = u32(block) % groups * SEQUENCES, part = u32(block) / groups / across;
  Work work = {job.matrix,
               job.x + i64(first_sequence) * job.matrix.inputs,
               call.sequences - first_sequence,
               int(u32(block) / groups % across * UNIT_OUTPUTS),
               part * job.span,
               min((part + 1) * job.span, job.matrix.inputs)};
  Shared& memory = shared<Shared>();
  int warp = warp_index(), lane = lane_index();
  Sums sums[TILES] = {};
  multiply(work, memory.of_warp[warp], warp, sums);

  auto sequence_of = [&](int tile, int second) { return 8 * tile + lane % 4 * 2 + second; };
  sync_warp();
  UNROLL
  for (int i = 0; i < 4 * TILES; i++) {
    int tile = i / 4, second = i / 2 % 2, half = i % 2;
    auto sum = [&](int j) { return sums[tile].of(second, 4 * half + j); };
    if (sequence_of(tile, second) < work.sequences) {
      memory.of_warp[warp].sums[tile][second][half][lane] = {{sum(0), sum(1), sum(2), sum(3)}};
    }
  }
  sync_block();

  static_assert(2 * TILES <= WARPS, "a warp adds up one sequence of each lane's two, in one tile");
  int tile = warp / 2, second = warp % 2, sequence = sequence_of(tile, second);
  if (tile >= TILES || sequence >= work.sequences) return;
  Channels y = {};
  UNROLL
  for (const WarpMemory& each : memory.of_warp) {
    Vector<float, 4> halves[2] = {each.sums[tile][second][0][lane], each.sums[tile][second][1][lane]};
    y += channelwise([&](int i) { return halves[i / 4].x[i % 4]; });
  }
  int output = work.first_output + own_output(), count = job.matrix.outputs - output;
  i64 at = (i64(part) * call.sequences + first_sequence + sequence) * job.matrix.outputs + output;
  if (job.ending == Ending::parts) return store_channels(static_cast<float*>(job.y) + at, y, count, IN_RUNS);
  y = channelwise([&](int i) { return activated(y.x[i], job.ending); });
  store_channels(static_cast<Element*>(job.y) + at, y, count, IN_RUNS);
}
