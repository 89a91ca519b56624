// The tile sweep (tile/sweep.cuh) with the whole time mix around it: nothing in between goes through global memory.
//
// The producers make WKV7's keys and decays. That is half the work, and the first four consumers do the rest. Each
// takes four of a chunk's tokens: it mixes their values before the step, and turns their y into `out` after it. An
// ADJOINT is only ever a SUMMARY here, and makes dy from dout in place of the values.
#include "mix/formats.cuh"
#include "mix/rows.cuh"
#include "tile/sweep.cuh"

struct Io {
  struct Slot : KeySlot {
    TokenNumbers bonus;
  };

  struct Shared : SweepRing<Slot> {
    Tile<N> values[2];  // for even and odd steps
    SharedWeights weights;
  };

  const MixCall& call;
  const Piece& piece;
  Shared& memory;

  DEVICE Io(const MixCall& call, const Piece& piece, Shared& memory) : call(call), piece(piece), memory(memory) {
    memory.weights.fill(call, piece.head);
  }

  DEVICE static void blank(const MixCall& call, const Piece& piece) { piece.blank(call, call.out); }

  // The consumers ask for g only just before they need it, so it is brought to the cache.
  DEVICE void fetch(Slot& slot, const Tokens& tokens) const {
    fetch_keys<WITH_R>(call, tokens, slot.keys, slot.w);
    if (!SUMMARY && tokens.live(lane_index())) prefetch(call.g + tokens.at(lane_index(), 0));
  }

  DEVICE void make_operands(Slot& slot, const Tokens&) const {
    make_keys<!SUMMARY>(memory.weights, slot.keys, slot.w, slot.bonus);
  }

  DEVICE void drain(Slot&, const Tokens&) const {}

  // While a consumer takes one chunk, the inputs of the next one's values are on their way.
  struct Values {
    const Io& io;
    const MixCall& call;
    int warp;
    Row row;
    Place coming, current;
    Raw first = {}, second = {}, third = {}, g = {};  // v, v_first and v_gate; or dout, y and g
    Channels value;

    DEVICE Values(const Io& io, int warp) : io(io), call(io.call), warp(warp), row(warp) {
      if (SUMMARY && warp >= ROW_WARPS) return;
      ask(0);
      make(0);
      sync_group<ROW_WARPS>();
    }

    DEVICE Tile<N>& tile(Slot&, u32 step) const { return io.memory.values[step % 2]; }

    DEVICE void ask(int step) {
      int chunk = ADJOINT ? ceil_div(io.piece.length, CHUNK) - 1 - step : step;
      coming = Place(call, io.piece, chunk * CHUNK + row.token);
      coming.read_if_inside(first, ADJOINT ? call.dout : call.v);
      if (!ADJOINT && !call.v_first) return;
      coming.read_if_inside(second, ADJOINT ? call.y : call.v_first);
      coming.read_if_inside(third, ADJOINT ? call.g : call.v_gate);
    }

    DEVICE void make(int step) {
      Weights W = io.memory.weights.load(), unused = {};
      value = widen(first);
      if (ADJOINT) {
        Normalized norm(widen(Stored<bf16, SPAN>{second.words}), call.eps);
        value = gradient_of_y(value * widen(third), norm, W, unused);
      } else if (call.v_first) {
        value = mixed_value(value, widen(second), widen(third), W);
      }
      current = coming;
      row.run(io.memory.values[step % 2]) = select(current.live, as_run<bf16>(value), {});
      ask(step + 1);
    }

    DEVICE void before_step() {
      if (!SUMMARY) current.read_if_inside(g, call.g);
    }

    template <class Release>
    DEVICE void after_step(Slot& slot, u32 step, Release release) {
      Channels bonus_term = SUMMARY ? Channels{} : slot.bonus.of[row.token] * value;
      Place place = current;
      release();
      if (SUMMARY && warp >= ROW_WARPS) return;
      make(step + 1);
      sync_group<ROW_WARPS>();
      if (SUMMARY) return;
      Fragment y = row.run(tile(slot, step));
      Normalized norm(widen_as<bf16>(y), call.eps);
      place.write(call.out, ungated(norm, 1, bonus_term, io.memory.weights.load()) * widen(g));
      if (!SERVING && call.y) place.write(call.y, y);  // in bf16, whatever the element type
    }
  };
};

KERNEL(THREADS, RESIDENT_BLOCKS) mix_sweep(const MixCall call) { sweep<Io>(call); }
