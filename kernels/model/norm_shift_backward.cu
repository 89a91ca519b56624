// The gradients of model/norm_shift.cuh. A live token passes part of dmixed to the one before it:
//
//   passed = Σ_m dmixed[m] mix[m]      dy = Σ_m dmixed[m] - passed + the next token's passed
//   dn = dy weight                     dx = dadded = dtotal + (dn - mean dn - n mean(dn n)) scale
//   dweight = Σ_t dy n                 dbias = Σ_t dy      dmix[m] = Σ_t dmixed[m] (previous y - y)
//
// A block walks back through a strip of tokens, with its shares of the last line in registers. That leaves few for
// loads, so it reads the weights again for each token, and has the L2 cache fetch the tokens ahead. The blocks after
// the strips take one sequence each, and write dlast.
#include "model/norm_shift.cuh"

struct Shared {
  RowTotals<2> sums[2];
#if CROWDED
  Vector<float, 4> dmix[MIXES][SPAN / 4][THREADS];
#endif
};

// A thread's share of dmix. It is in registers, unless the rows are so wide that those would not suffice.
struct MixShares {
  Shared& memory;
#if CROWDED
  DEVICE Channels get(int m) const {
    return channelwise([&](int i) { return memory.dmix[m][i / 4][thread_index()].x[i % 4]; });
  }

  DEVICE void set(int m, const Channels& p) {
    UNROLL
    for (int i = 0; i < SPAN; i++) memory.dmix[m][i / 4][thread_index()].x[i % 4] = p.x[i];
  }
#else
  Channels dmix[MIXES];

  DEVICE Channels get(int m) const { return dmix[m]; }

  DEVICE void set(int m, const Channels& p) { dmix[m] = p; }
#endif
};

// What reaches the last live token before `token`, or the sequence's start.
DEVICE Channels passed_from(const NormShift& call, const Sequence& sequence, i64 token) {
  i64 next = sequence.seek(call, token, 1);
  if (next == NONE) return call.dfinal ? read(call.dfinal, sequence.index) : Channels{};
  Channels passed = {};
  UNROLL
  for (int m = 0; m < MIXES; m++) passed += read(call.dmixed[m], next) * read(call.mix[m]);
  return passed;
}

DEVICE void write_gradient(const NormShift& call, i64 token, const Channels& dx) {
  write(call.dx, token, dx);
  if (WIDE_RESIDUAL && call.dadded) write(call.dadded, token, dx);
}

DEVICE void fetch(const NormShift& call, i64 token) {
  UNROLL
  for (int m = 0; m < MIXES; m++) prefetch(own_channels(call.dmixed[m], token));
  prefetch(own_channels(call.total, token - 1));
  prefetch(own_channels(call.dtotal, token));
}

// A token's gradients, and the total of the live one before it.
struct Loaded {
  Raw dmixed[MIXES];
  Stored<Residual, SPAN> earlier;
  Moments moments;

  DEVICE static Loaded of(const NormShift& call, i64 token, i64 before) {
    Loaded loaded;
    loaded.earlier = load(call.total, before == NONE ? token : before);
    loaded.moments = Moments::of(call, before == NONE ? token : before);
    UNROLL
    for (int m = 0; m < MIXES; m++) loaded.dmixed[m] = load(call.dmixed[m], token);
    return loaded;
  }
};

struct Strip {
  i64 begin;
  MixShares dmix;
  Channels dweight = {}, dbias = {};
  int turn = 0;

  // From a live token back through its live neighbours. Returns the first that it leaves.
  DEVICE i64 take_run(const NormShift& call, const Sequence& sequence, i64 token, Shared& memory) {
    Channels passed = passed_from(call, sequence, token + 1);
    Stored<Residual, SPAN> total = load(call.total, token);
    Moments moments = Moments::of(call, token);
    i64 before = sequence.seek(call, token - 1, -1);
    Loaded loaded = Loaded::of(call, token, before);
    ROLLED
    for (bool goes_on = true; goes_on; token--) {
      Stored<Residual, SPAN> dtotal = load(call.dtotal, token);
      if (AHEAD && token - AHEAD > begin) fetch(call, token - AHEAD);

      Channels n = moments.standardise(widen(total)), dy = passed, change;
      if (before == NONE) {
        change = sequence.start(call) - (n * read(call.weight) + read(call.bias));
      } else {
        change = (loaded.moments.standardise(widen(loaded.earlier)) - n) * read(call.weight);
      }
      passed = {};
      UNROLL
      for (int m = 0; m < MIXES; m++) {
        Channels dmixed = widen(loaded.dmixed[m]);
        dy += dmixed;
        passed += dmixed * read(call.mix[m]);
        dmix.set(m, dmix.get(m) + dmixed * change);
      }
      dy = dy - passed;
      dweight += dy * n;
      dbias += dy;
      Channels dn = dy * read(call.weight);

      float scale = moments.scale, sums[2] = {dot(dn, 1.f), dot(dn, n)};
      total = loaded.earlier;
      moments = loaded.moments;
      goes_on = token > begin && before == token - 1;
      if (goes_on) {  // these loads are under way while the block adds up
        before = sequence.seek(call, token - 2, -1);
        loaded = Loaded::of(call, token - 1, before);
      }
      memory.sums[turn ^= 1].join(sums);
      Channels centred = dn - sums[0] * (1.f / WIDTH) - n * (sums[1] * (1.f / WIDTH));
      write_gradient(call, token, widen(dtotal) + centred * scale);
    }
    return token;
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) model_norm_shift_backward(const NormShift call) {
  if (block_index() >= call.strips) {
    Sequence sequence(call, block_index() - call.strips);
    return write(call.dlast, sequence.index, passed_from(call, sequence, sequence.begin));
  }
  Shared& memory = shared<Shared>();
  Strip strip = {block_index() * call.strip_length, {memory}};
  UNROLL
  for (int m = 0; m < MIXES; m++) strip.dmix.set(m, {});
  for (i64 token = min(strip.begin + call.strip_length, call.tokens) - 1; token >= strip.begin;) {
    Sequence sequence = Sequence::of(call, token);
    ROLLED
    do {
      if (sequence.is_live(call, token)) {
        token = strip.take_run(call, sequence, token, memory);
      } else {
        write_gradient(call, token, read(call.dtotal, token));
        token--;
      }
    } while (token >= strip.begin && sequence.holds(token));
  }
  i64 share = i64(block_index()) * (2 + MIXES);
  write(call.shares, share, strip.dweight);
  write(call.shares, share + 1, strip.dbias);
  UNROLL
  for (int m = 0; m < MIXES; m++) write(call.shares, share + 2 + m, strip.dmix.get(m));
}
