// The token shift's gradients. A live token keeps part of dmixed, and passes the rest to the one before it:
//
//   passed_t = Σ_m dmixed[m]_t mix[m]      kept_t = Σ_m dmixed[m]_t - passed_t
//   dx_previous = kept_previous + passed_t      dmix[m] = Σ_t dmixed[m]_t (previous - x_t)
//
// So whoever takes a token writes the gradient of the one before it, or of `last`. An ending passes on dfinal.
#include "shift/walk.cuh"

struct Loaded {
  Raw x, dmixed[MOST_MIXES];
};

struct Parts {
  Channels kept = {}, passed = {};

  DEVICE Parts(const Loaded& token, const Channels (&mix)[MOST_MIXES]) {
    UNROLL
    for (int m = 0; m < MOST_MIXES; m++) {
      kept += widen(token.dmixed[m]);
      passed += widen(token.dmixed[m]) * mix[m];
    }
    kept = kept - passed;
  }
};

struct Previous {
  Element* gradient;
  Channels x, kept;
};

KERNEL(THREADS, RESIDENT_BLOCKS) shift_backward(const ShiftCall call) {
  Walk walk(call);
  Channels mix[MOST_MIXES], dmix[MOST_MIXES] = {};
  walk.read_mixes(mix);
  Previous previous;
  auto load = [&](i64 at) {
    Loaded token = {Raw::load(call.x + at)};
    UNROLL
    for (int m = 0; m < MOST_MIXES; m++) token.dmixed[m] = walk.read(call.dmixed[m], at);
    return token;
  };
  auto open = [&](int sequence, i64 token) {
    if (token == NONE) {
      previous = {call.dlast ? call.dlast + walk.at(sequence) : nullptr,
                  widen(walk.read(call.last, walk.at(sequence)))};
    } else {
      Loaded loaded = load(walk.at(token));
      previous = {call.dx + walk.at(token), widen(loaded.x), Parts(loaded, mix).kept};
    }
  };
  auto pass_back = [&](const Channels& passed) { walk.write(previous.gradient, 0, previous.kept + passed); };
  if (walk.has_ending()) {
    Sequence sequence = walk.ending();
    open(sequence.index, sequence.before(call, sequence.end()));
    pass_back(widen(walk.read(call.dfinal, walk.at(sequence.index))));
  }
  if (!walk.has_strip()) return;

  auto take = [&](i64 at, const Loaded& token) {
    Parts parts(token, mix);
    pass_back(parts.passed);
    UNROLL
    for (int m = 0; m < MOST_MIXES; m++) dmix[m] += widen(token.dmixed[m]) * (previous.x - widen(token.x));
    previous = {call.dx + at, widen(token.x), parts.kept};
  };
  walk.each_token(open, load, take, [&](i64 at) { walk.write(call.dx, at, {}); });
  UNROLL
  for (int m = 0; m < MOST_MIXES; m++) {
    if (m < call.mixes) walk.write(call.shares, walk.at(walk.job * call.mixes + m), dmix[m]);
  }
}
