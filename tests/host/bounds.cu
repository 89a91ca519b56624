// Takes the place of a kernel, and finds which bytes of each array the blocks of its launch can reach through Piece.

struct Reach {
  u64 first, end;
};

enum Array { TOKENS, SCHEDULE, SEGMENTS, CHECKPOINTS, RELAYED, ARRIVALS, FINAL, SUMMARY, SHARES, ARRAYS };

struct Survey {
  Call call;
  Reach* reach;  // [ARRAYS], in bytes from the array's start; SHARES counts whole shares
  int* visits;   // [B T], how many pieces of head 0 take each token
  int blocks, slices, adjoint, checkpoint_bytes, steps, in_stretches;
};

template <class T>
DEVICE void note(Reach& reach, const void* array, const T* first, i64 count) {
  u64 start = u64(first) - u64(array), end = start + count * sizeof(T);
  reach = {start < reach.first ? start : reach.first, end > reach.end ? end : reach.end};
}

void bounds(const Survey survey) {
  const Call& call = survey.call;
  Reach* reach = survey.reach;
  for (u32 work = 0; work < survey.blocks; work++) {
    Piece piece = locate(call, work, survey.slices * (survey.in_stretches ? call.stretches : 1), survey.adjoint);
    if (survey.in_stretches) piece.narrow_to_stretch(call, survey.slices);
    if (call.schedule) note(reach[SCHEDULE], call.schedule, call.schedule + piece.job, 1);
    if (piece.stepped(call) != survey.steps) continue;
    if (piece.head == 0 && piece.slice == 0) {
      for (int t = 0; t < piece.length; t++) survey.visits[piece.token(call, t)]++;
    }
    if (piece.length) {
      note(reach[TOKENS], call.r, call.r + piece.origin(call), N);
      note(reach[TOKENS], call.r, call.r + (piece.token(call, piece.length - 1) * call.heads + piece.head) * N, N);
    }
    if (!piece.runs(call)) continue;
    note(reach[SHARES], nullptr, static_cast<u8*>(nullptr) + piece.fixed_number(call), 1);
    if (call.final) note(reach[FINAL], call.final, piece.sequence_end(call, false), N * N);
    if (call.summary) note(reach[SUMMARY], call.summary, piece.sequence_summary(call), 2 * N * N);
    if (call.relayed) {
      note(reach[RELAYED], call.relayed, piece.relayed(call), N * N);
      note(reach[ARRIVALS], call.arrivals, piece.arrivals(call), 1);
    } else if (piece.split()) {
      int stretches = (piece.opens() ? piece.parts : 1) * call.stretches;
      note(reach[SEGMENTS], call.segments, piece.stretch_summary(call, stretches - 1), 2 * N * N);
    }
    for (int t = 0; call.checkpoints && t < piece.length; t += CHECKPOINT_TOKENS) {
      if (!piece.has_checkpoint(t)) continue;
      if (survey.checkpoint_bytes == 2)
        note(reach[CHECKPOINTS], call.checkpoints, piece.checkpoint<u16>(call, t), N * N);
      if (survey.checkpoint_bytes == 4)
        note(reach[CHECKPOINTS], call.checkpoints, piece.checkpoint<u32>(call, t), N * N);
    }
  }
}
