// Joins the summaries of a split sequence's stretches, in float32:  S_next = S M + Z.
//
// Each one's Z is replaced by the state that it starts from, up to the last segment's first. If the call asks for the
// summary of the whole sequence, the chain carries [Z; M] from [0; I] instead. The adjoint runs from the end.
// A block owns ROWS rows of the state, and a thread one column of those.
#include "common/pool.cuh"

static_assert(THREADS >= N && N % ROWS == 0, "a thread for each column");

struct Shared {
  Vector<float, ROWS> columns[N];
};

KERNEL(THREADS, 1) schedule_chain(const Call call) {
  Piece piece = locate(call, block_index(), (call.summary ? 2 * N : N) / ROWS, ADJOINT);
  if (!piece.runs(call) || !piece.split() || !piece.opens()) return;
  Shared& memory = shared<Shared>();
  int top = piece.slice * ROWS, column = thread_index() % N;
  bool owner = thread_index() < N;

  const float* start = piece.sequence_start(call, ADJOINT);
  Vector<float, ROWS> S;
  UNROLL
  for (int i = 0; i < ROWS; i++) S.x[i] = start ? start[state_offset(top + i, column)] : top + i - N == column;
  if (call.pool) {
    UNROLL
    for (int i = 0; i < ROWS; i++) S.x[i] = PooledState(call, piece, piece.slot).load(top + i, column);
  }

  int stretches = piece.parts * call.stretches, links = call.summary ? stretches : stretches - call.stretches;
  for (int step = 0; step < links + !call.summary; step++) {
    float* Z = piece.stretch_summary(call, ADJOINT ? stretches - 1 - step : step);
    const float* M = Z + N * N;
    sync_block();
    if (owner) memory.columns[column] = S;
    sync_block();
    if (!owner) continue;

    Vector<float, ROWS> next = {};
    if (step < links) {
      UNROLL
      for (int i = 0; i < ROWS; i++) next.x[i] = top < N ? Z[state_offset(top + i, column)] : 0;
      UNROLL_BY(64)
      for (int j = 0; j < N; j++) {
        Vector<float, ROWS> left = memory.columns[j];
        UNROLL
        for (int i = 0; i < ROWS; i++) next.x[i] = fmaf(left.x[i], M[state_offset(j, column)], next.x[i]);
      }
    }
    if (!call.summary) {
      UNROLL
      for (int i = 0; i < ROWS; i++) Z[state_offset(top + i, column)] = S.x[i];
    }
    S = next;
  }

  if (call.summary && owner) {
    UNROLL
    for (int i = 0; i < ROWS; i++) piece.sequence_summary(call)[state_offset(top + i, column)] = S.x[i];
  }
}
