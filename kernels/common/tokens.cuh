// Which tokens and states a block works on. Packing, masks, direction, slots and segments end here: the algorithms
// see only chunks of tokens, in the order in which the recurrence takes them.
#pragma once
#include "common/call.cuh"

DEVICE bool is_stepped(const Call& call, int length) { return length > 0 && length <= call.longest_stepped; }

DEVICE int count_parts(const Call& call, int length) {
  return length > call.longest_unsplit ? ceil_div(length, call.segment_length) : 1;
}

// Up to 32 consecutive tokens of one head.
struct Tokens {
  i64 origin;
  int stride;
  int count;     // those within the sequence, which must be written; may be negative
  u32 unmasked;  // one bit for each of those that takes part

  DEVICE i64 at(int token, int channel) const { return origin + i64(token) * stride + channel; }

  DEVICE bool live(int token) const { return unmasked >> token & 1; }
};

// A block's work: one head of one sequence, or of one part of it. Parts are either segments, which run side by side
// from states that schedule/chain.cu has found, or the legs of a relay, which run one after another on whatever
// multiprocessor is free, so that none idles through a last, half-empty wave of blocks.
struct Piece {
  int job, sequence, head;
  int slice;  // which of the blocks that share the head
  int part, parts;
  int length;
  i64 slot;         // of its state; negative if there is none to run from
  i64 first_token;  // among all B T, the one that the recurrence takes first
  i64 position;     // counts tokens in the recurrence's order; no two pieces' ranges overlap

  DEVICE bool split() const { return parts > 1; }

  DEVICE bool opens() const { return part == 0; }

  DEVICE bool closes() const { return part == parts - 1; }

  DEVICE bool runs(const Call& call) const { return u64(slot) < (call.slots ? call.pool_size : call.sequences); }

  DEVICE bool stepped(const Call& call) const { return is_stepped(call, length) && !split(); }

  DEVICE i64 token(const Call& call, int t) const { return first_token + (call.reverse ? -t : t); }

  // Below `jobs`, and unlike `job` the same in every run, whatever order a packed batch's schedule has.
  DEVICE i64 fixed_number(const Call& call) const {
    if (!call.schedule) return job;
    return sequence + (call.segments ? position / call.segment_length : 0);
  }

  // Where the first token lies in a [B, T, H, N] array.
  DEVICE i64 origin(const Call& call) const { return (first_token * call.heads + head) * N; }

  // The whole warp must ask. A chunk outside the piece has no tokens.
  template <int SIZE>
  DEVICE Tokens chunk(const Call& call, int index) const {
    // Not clamped at zero with max: CUDA 13.0's assembler then gets `count == SIZE` wrong on sm_90.
    int first = index * SIZE, count = index < 0 ? 0 : min(length - first, SIZE);
    u32 unmasked = count > 0 ? (1u << count) - 1 : 0;
    if (call.mask) unmasked = vote(lane_index() < count && call.mask[token(call, first + lane_index())]);
    // Hidden from the compiler, which would otherwise keep all its multiples in registers that are needed more.
    int stride = uniform((call.reverse ? -N : N) * call.heads);
    return {origin(call) + i64(first) * stride, stride, count, unmasked};
  }

  // The state before token t, a multiple of CHECKPOINT_TOKENS. None is kept for a sequence's first token, so that short
  // sequences cost no memory and the position alone makes the index unique.
  DEVICE bool has_checkpoint(int t) const { return t > 0 || !opens(); }

  template <class T>
  DEVICE T* checkpoint(const Call& call, int t) const {
    return static_cast<T*>(call.checkpoints) + (((position + t) / CHECKPOINT_TOKENS - 1) * call.heads + head) * N * N;
  }

  template <class T>
  DEVICE T* own_state(const Call& call, T* states) const {
    return states ? states + (i64(sequence) * call.heads + head) * N * N : nullptr;
  }

  DEVICE bool starts_in_pool(const Call& call) const { return call.relayed ? opens() : !split(); }

  DEVICE bool ends_in_pool(const Call& call) const { return closes() && length > 0 && !call.save_to; }

  // Where the sequence starts and ends, going forward or back. Null is zeros to read, and nothing to write.
  DEVICE const float* sequence_start(const Call& call, bool adjoint) const {
    if (adjoint) return own_state(call, call.dfinal);
    return call.state ? call.state + sequence * call.state_stride + i64(head) * N * N : nullptr;
  }

  DEVICE float* sequence_end(const Call& call, bool adjoint) const {
    if (adjoint) return own_state(call, call.dstate);
    return own_state(call, call.final);
  }

  DEVICE float* sequence_summary(const Call& call) const {
    return call.summary + (i64(sequence) * call.heads + head) * 2 * N * N;
  }

  // Of the stretch so many after this segment's first, which may lie in a later segment.
  DEVICE float* stretch_summary(const Call& call, int ahead) const {
    return call.segments + ((i64(job) * call.stretches + ahead) * call.heads + head) * 2 * N * N;
  }

  // No segment starts from where the last one ends.
  DEVICE bool needs_summary(const Call& call, bool adjoint) const {
    return runs(call) && (call.summary || !(adjoint ? opens() : closes()));
  }

  // Where the summary of one of this piece's stretches goes.
  DEVICE float* summary(const Call& call, int stretch) const {
    return split() ? stretch_summary(call, stretch) : sequence_summary(call);
  }

  // For a segment that was located with `slices` blocks for each of its stretches. Returns which this block has.
  DEVICE int narrow_to_stretch(const Call& call, u32 slices) {
    int stretch = slice / slices, each = u32(length) / call.stretches, skipped = stretch * each;
    slice %= slices;
    length = stretch < call.stretches - 1 ? each : length - skipped;
    first_token = token(call, skipped);
    position += skipped;
    return stretch;
  }

  DEVICE float* relayed(const Call& call) const { return own_state(call, call.relayed); }

  DEVICE int* arrivals(const Call& call) const { return call.arrivals + i64(sequence) * call.heads + head; }

  // Where this piece starts. In a relay it waits for the `warps` of each earlier leg, whose blocks hold earlier
  // tickets.
  DEVICE const float* start(const Call& call, bool adjoint, int warps) const {
    if (!call.relayed) {
      return split() ? stretch_summary(call, adjoint ? call.stretches - 1 : 0) : sequence_start(call, adjoint);
    }
    int leg = adjoint ? parts - 1 - part : part;
    if (leg == 0) return sequence_start(call, adjoint);
    while (poll(arrivals(call)) < leg * warps) continue;
    fence();
    sync_warp();
    return relayed(call);
  }

  DEVICE float* end(const Call& call, bool adjoint) const {
    return (adjoint ? opens() : closes()) ? sequence_end(call, adjoint) : relayed(call);
  }

  // For each warp that carries part of the state, once it has stored that.
  DEVICE void release_next_leg(const Call& call) const {
    if (!call.relayed) return;
    sync_warp();
    if (lane_index() != 0) return;
    fence();
    atomic_add(arrivals(call), 1);
  }

  // The result of a piece that does not run: zero, or NaN if its slot lies past the pool.
  template <class T>
  DEVICE void blank(const Call& call, T* array) const {
    if (!array || slice > 0) return;
    T value = from_float<T>(slot < 0 ? 0 : as_float(0x7fc00000));
    ROLLED
    for (i64 i = thread_index(); i < i64(length) * N; i += THREADS) {
      array[(token(call, i / N) * call.heads + head) * N + i % N] = value;
    }
  }

  DEVICE void blank_key_gradients(const Call& call) const {
    blank(call, call.dr);
    blank(call, call.dk);
    blank(call, call.da);
    blank(call, call.db);
    if (call.wide_w) return blank(call, wide(call.dw));
    blank(call, call.dw);
  }
};

// The number of this block's work. A relay's blocks wait for those with lower numbers, and a GPU may start blocks in
// any order, so there each draws a ticket. The whole block must ask, before it uses shared memory.
DEVICE u32 claim_work(const Call& call) {
  int work = block_index();
  if (call.tickets) {
    int& drawn = *static_cast<int*>(shared_memory());
    if (thread_index() == 0) drawn = atomic_add(call.tickets, 1);
    sync_block();
    work = drawn;
    sync_block();
  }
  return uniform(work);
}

// Work is numbered by job, then head, then slice.
DEVICE Piece share_of_job(const Call& call, u32 work, int slices) {
  Piece piece;
  piece.slice = work % slices;
  piece.head = work / slices % call.heads;
  piece.job = work / slices / call.heads;
  return piece;
}

// For a launch whose jobs are the sequences, whole and in order. The slot is left for the kernel to look up.
DEVICE Piece locate_sequence(const Call& call, u32 work, int slices) {
  Piece piece = share_of_job(call, work, slices);
  piece.sequence = piece.job;
  Span span = sequence_span(call, piece.sequence);
  piece.part = 0;
  piece.parts = 1;
  piece.length = span.length;
  piece.position = span.begin;
  piece.first_token = call.reverse ? span.begin + span.length - 1 : span.begin;
  return piece;
}

// A relay's jobs go leg by leg.
DEVICE Piece locate(const Call& call, u32 work, int slices, bool adjoint) {
  Piece piece = share_of_job(call, work, slices);
  Job job = {piece.job, 0};
  if (call.schedule) {
    job = call.schedule[piece.job];
  } else if (call.segments) {
    u32 parts = count_parts(call, call.length);
    job = {int(piece.job / parts), int(piece.job % parts)};
  } else if (call.relayed) {
    int leg = u32(piece.job) / call.sequences;
    job = {piece.job - leg * call.sequences, adjoint ? count_parts(call, call.length) - 1 - leg : leg};
  }
  piece.sequence = job.sequence;
  piece.part = job.part;
  Span span = job.sequence < 0 ? Span{0, 0} : sequence_span(call, job.sequence);
  piece.parts = count_parts(call, span.length);
  int skipped = job.part * call.segment_length;
  piece.length = piece.split() ? min(span.length - skipped, call.segment_length) : span.length;
  piece.position = span.begin + skipped;
  piece.first_token = call.reverse ? span.begin + span.length - 1 - skipped : piece.position;
  piece.slot = slot_of(call, job.sequence);
  return piece;
}
