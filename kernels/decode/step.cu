// The time mix for one token a sequence, as mix/step.cu, with the state fetched before the kernel before has ended.
//
// With UNITS, it also does the second half of the low-rank projections for its head, which saves a launch. Their units
// (decode/unit.cuh) are dealt among the warps. Projection p takes the place of sequence p, so one set of sums holds all.
#include "decode/unit.cuh"
#include "mix/step.cuh"

constexpr int PROJECTIONS = 4;  // to w, the rate, g and v_gate

struct DecodeStep : MixCall {
  Matrix up[4];
  const Element* inner[4];  // [sequences, the rank]
};

#if UNITS

struct Projections {
  static constexpr int OWN = (UNITS + GROUP_WARPS - 1) / GROUP_WARPS;

  Unit units[UNITS];
  alignas(16) float sums[GROUP_WARPS][PROJECTIONS][UNIT];

  // Calls f(which of the warp's units, the unit, its projection, its first input).
  template <class F>
  DEVICE void each_own(const DecodeStep& call, int warp, F f) {
    UNROLL
    for (int i = 0; i < OWN; i++) {
      int unit = i * GROUP_WARPS + warp, input = unit * UNIT, p = 0;
      UNROLL
      for (int earlier = 0; earlier < PROJECTIONS - 1; earlier++) {
        int padded = ceil_div(call.up[earlier].inputs, UNIT) * UNIT;
        if (p == earlier && input >= padded) input -= padded, p++;
      }
      if (unit < UNITS && input < call.up[p].inputs) f(i, units[unit], p, input);
    }
  }

  DEVICE void fetch(const DecodeStep& call, int head, int warp) {
    each_own(call, warp, [&](int, Unit& unit, int p, int input) {
      unit.fetch(call.up[p], head * N, input, call.up[p].inputs);
    });
    commit_copies();
  }

  // For the whole block.
  DEVICE void multiply(const DecodeStep& call, int sequence, int warp) {
    UnitInputs x[OWN][1];
    each_own(call, warp, [&](int i, Unit&, int p, int input) {
      int rank = call.up[p].inputs;
      x[i][0] = UnitInputs::load(call.inner[p] + i64(sequence) * rank + input, own_sequence() == p ? rank - input : 0);
    });
    await_copies<0>();
    Sums own[1] = {};
    each_own(call, warp, [&](int i, Unit& unit, int p, int) { unit.multiply(x[i], call.up[p].by_input, own); });
    UNROLL
    for (int second = 0; second < 2; second++) {
      Vector<float, 8> outputs;
      UNROLL
      for (int j = 0; j < 8; j++) outputs.x[j] = own[0].of(second, j);
      if (int p = lane_index() % 4 * 2 + second; p < PROJECTIONS) vector_at<8>(sums[warp][p] + own_output()) = outputs;
    }
    sync_block();
  }

  // The lane's channels of the head.
  DEVICE Raw result(int p) const {
    Channels total = {};
    UNROLL
    for (int warp = 0; warp < GROUP_WARPS; warp++) total += own_channels(sums[warp][p]);
    return narrow<Element>(without_padding(total));
  }
};

#endif

struct Shared {
  Step<Io>::Shared step;
#if UNITS
  Projections projections;
#endif
};

KERNEL(THREADS, RESIDENT_BLOCKS) decode_step(const DecodeStep call) {
  let_next_kernel_start();
  static_assert(sizeof(Shared) == SHARED_BYTES, "Python disagrees about the size of shared memory");
  Shared& memory = *static_cast<Shared*>(plain_shared_memory());
  Piece piece = locate_sequence(call, block_index(), 1);
  Io io = {call, piece};
  Step<Io> step = {call, piece, io, memory.step};
  int warp = warp_index();
  Io::Loaded loaded = {};
  if (warp == 0) loaded.weights.load(call, piece.head);
  piece.slot = slot_of(call, piece.sequence);
  if (!piece.runs(call)) {
    await_previous_kernel();
    return io.blank();
  }
  StoredLines stored = {memory.step.staged, team_index() * LINES};
  stored.start_load(step.start());
#if UNITS
  memory.projections.fetch(call, piece.head, warp);
#endif

  await_previous_kernel();
  if (warp == 0) io.load_tokens(step.token(0), loaded, !UNITS);
#if UNITS
  memory.projections.multiply(call, piece.sequence, warp);
  Raw* projected[PROJECTIONS] = {&loaded.w, &loaded.rate, &loaded.g, &loaded.v_gate};
  UNROLL
  for (int p = 0; p < PROJECTIONS; p++) {
    if (warp == 0) *projected[p] = memory.projections.result(p);
  }
#endif
  if (warp == 0) step.deposit(0, loaded);
  StateLines S = stored.finish_load(step.start());
  step.take(S, stored, 0, true);
  sync_block();
  if (warp == 0) step.write(0);
}
