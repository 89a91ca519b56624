// The forward scan for sequences of one token, as in decoding, with the same bits as scan/sweep.cu.
//
// All its time goes on moving the state, so it stages nothing: every thread asks for all that it needs at once.
#include "scan/lines.cuh"

static_assert(THREADS == WARPGROUP, "consumers only");

template <class T>
DEVICE Share read_share(const T* token, bool live) {
  Share share;
  UNROLL
  for (int first = 0; first < SHARE; first += RUN) {
    RawRun<T> run = {};
    if (live && real_channel<PADDED>(place_of(first))) run.load(token + place_of(first));
    UNROLL
    for (int j = 0; j < RUN; j++) share.x[first + j] = run[j];
  }
  return share;
}

// The loads of the token wait behind those of the state, which wait for the slot. This gives them a head start.
DEVICE void announce_token(const Call& call, i64 first) {
  if (thread_index() >= 32) return;
  i64 at = first + thread_index() * N / 32;
  prefetch(call.r + at);
  prefetch(call.k + at);
  prefetch(call.v + at);
  prefetch(call.a + at);
  prefetch(call.b + at);
  if (is_wide(call)) return prefetch(wide(call.w) + at);
  prefetch(call.w + at);
}

KERNEL(THREADS, RESIDENT_BLOCKS) scan_step(const Call call) {
  Piece piece = locate(call, block_index(), SLICES, false);
  if (!piece.stepped(call)) return;
  i64 at = piece.origin(call);
  announce_token(call, at);
  if (!piece.runs(call)) return piece.blank(call, call.y);
  int top = piece.slice * OWNED + team_index() * LINES;
  StateLines S;
  S.load_rows(piece.sequence_start(call, false), top);

  bool live = piece.chunk<1>(call, 0).live(0);
  Share w = is_wide(call) ? read_share(wide(call.w) + at, live) : read_share(call.w + at, live);
  TokenShares token = {read_share(call.r + at, live),
                       {},
                       read_share(call.k + at, live),
                       read_share(call.a + at, live),
                       read_share(call.b + at, live)};
  Lines v;
  UNROLL
  for (int l = 0; l < LINES; l++) v.x[l] = live && real_channel<OWNED>(top + l) ? to_float(call.v[at + top + l]) : 0;
  each_exact_decay(call.decay, w.x, [&](int i, Decay decay) { token.d.x[i] = live ? decay.d : 1; });

  Results results = forward_token(S, token, v);
  S.store_rows(piece.sequence_end(call, false), top);
  Lines y = team_sums(results.output);
  UNROLL
  for (int l = 0; l < LINES; l++) {
    if (member_index() != 0 || !real_channel<OWNED>(top + l)) continue;
    call.y[at + top + l] = from_float<Element>(live ? y.x[l] : 0);
    if (call.u) static_cast<float*>(call.u)[at + top + l] = results.solved.x[l];
  }
}
