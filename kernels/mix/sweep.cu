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
    Tile<N> values[2];     // for even and odd steps
    Tile<N> inputs[3], g;  // v, v_first and v_gate; or dout, y and g
    SharedWeights weights;
  };

  static constexpr int REFILL_AFTER = N / 16 - 1;  // late, since these consumers take long over a chunk

  const MixCall& call;
  const Piece& piece;
  Shared& memory;

  DEVICE Io(const MixCall& call, const Piece& piece, Shared& memory) : call(call), piece(piece), memory(memory) {
    memory.weights.fill(call, piece.head);
  }

  DEVICE static void blank(const MixCall& call, const Piece& piece) { piece.blank(call, call.out); }

  DEVICE void fetch(Slot& slot, const Tokens& tokens) const { fetch_keys<WITH_R>(call, tokens, slot.keys, slot.w); }

  DEVICE void make_operands(Slot& slot, const Tokens&) const {
    make_keys<!SUMMARY>(memory.weights, slot.keys, slot.w, slot.bonus);
  }

  DEVICE void drain(Slot&, const Tokens&) const {}

  // While a consumer takes one chunk, its g and the next one's inputs are on their way. They come through shared
  // memory, since a wait for any load into registers would be a wait for the latest.
  struct Values {
    const MixCall& call;
    const Piece& piece;
    Shared& memory;
    int warp;
    Row row;
    Place coming, current;
    Channels value;

    DEVICE Values(const Io& io, int warp) : call(io.call), piece(io.piece), memory(io.memory), warp(warp), row(warp) {
      if (SUMMARY && warp >= ROW_WARPS) return;
      ask(0);
      make(0);
      sync_group<ROW_WARPS>();
    }

    DEVICE Tile<N>& tile(Slot&, u32 step) const { return memory.values[step % 2]; }

    DEVICE void fetch(Tile<N>& to, const Element* array, const Place& place) const {
      copy_async(&row.run(to), array + place.at, place.inside);
    }

    DEVICE void ask(int step) {
      int chunk = ADJOINT ? ceil_div(piece.length, CHUNK) - 1 - step : step;
      coming = Place(call, piece, chunk * CHUNK + row.token);
      fetch(memory.inputs[0], ADJOINT ? call.dout : call.v, coming);
      if (ADJOINT || call.v_first) {
        fetch(memory.inputs[1], ADJOINT ? call.y : call.v_first, coming);
        fetch(memory.inputs[2], ADJOINT ? call.g : call.v_gate, coming);
      }
      commit_copies();
    }

    // Returns g for the step before.
    DEVICE Fragment make(int step) {
      Weights W = memory.weights.load(), unused = {};
      await_copies<0>();
      Fragment g = row.run(memory.g);
      value = row.get(memory.inputs[0]);
      if (ADJOINT) {
        Normalized norm(row.get<bf16>(memory.inputs[1]), call.eps);
        value = gradient_of_y(value * row.get(memory.inputs[2]), norm, W, unused);
      } else if (call.v_first) {
        value = mixed_value(value, row.get(memory.inputs[1]), row.get(memory.inputs[2]), W);
      }
      current = coming;
      row.run(memory.values[step % 2]) = select(current.live, as_run<bf16>(value), {});
      if (!SUMMARY) fetch(memory.g, call.g, current);
      ask(step + 1);
      return g;
    }

    template <class Release>
    DEVICE void after_step(Slot& slot, u32 step, Release release) {
      Channels bonus_term = SUMMARY ? Channels{} : slot.bonus.of[row.token] * value;
      Place place = current;
      release();
      if (SUMMARY && warp >= ROW_WARPS) return;
      Fragment g = make(step + 1);
      sync_group<ROW_WARPS>();
      if (SUMMARY) return;
      Fragment y = row.run(tile(slot, step));
      Normalized norm(widen_as<bf16>(y), call.eps);
      place.write(call.out, ungated(norm, 1, bonus_term, memory.weights.load()) * widen_as<Element>(g));
      if (!SERVING && call.y) place.write(call.y, y);  // in bf16, whatever the element type
    }
  };
};

KERNEL(THREADS, RESIDENT_BLOCKS) mix_sweep(const MixCall call) { sweep<Io>(call); }
