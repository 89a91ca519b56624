// The tile backward pass (tile/backward.cuh) on WKV7's own inputs and gradients, which move as they are.
#include "tile/formats.cuh"
#include "tile/backward.cuh"

struct Io {
  using Shared = Rings;

  const Call& call;

  // The whole block makes this, and then meets.
  DEVICE Io(const Call& call, const Piece&, Shared&) : call(call) {}

  // For a piece that does not run.
  DEVICE static void blank(const Call& call, const Piece& piece) {
    piece.blank(call, call.dv);
    piece.blank_key_gradients(call);
  }

  struct Producer {
    const Call& call;

    DEVICE explicit Producer(const Io& io) : call(io.call) {}

    // Leaves r, w, k, a and b as `Format` says, and v and dy in bf16.
    DEVICE void make_operands(Slot& slot, const Tokens& tokens) const {
      if (!call.wide_w) slot.w.fetch(call.w, tokens);
      slot.keys.r.fetch(call.r, tokens);
      slot.keys.k.fetch(call.k, tokens);
      slot.keys.a.fetch(call.a, tokens);
      slot.keys.b.fetch(call.b, tokens);
      slot.v.fetch(call.v, tokens);
      slot.dy.fetch(call.dy, tokens);
      commit_copies();
      await_copies<0>();
      slot.v.round_to_bf16();
      if (RESULT_IS_F16) slot.dy.round_to_bf16();
    }

    DEVICE void drain(Slot& slot, const Tokens& tokens) const {
      drain_key_gradients<32>(call, tokens, slot.keys, slot.w, 0);
      slot.dv.drain(call.dv, tokens);
    }

    DEVICE void finish() const {}
  };

  // What a warp of the values does with its block of each chunk's dv, after each window, and at the end.
  struct ValueResults {
    DEVICE ValueResults(const Io&, int) {}

    DEVICE static void leave_dv(Block<N, true> block, const Accumulator& dv) { block.store(pack<Result>(dv)); }

    DEVICE void take(Slot*) const {}

    DEVICE void finish() const {}
  };

  // What a warp of the keys does before and after it finds a chunk's gradients, and at the end.
  struct KeyResults {
    DEVICE KeyResults(const Io&, int) {}

    DEVICE void expect(int) const {}

    DEVICE void take(Slot&) const {}

    DEVICE void finish() const {}
  };
};

KERNEL(THREADS, RESIDENT_BLOCKS) tile_backward(const Call call) { backward<Io>(call); }
