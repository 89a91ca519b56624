// One prepared chunk's effect on 16 value rows of the state, and on those of its gradient. Rows are independent, so a
// warp does this alone. V, U, Y, dY, X and dV are held transposed, [value, token], as the state is [value, key].
//
//   U  = W (A Sᵀ + Mak V)                G  = dS' diag(P)
//   Y  = R Sᵀ + Mrb U + Mrk V            X  = Wᵀ (B Gᵀ + Mrbᵀ dY)
//   S' = (S + Uᵀ B + Vᵀ K) diag(P)       dV = K Gᵀ + Makᵀ X + Mrkᵀ dY
//                                        dS = G + Xᵀ A + dYᵀ R
//
// In a strong chunk B and K already hold P, so there S' = S diag(P) + ..., G = dS' and dS = G diag(P) + ...
#pragma once
#include "tile/prepare.cuh"
#include "tile/state.cuh"

struct Step {
  Fragment solved;     // U, or X
  Accumulator output;  // Y, or dV; only if asked for
  Snapshot snapshot;   // S, or G
};

// Both steps begin so: `unsolved` = input Pᵀ + state pᵀ and, if asked for, `output` = input Qᵀ + state qᵀ.
template <bool OUTPUT, class View>
DEVICE Step project(Accumulator& unsolved, const StateRows& state, const Fragment& input, View P, View Q, Tile<N>& p,
                    Tile<N>& q) {
  Step step = {};
  UNROLL
  for (int first = 0; first < state.BLOCKS; first += BATCH) {
    auto& blocks = batch(step.snapshot.block, first);
    UNROLL
    for (int j = 0; j < BATCH; j++) blocks[j] = pack(state.block[first + j]);
    if (OUTPUT) {
      begin_products(unsolved, step.output, input, blocks);
      if (first == 0) start_products(unsolved, step.output, input, P, Q);
      UNROLL
      for (int j = 0; j < BATCH; j++) start_products(unsolved, step.output, blocks[j], p[first + j], q[first + j]);
      commit_products();
      await_products(unsolved, step.output);
    } else {
      begin_products(unsolved, input, blocks);
      if (first == 0) start_product(unsolved, input, P);
      UNROLL
      for (int j = 0; j < BATCH; j++) start_product(unsolved, blocks[j], p[first + j]);
      commit_products();
      await_products(unsolved);
    }
  }
  return step;
}

template <bool OUTPUT>
DEVICE Step read_state(const StateRows& S, const Fragment& V, KeyTiles<N>& keys, Matrices& m) {
  Fragment W = m.W_transposed.block().transposed(), rb = OUTPUT ? m.rb.block() : Fragment{};
  Accumulator unsolved = {};
  Step step = project<OUTPUT>(unsolved, S, V, m.ak.block(), m.rk.block(), keys.a, keys.r);
  step.solved = pack(product(pack(unsolved), W));
  if (OUTPUT) add_product(step.output, step.solved, rb);
  return step;
}

DEVICE void update_state(StateRows& S, const Fragment& V, const Fragment& U, KeyTiles<N>& keys, bool strong) {
  if (strong) S.scale_columns(keys.P);
  add_outer_products(S.block, V, keys.k, U, keys.b);
  if (!strong) S.scale_columns(keys.P);
}

template <bool OUTPUT>
DEVICE Step adjoint_step(StateRows& dS, const Fragment& dY, KeyTiles<N>& keys, Matrices& m, bool strong) {
  if (!strong) dS.scale_columns(keys.P);
  Fragment W = m.W_transposed.block(), ak = OUTPUT ? m.ak.block().transposed() : Fragment{};
  Accumulator unsolved = {};
  Step step = project<OUTPUT>(unsolved, dS, dY, m.rb.block().transposed(), m.rk.block().transposed(), keys.b, keys.k);
  step.solved = pack(product(pack(unsolved), W));
  if (OUTPUT) add_product(step.output, step.solved, ak);

  if (strong) dS.scale_columns(keys.P);
  add_outer_products(dS.block, dY, keys.r, step.solved, keys.a);
  return step;
}
