// The tile sweep (tile/sweep.cuh) on WKV7's own inputs and results, which move as they are.
#include "tile/formats.cuh"
#include "tile/sweep.cuh"

struct Io {
  struct Slot : KeySlot {
    Tile<VALUES> values;
  };

  using Shared = SweepRing<Slot>;

  static constexpr int REFILL_AFTER = (N / 16 - 1) / 2;  // the block of keys after which a producer refills

  const Call& call;
  int first_row;

  // The whole block makes this, and then meets.
  DEVICE Io(const Call& call, const Piece& piece, Shared&) : call(call), first_row(piece.slice * ROWS) {}

  // For a piece that does not run.
  DEVICE static void blank(const Call& call, const Piece& piece) { piece.blank(call, ADJOINT ? call.dv : call.y); }

  // Starts a chunk's copies.
  DEVICE void fetch(Slot& slot, const Tokens& tokens) const {
    if (!call.wide_w) slot.w.fetch(call.w, tokens);
    slot.keys.a.fetch(call.a, tokens);
    slot.keys.b.fetch(call.b, tokens);
    if (WITH_R) slot.keys.r.fetch(call.r, tokens);
    if (WITH_K) slot.keys.k.fetch(call.k, tokens);
    if (ADJOINT) return slot.values.fetch(call.dy + first_row % N, tokens);
    slot.values.fetch(call.v + first_row % N, tokens);
  }

  // Once those have landed, leaves r, w, k, a and b as `Format` says.
  DEVICE void make_operands(Slot& slot, const Tokens&) const {
    if (!ADJOINT || RESULT_IS_F16) slot.values.round_to_bf16();
  }

  // A consumer's view of the values.
  struct Values {
    DEVICE Values(const Io&, int) {}

    // Holds v or dy in bf16, and is left with y or dv.
    DEVICE static Tile<VALUES>& tile(Slot& slot, u32) { return slot.values; }

    // Calls `release` once it has done with the slot.
    template <class Release>
    DEVICE static void after_step(Slot&, u32, Release release) {
      release();
    }
  };

  DEVICE void drain(Slot& slot, const Tokens& tokens) const {
    slot.values.drain((ADJOINT ? call.dv : call.y) + first_row, tokens);
#if KEEPS_SOLVED
    auto* array = static_cast<bf16*>(ADJOINT ? call.x : call.u);
    if (array) slot.after_w.solved.drain(array + first_row, tokens);
    sync_warp();
#endif
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) tile_sweep(const Call call) { sweep<Io>(call); }
