// The tile backward pass (tile/backward.cuh) with the whole time mix around it.
//
// The producers make WKV7's inputs and dy in the slot, and turn its gradients into the time mix's on the way out. For
// that they fetch the raw inputs again, as a rule from the cache. There is no room for more tiles, so each is reused:
//
//   tile       r    w    k    a         b      v         dv                  dy         matrices
//   arriving   r    w    k    v_first   rate   v         v_gate, then y      dout       g
//   for WKV7   r    w    k    a         b      v         the bonus's part    dy
//   from it    dr   dw   dk   da        db               dv
//   leaving                                    r, then v                     k, v_first   rate, v_gate
#include "mix/formats.cuh"
#include "mix/rows.cuh"
#include "tile/backward.cuh"

// A producer's share of the weights' gradients. Each lane has two channels of each.
struct Share {
  float sums[WEIGHTS][2] = {};

  // Adds one of `dW` over the four lanes that have the same channels. Each keeps half of what it has, twice.
  DEVICE void add(Weights& dW, const Channels& sum) {
    Channels p = sum;
    UNROLL
    for (int half = 4; half >= 2; half /= 2) {
      bool upper = lane_index() & (4 * half);
      UNROLL
      for (int i = 0; i < half; i++) {
        float kept = upper ? p.x[half + i] : p.x[i], sent = upper ? p.x[i] : p.x[half + i];
        p.x[i] = kept + shuffle_xor(sent, 4 * half);
      }
    }
    sums[&sum - &dW[0]][0] += p.x[0];
    sums[&sum - &dW[0]][1] += p.x[1];
  }

  DEVICE static int own_channel() { return first_channel() + lane_index() / LANES * 2; }
};

struct Io {
  struct Shared : Rings {
    alignas(128) SharedWeights weights;
    TokenNumbers bonuses[WINDOWS * WINDOW];  // a slot's bonus, and then its gradient
  };

  const MixCall& call;
  const Piece& piece;
  Shared& memory;
  Share share;

  DEVICE Io(const MixCall& call, const Piece& piece, Shared& memory) : call(call), piece(piece), memory(memory) {
    memory.weights.fill(call, piece.head);
  }

  DEVICE static void blank(const MixCall& call, const Piece& piece) {
    Element* gradients[] = {call.dr, call.dw, call.dk, call.dv, call.drate, call.dg, call.dv_first, call.dv_gate};
    UNROLL
    for (Element* array : gradients) piece.blank(call, array);
  }

  DEVICE static Tile<N>& spare(Slot& slot) { return reinterpret_cast<Tile<N>&>(slot.matrices); }

  DEVICE TokenNumbers& bonus_of(Slot& slot) const { return memory.bonuses[u32(&slot - memory.windows[0])]; }

  DEVICE void make_operands(Slot& slot, const Tokens& tokens) {
    fetch_values(call, tokens, slot.v, slot.keys.a, slot.dv);
    commit_copies();
    fetch_keys<true>(call, tokens, slot.keys, slot.w);
    commit_copies();
    slot.dy.fetch(call.dout, tokens);
    spare(slot).fetch(call.g, tokens);
    await_copies<1>();
    make_values(call, tokens, memory.weights, slot.v, slot.keys.a, slot.dv);
    slot.dv.fetch(call.y, tokens);
    commit_copies();
    await_copies<1>();
    make_keys<true>(tokens, memory.weights, slot.keys, slot.w, bonus_of(slot));
    await_copies<0>();
    make_dy(slot, tokens);
  }

  DEVICE void make_dy(Slot& slot, const Tokens& tokens) {
    Weights W = memory.weights.load(), dW = {};
    TokenNumbers& bonuses = bonus_of(slot);
    each_row(tokens, [&](Row row) {
      Channels dout = row.get(slot.dy), v = row.get<bf16>(slot.v), dungated = dout * row.get(spare(slot));
      Normalized norm(row.get<bf16>(slot.dv), call.eps);
      float bonus = bonuses.of[row.token], dbonus = dot(dungated, v);
      row.write(call.dg, dout * ungated(norm, bonus, v, W));
      row.put<bf16>(slot.dy, gradient_of_y(dungated, norm, W, dW));
      row.put<bf16>(slot.dv, dungated * bonus);
      sync_warp();
      bonuses.put(row, dbonus);
    });
    share.add(dW, dW.norm_weight);
    share.add(dW, dW.norm_bias);
  }

  DEVICE static void leave_dv(Block<N, true> block, const Accumulator& dv) {
    Accumulator through_bonus = unpack(block.load());
    sync_warp();
    block.store(pack(dv + through_bonus));
  }

  DEVICE void drain(Slot& slot, const Tokens& tokens) {
    slot.v.fetch(call.r, tokens);
    slot.dy.fetch(call.k, tokens);
    spare(slot).fetch(call.rate, tokens);
    commit_copies();
    drain_decay(slot, tokens);
    await_copies<0>();
    drain_keys(slot, tokens);
    if (!call.v_first) return each_row(tokens, [&](Row row) { row.write(call.dv, row.get<bf16>(slot.dv)); });
    fetch_values(call, tokens, slot.v, slot.dy, spare(slot));
    commit_copies();
    await_copies<0>();
    drain_values(slot, tokens);
  }

  DEVICE void drain_decay(Slot& slot, const Tokens& tokens) {
    Weights dW = {};
    each_row(tokens, [&](Row row) {
      Channels dw = row.get<bf16>(slot.w);
      if (tokens.live(row.token)) dW.w0 += dw;
      row.write(call.dw, dw);
    });
    share.add(dW, dW.w0);
  }

  DEVICE void drain_keys(Slot& slot, const Tokens& tokens) {
    Weights W = memory.weights.load(), dW = {};
    TokenNumbers& dbonuses = bonus_of(slot);
    each_row(tokens, [&](Row row) {
      OperandGradients of = {row.get<bf16>(slot.keys.r), row.get<bf16>(slot.keys.k), row.get<bf16>(slot.keys.a),
                             row.get<bf16>(slot.keys.b), dbonuses.of[row.token]};
      Channels k = row.get(slot.dy);
      InputGradients inputs(of, row.get(slot.v), k, Keys(k, row.get(spare(slot)), W), W, dW);
      row.write(call.dr, inputs.dr);
      row.write(call.dk, inputs.dk);
      row.write(call.drate, inputs.drate);
    });
    share.add(dW, dW.a0);
    share.add(dW, dW.k_k);
    share.add(dW, dW.k_a);
    share.add(dW, dW.r_k);
  }

  DEVICE void drain_values(Slot& slot, const Tokens& tokens) {
    Weights W = memory.weights.load(), dW = {};
    each_row(tokens, [&](Row row) {
      ValueGradients values(row.get<bf16>(slot.dv), row.get(slot.v), row.get(slot.dy), row.get(spare(slot)), W, dW);
      row.write(call.dv, values.dv);
      row.write(call.dv_first, values.dv_first);
      row.write(call.dv_gate, values.dv_gate);
    });
    share.add(dW, dW.v0);
  }

  // The producers add their shares, through their slots of the first window.
  DEVICE void finish() {
    auto held = [&](int warp) { return reinterpret_cast<float*>(&memory.windows[0][warp]); };
    float* own = held(warp_index());
    sync_warp();
    UNROLL
    for (int i = 0; i < 2 * WEIGHTS; i++) own[i / 2 * N + Share::own_channel() + i % 2] = share.sums[i / 2][i % 2];
    sync_group<WINDOW, 2>();
    for (int i = thread_index(); i < WEIGHTS * N; i += 32 * WINDOW) {
      i64 row = (piece.fixed_number(call) * WEIGHTS + i / N) * call.heads + piece.head;
      call.shares[row * N + i % N] = (held(0)[i] + held(1)[i]) + (held(2)[i] + held(3)[i]);
    }
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) mix_backward(const MixCall call) { backward<Io>(call); }
