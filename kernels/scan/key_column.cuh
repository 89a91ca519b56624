// The gradients of one key channel over a chunk of COUNT tokens, exact for any decay and with no division.
//
// Given u_t = S_(t-1) a_t and its gradient x_t, one column S of the state and one column G of its gradient follow
//
//   S_t = S_(t-1) d_t + u_t b_t + v_t k_t          G_(t-1) = G_t d_t + x_t a_t + dy_(t-1) r_(t-1)
//
// and the gradients are dot products over the values:
//
//   dr_t = dy_t·S_t    da_t = x_t·S_(t-1)    db_t = u_t·G_t    dk_t = v_t·G_t    dd_t = G_t·S_(t-1)
//
// Dot products follow the same recurrences as the columns. So they are taken once, with the state before the chunk and
// the gradient after it, and then only those few numbers are stepped from token to token.
#pragma once
#include "common/instructions.cuh"

// x_t and dy_t with u_s and v_s, for one pair of tokens.
struct alignas(16) TokenProducts {
  float xu, xv, yu, yv;
};

template <int COUNT>
struct KeyColumn {
  float d[COUNT], r[COUNT], k[COUNT], a[COUNT], b[COUNT];
  // These start as the products at the chunk's edges: dy_t·S, x_t·S, u_t·dS', v_t·dS'.
  float dr[COUNT], da[COUNT], db[COUNT], dk[COUNT];
  float dd[COUNT];

  // Finishes dr, da and dd from `overlap` = dS'·S. Needs db and dk still as they started.
  template <class Products>
  DEVICE void step_state(float overlap, Products products) {
    UNROLL
    for (int t = 0; t < COUNT; t++) {
      float later = overlap;
      UNROLL
      for (int j = COUNT - 1; j > t; j--) later = fmaf(fmaf(r[j], dr[j], later), d[j], a[j] * da[j]);
      dd[t] = fmaf(r[t], dr[t], later);

      auto step = [&](float S, float u, float v) { return fmaf(S, d[t], fmaf(u, b[t], v * k[t])); };
      overlap = step(overlap, db[t], dk[t]);
      UNROLL
      for (int j = t; j < COUNT; j++) {
        TokenProducts p = products(j, t);
        dr[j] = step(dr[j], p.yu, p.yv);
        if (j > t) da[j] = step(da[j], p.xu, p.xv);
      }
    }
  }

  // Finishes db and dk.
  template <class Products>
  DEVICE void step_gradient(Products products) {
    UNROLL
    for (int t = COUNT - 1; t >= 0; t--) {
      UNROLL
      for (int s = 0; s <= t; s++) {
        TokenProducts p = products(t, s);
        db[s] = fmaf(p.yu, r[t], db[s]);
        dk[s] = fmaf(p.yv, r[t], dk[s]);
        if (s == t) continue;
        db[s] = fmaf(db[s], d[t], p.xu * a[t]);
        dk[s] = fmaf(dk[s], d[t], p.xv * a[t]);
      }
    }
  }
};
