// What the tiles hold when the kernels take WKV7's own inputs. An operator that makes those has its own such header.
#pragma once
#include "common/decay.cuh"

struct Format {
  using W = Element;
  using K = Element;
  using AB = Element;
  using Result = ::Result;  // y, and the gradients

  static constexpr bool MAY_BE_STRONG = true;  // the strong path reads the inputs again, from global memory
  static constexpr bool ROTATES_A = true;      // see products_by_token

  DEVICE static DecayForm decay(const Call& call) { return call.decay; }

  DEVICE static bool wide_w(const Call& call) { return call.wide_w; }

  // What the tile of w held, from global memory. The last argument is its channel among all H N.
  DEVICE static float reread_w(const Call& call, i64 at, i64) { return read_w(call, at); }
};
