// out = max(x, 0)². Given dh, x is that result h, and out is the gradient 2 √h dh. A NaN passes through.
#include "common/channels.cuh"

struct SquaredRelu {
  const Element *x, *dh;
  Element* out;
  i64 count;
};

KERNEL(THREADS, 1) model_squared_relu(const SquaredRelu call) {
  i64 at = (i64(block_index()) * THREADS + thread_index()) * SPAN;
  int count = min(call.count - at, i64(SPAN));
  bool whole = count == SPAN;
  Raw given = load_stored(call.x + at, count, whole), dh = load_stored(call.dh + at, call.dh ? count : 0, whole);
  auto result = [&](int i) {
    float x = given[i];
    return x <= 0 ? 0 : call.dh ? 2 * fast_sqrt(x) * dh[i] : x * x;
  };
  store_channels(call.out + at, channelwise(result), count, whole);
}
