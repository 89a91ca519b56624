// The tile sweep (tile/sweep.cuh) with the whole time mix around it: nothing in between goes through global memory.
//
// The producers make WKV7's inputs in the slot, and turn its y into `out` on the way out. For an ADJOINT, which here is
// only ever a SUMMARY, they make dy from dout.
#include "mix/formats.cuh"
#include "mix/rows.cuh"
#include "tile/sweep.cuh"

struct Io {
  struct Slot : SweepSlot {
    Tile<N> y, g;  // y holds v_gate at first
    TokenNumbers bonus;
  };

  struct Shared : SweepRing<Slot> {
    alignas(128) SharedWeights weights;
  };

  const MixCall& call;
  const SharedWeights& weights;

  DEVICE Io(const MixCall& call, const Piece& piece, Shared& memory) : call(call), weights(memory.weights) {
    memory.weights.fill(call, piece.head);
  }

  DEVICE static void blank(const MixCall& call, const Piece& piece) { piece.blank(call, call.out); }

  DEVICE void fetch(Slot& slot, const Tokens& tokens) const {
    fetch_keys<WITH_R>(call, tokens, slot.keys, slot.w);
    if (WITH_R) slot.g.fetch(call.g, tokens);
    if (!ADJOINT) return fetch_values(call, tokens, slot.values, slot.keys.a, slot.y);
    slot.values.fetch(call.dout, tokens);
    slot.y.fetch(call.y, tokens);
  }

  DEVICE void make_operands(Slot& slot, const Tokens& tokens) const {
    if (ADJOINT) {
      Weights W = weights.load(), unused = {};
      each_row(tokens, [&](Row row) {
        Normalized norm(row.get<bf16>(slot.y), call.eps);
        row.put<bf16>(slot.values, gradient_of_y(row.get(slot.values) * row.get(slot.g), norm, W, unused));
      });
    } else {
      make_values(call, tokens, weights, slot.values, slot.keys.a, slot.y);
    }
    make_keys<!SUMMARY>(tokens, weights, slot.keys, slot.w, slot.bonus);
  }

  DEVICE static Tile<N>& output(Slot& slot) { return slot.y; }

  DEVICE void drain(Slot& slot, const Tokens& tokens) const {
    Weights W = weights.load();
    each_row(tokens, [&](Row row) {
      Normalized norm(row.get<bf16>(slot.y), call.eps);
      row.write(call.out, ungated(norm, slot.bonus.of[row.token], row.get<bf16>(slot.values), W) * row.get(slot.g));
    });
    if (call.y) slot.y.drain(call.y, tokens);  // in bf16, whatever the element type
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) mix_sweep(const MixCall call) { sweep<Io>(call); }
