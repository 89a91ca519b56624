// Several products of a matrix and a few sequences' vectors, with an activation or float32 partial sums on the way out.
//
// A block takes 64 outputs, a span of the inputs and 8 TILES sequences. Its warps take units (decode/unit.cuh) in turn,
// each through a ring of STAGES that it fills before it waits for the kernel before. They then add their sums in order.
//
// For up to SPARSE sequences, a warp first lists the inputs that are not zero in all of them, and fetches only their
// rows.
#include "decode/unit.cuh"

constexpr int WARPS = THREADS / 32, SEQUENCES = 8 * TILES, JOBS = 7;
constexpr int ROUNDS = (LONGEST_SPAN / WARPS + 255) / 256, MOST_LISTED = 256 * ROUNDS;
static_assert(SPAN <= 4 && (!SPARSE || TILES == 1), "a thread finishes neighbouring outputs");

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
    SumRow sums[SEQUENCES];
  };
#if SPARSE
  Element listed[1 + SPARSE][MOST_LISTED];  // the inputs' numbers, and then each sequence's values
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
      : work(work), first(work.begin + warp * UNIT), units(ceil_div(max(work.end - first, 0), WARPS * UNIT)) {}

  DEVICE int start(int unit) const { return first + unit * WARPS * UNIT; }

  DEVICE void fetch(Unit& to, int unit) const { to.fetch(work.matrix, work.first_output, start(unit), work.end); }

  DEVICE UnitInputs load(int unit, int sequence) const {
    return UnitInputs::load(work.inputs_of(sequence) + start(unit),
                            sequence < work.sequences ? work.end - start(unit) : 0);
  }
};

#if SPARSE

// The same, of the listed inputs alone. The matrix lies by input.
struct ActiveInputs {
  const Work& work;
  Element (*listed)[MOST_LISTED];
  int count = 0, units;

  DEVICE ActiveInputs(const Work& work, WarpMemory& memory, int warp) : work(work), listed(memory.listed) {
    auto first = [&](int round) { return ((round * 4 + lane_index() / 8) * WARPS + warp) * UNIT + own_column(); };
    Eight x[ROUNDS][SPARSE];
    UNROLL
    for (int i = 0; i < ROUNDS * SPARSE; i++) {
      int round = i / SPARSE, sequence = i % SPARSE, input = work.begin + first(round);
      x[round][sequence] =
          load_eight(work.inputs_of(sequence) + input, sequence < work.sequences ? work.end - input : 0);
    }
    UNROLL
    for (int round = 0; round < ROUNDS; round++) {
      if (round * 256 * WARPS >= work.end - work.begin) break;
      UNROLL
      for (int i = 0; i < 8; i++) list(first(round) + i, [&](int sequence) { return x[round][sequence].element(i); });
    }
    units = ceil_div(count, UNIT);
    if (int at = count + lane_index(); at < (count + 7) / 8 * 8) {  // values are read eight at a time
      UNROLL
      for (int row = 1; row <= SPARSE; row++) listed[row][at] = {};
    }
    sync_warp();
  }

  // The whole warp must ask, each lane for an input of its own.
  template <class Value>
  DEVICE void list(u16 input, Value value_in) {
    bool active = false;
    UNROLL
    for (int sequence = 0; sequence < SPARSE; sequence++) active |= value_in(sequence).bits;
    u32 lanes = vote(active), at = count + count_ones(lanes & ((1u << lane_index()) - 1));
    count += count_ones(lanes);
    UNROLL
    for (int row = 0; row <= SPARSE; row++) {
      if (active) listed[row][at] = row ? value_in(row - 1) : Element{input};
    }
  }

  DEVICE void fetch(Unit& to, int unit) const {
    int output = work.first_output + own_column(), outputs = work.matrix.outputs, first = unit * UNIT + own_row();
    const Element* column = work.matrix.weight + i64(work.begin) * outputs + output;
    auto inputs = Stored<Element, OWN_ROWS>::load(listed[0] + first);
    UNROLL
    for (int i = 0; i < OWN_ROWS; i++) {
      to.fetch_run(i, column + i64(inputs.element(i).bits) * outputs, first + i < count ? outputs - output : 0);
    }
  }

  DEVICE UnitInputs load(int unit, int sequence) const {
    return UnitInputs::load(listed[1 + sequence % SPARSE] + unit * UNIT, sequence < SPARSE ? count - unit * UNIT : 0);
  }
};

using Inputs = ActiveInputs;
#else
using Inputs = EveryInput;
#endif

// If the next kernel started sooner, its weights would hold up the small loads that everything waits for.
DEVICE void take_turn() {
  await_previous_kernel();
  let_next_kernel_start();
}

DEVICE void multiply(const Work& work, WarpMemory& memory, int warp, Sums (&sums)[TILES]) {
  if (SPARSE) take_turn();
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
  if (!SPARSE) take_turn();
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

DEVICE Channels activated(const Channels& y, Ending ending) {
  auto sigmoid = [](float z) { return fast_reciprocal(1 + fast_exp2(-1.442695041f * z)); };
  auto tanh = [&](float z) { return fabsf(z) < 0.02f ? z - z * z * z * (1.f / 3) : 2 * sigmoid(2 * z) - 1; };
  if (ending == Ending::plain) return y;
  if (ending == Ending::squared_relu) return channelwise([&](int i) { return y.x[i] <= 0 ? 0 : y.x[i] * y.x[i]; });
  return channelwise([&](int i) { return ending == Ending::tanh ? tanh(y.x[i]) : sigmoid(y.x[i]); });
}

KERNEL(THREADS, RESIDENT_BLOCKS) decode_products(const Products call) {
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
               min(call.sequences - first_sequence, SEQUENCES),
               int(u32(block) / groups % across * UNIT),
               part * job.span,
               min((part + 1) * job.span, job.matrix.inputs)};
  Shared& memory = shared<Shared>();
  int warp = warp_index();
  Sums sums[TILES] = {};
  multiply(work, memory.of_warp[warp], warp, sums);

  UNROLL
  for (int i = 0; i < 2 * TILES; i++) {
    int sequence = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
    if (sequence < work.sequences) memory.of_warp[warp].sums[sequence].store(sums[i / 2], i % 2);
  }
  sync_block();

  constexpr int ACROSS = UNIT / SPAN;
  int place = u32(thread_index()) % ACROSS * SPAN, output = work.first_output + SumRow::output_at(place);
  ROLLED
  for (int sequence = u32(thread_index()) / ACROSS; sequence < work.sequences; sequence += THREADS / ACROSS) {
    Channels y = {};
    UNROLL
    for (int other = 0; other < WARPS; other++)
      y += load_channels(memory.of_warp[other].sums[sequence].places + place, SPAN, true);
    i64 at = (i64(part) * call.sequences + first_sequence + sequence) * job.matrix.outputs + output;
    int count = job.matrix.outputs - output;
    if (job.ending == Ending::parts) {
      store_channels(static_cast<float*>(job.y) + at, y, count, IN_RUNS);
    } else {
      store_channels(static_cast<Element*>(job.y) + at, activated(y, job.ending), count, IN_RUNS);
    }
  }
}
