// What the tiles hold when the kernels take WKV7's own inputs. An operator that makes those has its own such header.
#pragma once
#include "common/call.cuh"

struct Format {
  using W = Element;
  using K = Element;
  using AB = Element;
  using Result = Element;  // y, and the gradients

  static constexpr bool MAY_BE_STRONG = true;  // the strong path reads the inputs again, from global memory

  DEVICE static DecayForm decay(const Call& call) { return call.decay; }

  DEVICE static bool wide_w(const Call& call) { return call.wide_w; }
};
