// The tile sweep (tile/sweep.cuh) with the whole time mix around it: nothing in between goes through global memory.
//
// The producers make WKV7's keys and decays. The first four consumers have time to spare, so each takes four of a
// chunk's tokens: it mixes their values before the step, and turns their y into `out` after it. An ADJOINT is only ever
// a SUMMARY here, and makes dy from dout instead.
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

  DEVICE void fetch(Slot& slot, const Tokens& tokens) const { fetch_keys<WITH_R>(call, tokens, slot.keys, slot.w); }

  DEVICE void make_operands(Slot& slot, const Tokens&) const {
    make_keys<!SUMMARY>(memory.weights, slot.keys, slot.w, slot.bonus);
  }

  DEVICE void drain(Slot&, const Tokens&) const {}

  // While a consumer takes one chunk, it holds the next one's value and has asked for the inputs of the one after.
  struct Values {
    const Io& io;
    int warp;
    Row row;
    Place coming, current;
    Raw first, second, third, g;  // v, v_first and v_gate; or dout, y and g
    Channels value;

    DEVICE Values(const Io& io, int warp) : io(io), warp(warp), row(warp) {
      if (warp >= ROW_WARPS) return;
      ask(0);
      make(0);
      sync_group<ROW_WARPS>();
    }

    DEVICE Tile<N>& tile(Slot&, u32 step) const { return io.memory.values[step % 2]; }

    DEVICE void ask(int step) {
      const MixCall& call = io.call;
      int chunk = ADJOINT ? ceil_div(io.piece.length, CHUNK) - 1 - step : step;
      coming = Place(call, io.piece, chunk * CHUNK + row.token);
      first = coming.read(ADJOINT ? call.dout : call.v);
      if (!ADJOINT && !call.v_first) return;
      second = coming.read(ADJOINT ? call.y : call.v_first);
      third = coming.read(ADJOINT ? call.g : call.v_gate);
    }

    DEVICE void make(int step) {
      Weights W = io.memory.weights.load(), unused = {};
      value = widen(first);
      if (ADJOINT) {
        value = gradient_of_y(value * widen(third), Normalized(widen(Stored<bf16, SPAN>{second.words}), io.call.eps), W,
                              unused);
      } else if (io.call.v_first) {
        value = mixed_value(value, widen(second), widen(third), W);
      }
      current = coming;
      row.run(io.memory.values[step % 2]) = select(current.live, as_run<bf16>(value), {});
      if (!SUMMARY) g = current.read(io.call.g);
      ask(step + 1);
    }

    template <class Release>
    DEVICE void after_step(Slot& slot, u32 step, Release release) {
      float bonus = SUMMARY ? 0 : slot.bonus.of[row.token];
      release();
      if (warp >= ROW_WARPS) return;
      Values done = *this;
      make(step + 1);
      sync_group<ROW_WARPS>();
      if (SUMMARY) return;
      Fragment y = row.run(tile(slot, step));
      Normalized norm(widen_as<bf16>(y), io.call.eps);
      done.current.write(io.call.out, ungated(norm, bonus, done.value, io.memory.weights.load()) * widen(done.g));
      if (!SERVING && io.call.y) done.current.write(io.call.y, y);  // in bf16, whatever the element type
    }
  };
};

KERNEL(THREADS, RESIDENT_BLOCKS) mix_sweep(const MixCall call) { sweep<Io>(call); }
