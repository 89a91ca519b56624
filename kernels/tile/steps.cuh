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

template <bool OUTPUT>
DEVICE Step read_state(const StateRows& S, const Fragment& V, KeyTiles<N>& keys, Matrices& m) {
  Step step;
  Accumulator unsolved = product(V, m.ak.block());
  if (OUTPUT) step.output = product(V, m.rk.block());
  UNROLL
  for (int j = 0; j < S.BLOCKS; j++) {
    step.snapshot.block[j] = pack(S.block[j]);
    add_product(unsolved, step.snapshot.block[j], keys.a[j]);
    if (OUTPUT) add_product(step.output, step.snapshot.block[j], keys.r[j]);
  }
  step.solved = pack(product(pack(unsolved), m.W_transposed.block().transposed()));
  if (OUTPUT) add_product(step.output, step.solved, m.rb.block());
  return step;
}

DEVICE void update_state(StateRows& S, const Fragment& V, const Fragment& U, KeyTiles<N>& keys, bool strong) {
  if (strong) S.scale_columns(keys.P);
  UNROLL
  for (int j = 0; j < S.BLOCKS; j++) {
    add_product(S.block[j], V, keys.k[j].transposed());
    add_product(S.block[j], U, keys.b[j].transposed());
  }
  if (!strong) S.scale_columns(keys.P);
}

template <bool OUTPUT>
DEVICE Step adjoint_step(StateRows& dS, const Fragment& dY, KeyTiles<N>& keys, Matrices& m, bool strong) {
  Step step;
  if (!strong) dS.scale_columns(keys.P);
  Accumulator unsolved = product(dY, m.rb.block().transposed());
  if (OUTPUT) step.output = product(dY, m.rk.block().transposed());
  UNROLL
  for (int j = 0; j < dS.BLOCKS; j++) {
    step.snapshot.block[j] = pack(dS.block[j]);
    add_product(unsolved, step.snapshot.block[j], keys.b[j]);
    if (OUTPUT) add_product(step.output, step.snapshot.block[j], keys.k[j]);
  }
  step.solved = pack(product(pack(unsolved), m.W_transposed.block()));
  if (OUTPUT) add_product(step.output, step.solved, m.ak.block().transposed());

  if (strong) dS.scale_columns(keys.P);
  UNROLL
  for (int j = 0; j < dS.BLOCKS; j++) {
    add_product(dS.block[j], dY, keys.r[j].transposed());
    add_product(dS.block[j], step.solved, keys.a[j].transposed());
  }
  return step;
}
