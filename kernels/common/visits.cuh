// The order in which a backward pass visits a piece's chunks when it holds one at a time.
//
// Windows of WINDOW chunks, each starting at a checkpoint, are taken from the last to the first. In each, all chunks
// but the last are replayed to recover the states, and then all are visited in reverse for their gradients.
#pragma once
#include "common/instructions.cuh"

template <int WINDOW>
struct Visit {
  int chunk, last;  // `last` is the window's last chunk
  bool replays;

  // The first visit to the first `chunks` chunks.
  DEVICE explicit Visit(int chunks)
      : chunk(chunks > 0 ? (chunks - 1) / WINDOW * WINDOW : -1), last(chunks - 1), replays(chunk < last) {}

  DEVICE bool done() const { return chunk < 0; }

  DEVICE int place() const { return u32(chunk) % WINDOW; }

  DEVICE bool opens_window() const { return place() == 0 && (replays || chunk == last); }

  DEVICE Visit next() const {
    if (!replays && place() == 0) return Visit(chunk);
    Visit following = *this;
    following.chunk += replays ? 1 : -1;
    following.replays = replays && following.chunk < last;
    return following;
  }
};
