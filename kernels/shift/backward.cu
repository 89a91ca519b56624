// The token shift's gradients. A live token keeps part of dmixed, and passes the rest to the one before it:
//
//   passed_t = Σ_m dmixed[m]_t mix[m]      kept_t = Σ_m dmixed[m]_t - passed_t      dx_previous = kept_previous +
//   passed_t dmix[m] = Σ_t dmixed[m]_t (previous - x_t)
//
// So whoever takes a token writes the gradient of the one before it, or of `last`. An ending passes on dfinal.
#include "shift/walk.cuh"

struct Incoming {
  Channels of[MOST_MIXES], kept = {}, passed = {};

  DEVICE Incoming(const Walk& walk, i64 token, const Channels (&mix)[MOST_MIXES]) {
    UNROLL
    for (int m = 0; m < MOST_MIXES; m++) of[m] = walk.read(walk.call.dmixed[m], token);
    UNROLL
    for (int m = 0; m < MOST_MIXES; m++) {
      kept += of[m];
      passed += of[m] * mix[m];
    }
    kept = kept - passed;
  }
};

struct Previous {
  Element* gradients;
  i64 row;
  Channels x, kept;
};

KERNEL(THREADS, RESIDENT_BLOCKS) shift_backward(const ShiftCall call) {
  Walk walk(call);
  Channels mix[MOST_MIXES], dmix[MOST_MIXES] = {};
  walk.read_mixes(mix);
  Previous previous;
  auto open = [&](int sequence, i64 token) {
    if (token == NONE) {
      previous = {call.dlast, sequence, walk.read(call.last, sequence), {}};
    } else {
      previous = {call.dx, token, walk.read(call.x, token), Incoming(walk, token, mix).kept};
    }
  };
  auto pass_back = [&](const Channels& passed) {
    walk.write(previous.gradients, previous.row, previous.kept + passed);
  };
  if (walk.has_ending()) {
    Sequence sequence = walk.ending();
    open(sequence.index, sequence.before(call, sequence.end()));
    pass_back(walk.read(call.dfinal, sequence.index));
  }
  if (!walk.has_strip()) return;

  auto take = [&](i64 token) {
    Channels x = walk.read(call.x, token);
    Incoming incoming(walk, token, mix);
    pass_back(incoming.passed);
    UNROLL
    for (int m = 0; m < MOST_MIXES; m++) dmix[m] += incoming.of[m] * (previous.x - x);
    previous = {call.dx, token, x, incoming.kept};
  };
  walk.each_token(open, take, [&](i64 token) { walk.write(call.dx, token, {}); });
  UNROLL
  for (int m = 0; m < MOST_MIXES; m++) {
    if (m < call.mixes) walk.write(call.shares, walk.job * call.mixes + m, dmix[m]);
  }
}
