// The tile backward pass (tile/backward.cuh) with the whole time mix around it.
//
// The producers make WKV7's inputs and dy in the slot. The warps of the values and those of the keys finish their own
// gradients, each for four of a chunk's tokens. Both read the raw inputs again, as a rule from the cache.
// There is no room for more tiles, so each is used in turn for:
//
//   tile       r    w    k    a    b      v    dv                 dy                   matrices
//   arriving   r    w    k         rate   v    y                  v_first, then dout   v_gate, then g
//   for WKV7   r    w    k    a    b      v    the bonus's part   dy
//   from it    dr   dw   dk   da   db          dv                                      dM
#include "mix/formats.cuh"
#include "mix/rows.cuh"
#include "tile/backward.cuh"

static_assert(WINDOW == ROW_WARPS && BLOCKS == ROW_WARPS, "four warps of each kind");

constexpr int KEYS_GROUP = 1, PRODUCERS_GROUP = 2;

struct Io {
  struct Shared : Rings {
    alignas(128) SharedWeights weights;
    TokenNumbers bonuses[WINDOWS * WINDOW];  // a slot's bonus, and then its gradient
  };

  const MixCall& call;
  const Piece& piece;
  Shared& memory;

  DEVICE Io(const MixCall& call, const Piece& piece, Shared& memory) : call(call), piece(piece), memory(memory) {
    memory.weights.fill(call, piece.head);
  }

  DEVICE static void blank(const MixCall& call, const Piece& piece) {
    Element* gradients[] = {call.dr, call.dw, call.dk, call.dv, call.drate, call.dg, call.dv_first, call.dv_gate};
    UNROLL
    for (Element* array : gradients) piece.blank(call, array);
  }

  DEVICE TokenNumbers& bonuses(Slot& slot) const { return memory.bonuses[u32(&slot - memory.windows[0])]; }

  // Four warps add one of their `dW` over the tokens of a chunk, through `room`, and write the block's share of it.
  template <int GROUP>
  DEVICE void write_share(Weights& dW, const Channels& sum, int warp, void* room) const {
    auto by_token = static_cast<float (*)[N]>(room);
    sync_group<ROW_WARPS, GROUP>();
    store_channels(&by_token[Row(warp).token][first_channel()], sum, SPAN, true);
    sync_group<ROW_WARPS, GROUP>();
    int channel = 32 * warp + lane_index();
    if (channel >= N) return;
    float total = 0;
    UNROLL
    for (int t = 0; t < CHUNK; t++) total += by_token[t][channel];
    call.shares[((piece.fixed_number(call) * WEIGHTS + (&sum - &dW[0])) * call.heads + piece.head) * N + channel] =
        total;
  }

  struct Producer {
    const Io& io;
    const MixCall& call;
    Weights dW = {};

    DEVICE explicit Producer(const Io& io) : io(io), call(io.call) {}

    DEVICE static Tile<N>& spare(Slot& slot) { return reinterpret_cast<Tile<N>&>(slot.matrices); }

    DEVICE void make_operands(Slot& slot, const Tokens& tokens) {
      slot.v.fetch(call.v, tokens);
      if (call.v_first) {
        slot.dy.fetch(call.v_first, tokens);
        spare(slot).fetch(call.v_gate, tokens);
      }
      commit_copies();
      fetch_keys<true>(call, tokens, slot.keys, slot.w);
      slot.dv.fetch(call.y, tokens);
      commit_copies();
      await_copies<1>();
      make_values(slot);
      slot.dy.fetch(call.dout, tokens);
      spare(slot).fetch(call.g, tokens);
      commit_copies();
      await_copies<1>();
      make_keys<true>(io.memory.weights, slot.keys, slot.w, io.bonuses(slot));
      await_copies<0>();
      announce(tokens);
      make_dy(slot, tokens);
    }

    // Has the first fetches of the window before find their tokens in the cache.
    DEVICE void announce(const Tokens& tokens) const {
      i64 at = tokens.at(lane_index() % CHUNK - CHECKPOINT_TOKENS, 0);
      if ((call.reverse ? io.piece.origin(call) - at : at - io.piece.origin(call)) < 0) return;
      prefetch((lane_index() < CHUNK || !call.v_first ? call.v : call.v_first) + at);
      if (call.v_first) prefetch(call.v_gate + at);
    }

    DEVICE void make_values(Slot& slot) const {
      if (!call.v_first) return slot.v.round_to_bf16();
      Weights W = io.memory.weights.load();
      each_row([&](Row row) {
        row.put<bf16>(slot.v, mixed_value(row.get(slot.v), row.get(slot.dy), row.get(spare(slot)), W));
      });
    }

    DEVICE void make_dy(Slot& slot, const Tokens& tokens) {
      Weights W = io.memory.weights.load();
      TokenNumbers& bonuses = io.bonuses(slot);
      each_row([&](Row row) {
        Channels dout = row.get(slot.dy), v = row.get<bf16>(slot.v), dungated = dout * row.get(spare(slot));
        Normalized norm(row.get<bf16>(slot.dv), call.eps);
        float bonus = bonuses.of[row.token], dbonus = dot(dungated, v);
        Channels dy = gradient_of_y(dungated, norm, W, dW);
        Place(tokens, row).write(call.dg, dout * ungated(norm, bonus, v, W));
        row.put<bf16>(slot.dy, dy);
        row.put<bf16>(slot.dv, dungated * bonus);
        sync_warp();
        bonuses.put(row, dbonus);
      });
    }

    DEVICE void drain(Slot&, const Tokens&) const {}

    DEVICE void finish() {
      auto write = [&](Channels& sum) { io.write_share<PRODUCERS_GROUP>(dW, sum, warp_index(), io.memory.windows[0]); };
      write(dW.norm_weight);
      write(dW.norm_bias);
    }
  };

  struct ValueResults {
    const Io& io;
    const MixCall& call;
    int warp;
    Weights dW = {};

    DEVICE ValueResults(const Io& io, int warp) : io(io), call(io.call), warp(warp) {}

    DEVICE static void leave_dv(Block<N, true> block, const Accumulator& dv) {
      Accumulator through_bonus = unpack(block.load());
      sync_warp();
      block.store(pack(dv + through_bonus));
    }

    struct Inputs {
      Place place;
      Raw v, v_first, v_gate;
    };

    DEVICE Inputs read(Slot& slot) const {
      Place place(slot.keys.tokens, Row(warp));
      return {place, place.read(call.v), place.read(call.v_first), place.read(call.v_gate)};
    }

    DEVICE void take(Slot* window) {
      Row row(warp);
      if (!call.v_first) {
        ROLLED
        for (int i = 0; i < WINDOW; i++) Place(window[i].keys.tokens, row).write(call.dv, row.get<bf16>(window[i].dv));
        return;
      }
      Weights W = io.memory.weights.load();
      Inputs next = read(window[0]);
      ROLLED
      for (int i = 0; i < WINDOW; i++) {
        auto [place, v, v_first, v_gate] = next;
        if (i + 1 < WINDOW) next = read(window[i + 1]);
        ValueGradients values(row.get<bf16>(window[i].dv), widen(v), widen(v_first), widen(v_gate), W, dW);
        place.write(call.dv, values.dv);
        place.write(call.dv_first, values.dv_first);
        place.write(call.dv_gate, values.dv_gate);
      }
    }

    // A handover's G has room, once the warps of the keys have read the last.
    DEVICE void finish() {
      int visits = ceil_div(io.piece.length, CHECKPOINT_TOKENS) * WINDOW;
      if (visits > 0) io.memory.handovers.used.await(visits - 1);
      io.write_share<VALUES_GROUP>(dW, dW.v0, warp, io.memory.handovers[0].G);
    }
  };

  struct KeyResults {
    const Io& io;
    const MixCall& call;
    int warp;
    Place place;
    Raw r, k, rate;
    Weights dW = {};

    DEVICE KeyResults(const Io& io, int warp) : io(io), call(io.call), warp(warp) {}

    DEVICE void expect(int first_token) {
      place = Place(call, io.piece, first_token + Row(warp).token);
      r = place.read(call.r);
      k = place.read(call.k);
      rate = place.read(call.rate);
    }

    DEVICE void take(Slot& slot) {
      Row row(warp);
      Weights W = io.memory.weights.load();
      Keys keys(widen(k), widen(rate), W);
      sync_group<ROW_WARPS, KEYS_GROUP>();
      OperandGradients of = {row.get<bf16>(slot.keys.r), row.get<bf16>(slot.keys.k), row.get<bf16>(slot.keys.a),
                             row.get<bf16>(slot.keys.b), io.bonuses(slot).of[row.token]};
      Fragment dw = row.run(slot.w);
      InputGradients inputs(of, widen(r), widen(k), keys, W, dW);
      if (place.live) dW.w0 += widen_as<bf16>(dw);
      place.write(call.dw, ELEMENT_IS_F16 ? as_run<Element>(widen_as<bf16>(dw)) : dw);
      place.write(call.dr, inputs.dr);
      place.write(call.dk, inputs.dk);
      place.write(call.drate, inputs.drate);
    }

    DEVICE void finish() {
      auto write = [&](Channels& sum) { io.write_share<KEYS_GROUP>(dW, sum, warp, io.memory.handovers[0].S); };
      write(dW.w0);
      write(dW.a0);
      write(dW.k_k);
      write(dW.k_a);
      write(dW.r_k);
    }
  };
};

KERNEL(THREADS, RESIDENT_BLOCKS) mix_backward(const MixCall call) { backward<Io>(call); }
