// The tile sweep (tile/sweep.cuh) with the whole time mix around it: nothing in between goes through global memory.
//
// The producers make WKV7's inputs in the slot. Each consumer then takes four of the chunk's tokens, and turns their y
// into `out`. An ADJOINT is only ever a SUMMARY here, and makes dy from dout in place of the values.
#include "mix/formats.cuh"
#include "mix/rows.cuh"
#include "tile/sweep.cuh"

struct Io {
  struct Slot : KeySlot {
    Tile<N> values;
    TokenNumbers bonus;
  };

  struct Shared : SweepRing<Slot> {
    Tile<N> y[2];  // for even and odd steps
    SharedWeights weights;
  };

  const MixCall& call;
  const Piece& piece;
  Shared& memory;

  DEVICE Io(const MixCall& call, const Piece& piece, Shared& memory) : call(call), piece(piece), memory(memory) {
    memory.weights.fill(call, piece.head);
  }

  DEVICE static void blank(const MixCall& call, const Piece& piece) { piece.blank(call, call.out); }

  // The values are made from three inputs. There are tiles for two, and the third waits in the cache, as does g.
  DEVICE const Element* third_input() const { return ADJOINT ? call.g : call.v_gate; }

  DEVICE void fetch(Slot& slot, const Tokens& tokens) const {
    fetch_keys<WITH_R>(call, tokens, slot.keys, slot.w);
    slot.values.fetch(ADJOINT ? call.dout : call.v, tokens);
    if (third_input()) slot.keys.a.fetch(ADJOINT ? call.y : call.v_first, tokens);
    const Element* waiting = lane_index() < CHUNK ? third_input() : SUMMARY ? nullptr : call.g;
    if (waiting && tokens.live(lane_index() % CHUNK)) prefetch(waiting + tokens.at(lane_index() % CHUNK, 0));
  }

  DEVICE void make_values(Slot& slot, const Tokens& tokens) const {
    if (!third_input()) return slot.values.round_to_bf16();
    Raw third[ROW_WARPS];
    UNROLL
    for (int i = 0; i < ROW_WARPS; i++) third[i] = Place(tokens, Row(i)).read(third_input());
    Weights W = memory.weights.load(), unused = {};
    UNROLL
    for (int i = 0; i < ROW_WARPS; i++) {
      Row row(i);
      Channels first = row.get(slot.values);
      if (ADJOINT) {
        Normalized norm(row.get<bf16>(slot.keys.a), call.eps);
        row.put<bf16>(slot.values, gradient_of_y(first * widen(third[i]), norm, W, unused));
      } else {
        row.put<bf16>(slot.values, mixed_value(first, row.get(slot.keys.a), widen(third[i]), W));
      }
    }
  }

  DEVICE void make_operands(Slot& slot, const Tokens& tokens) const {
    make_values(slot, tokens);
    make_keys<!SUMMARY>(memory.weights, slot.keys, slot.w, slot.bonus);
  }

  DEVICE void drain(Slot&, const Tokens&) const {}

  struct Results {
    const Io& io;
    const MixCall& call;
    Row row;
    Place place;
    Raw g;

    DEVICE Results(const Io& io, int warp) : io(io), call(io.call), row(warp % ROW_WARPS) {}

    DEVICE Tile<N>& tile(Slot&, u32 step) const { return io.memory.y[step % 2]; }

    DEVICE void expect(u32 step) {
      if (SUMMARY) return;
      place = Place(call, io.piece, step * CHUNK + row.token);
      g = place.inside ? Raw::load(call.g + place.at) : Raw{};
    }

    template <class Release>
    DEVICE void take(Slot& slot, u32 step, Release release) const {
      if (SUMMARY) return release();
      float bonus = slot.bonus.of[row.token];
      Channels v = row.get<bf16>(slot.values);
      Weights W = io.memory.weights.load();
      release();
      sync_group<ROW_WARPS>();
      Fragment y = row.run(tile(slot, step));
      place.write(call.out, ungated(Normalized(widen_as<bf16>(y), call.eps), bonus, v, W) * widen(g));
      if (!SERVING && call.y) place.write(call.y, y);  // in bf16, whatever the element type
    }
  };
};

KERNEL(THREADS, RESIDENT_BLOCKS) mix_sweep(const MixCall call) { sweep<Io>(call); }
