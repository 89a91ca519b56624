// Small kernels that test the emulation itself. `probe` picks one.

struct Parameters {
  i64 probe;
  u32* in;
  u32* out;
};

struct alignas(16) Vector {
  u32 words[4];
};

// Each lane reads ten words and writes four, so the test can lay registers out as the PTX manual does.
DEVICE void run_instruction(int probe, const u32* in, u32* out) {
  const int lane = thread_index();
  Vector* rows = static_cast<Vector*>(shared_memory());
  u32 m[4] = {in[0], in[1], in[2], in[3]};
  float c[4] = {as_float(in[6]), as_float(in[7]), as_float(in[8]), as_float(in[9])};
  rows[lane] = {{m[0], m[1], m[2], m[3]}};
  sync_warp();
  if (probe == LDMATRIX) load_matrices(m, rows + lane);
  if (probe == LDMATRIX_TRANS) load_matrices_transposed(m, rows + lane);
  if (probe == STMATRIX) store_matrices(rows + lane, m);
  if (probe == STMATRIX_TRANS) store_matrices_transposed(rows + lane, m);
  if (probe == MMA_BF16) mma_bf16(c, m, in[4], in[5]);
  if (probe == MMA_F16) mma_f16(c, m, in[4], in[5]);
  sync_warp();
  for (int i = 0; i < 4; i++) {
    if (probe == MOVMATRIX) m[i] = transpose_matrix(m[i]);
    if (probe == STMATRIX || probe == STMATRIX_TRANS) m[i] = rows[lane].words[i];
    if (probe == MMA_BF16 || probe == MMA_F16) m[i] = as_bits(c[i]);
  }
  if (probe == EXCHANGE) {
    m[0] = as_bits(shuffle(c[0], lane + 3));
    m[1] = as_bits(shuffle_xor(c[0], 5));
    m[2] = vote(c[0] > 0);
    m[3] = leading_zeros(lane);
  }
  if (probe == CONVERT) {
    m[0] = pack_bf16(c[0], c[1]);
    m[1] = pack_f16(c[0], c[1]);
    m[2] = as_bits(f16_to_float(float_to_f16(c[0])));
    m[3] = as_bits(c[2] * c[3]);
  }
  for (int i = 0; i < 4; i++) out[i] = m[i];
}

KERNEL(64, 1) probes(Parameters p) {
  const int thread = thread_index();
  Vector* rows = static_cast<Vector*>(shared_memory());
  u32 *words = rows->words, *out = p.out + 4 * thread;
  u32 m[4];
  switch (p.probe) {
    case COPY:
      copy_async(rows + thread, p.in, true);
      commit_copies();
      copy_async(rows + 64 + thread, nullptr, false);
      commit_copies();
      out[0] = rows[thread].words[0];
      await_copies<1>();
      out[1] = rows[thread].words[0];
      out[2] = rows[64 + thread].words[0];
      await_copies<0>();
      out[3] = rows[64 + thread].words[0];
      return;
    case EARLY_RETURN:
      words[thread] = thread;
      if (thread >= 20) return;
      sync_block();
      out[0] = words[63 - thread];
      return;
    case NO_BARRIER:
      words[thread] = thread;
      out[0] = words[63 - thread];
      return;
    case DIVERGENCE:
      if (thread % 2) sync_warp();
      return sync_block();
    case ARRIVAL:
      if (thread >= 32) return wait_at_barrier(1, 64), void(out[0] = words[0]);
      words[0] = 1;
      arrive_at_barrier(1, 64);
      words[0] = 2;
      return;
    case NEVER_POSTED:
      return wait_at_barrier(1 + thread / 32, 64);
    case POSTED_TWICE:
      arrive_at_barrier(1, 96);
      return arrive_at_barrier(1, 96);
    case NEVER_AWAITED:
      if (thread < 32) arrive_at_barrier(1, 64);
      return;
    case PARTIAL_WARP:
      if (thread % 2) load_matrices(m, rows);
      return;
    case ENDLESS_POLL:
      while (poll(reinterpret_cast<int*>(p.in)) != 1);
      return;
    case MISALIGNED_VECTOR:
      rows[0] = *reinterpret_cast<Vector*>(p.in + 1);
      return;
    case MISALIGNED_ROW:
      return load_matrices(m, words + 1);
    case WGMMA_NOT_COMMITTED:
    case WGMMA_OPERAND_CHANGED: {
      float sums[8] = {};
      words[thread] = 0;
      sync_block();
      wgmma<false>({}, u64(3) << 62 | u64(16) << 32 | shared_address(words) / 16, sums);
      if (p.probe == WGMMA_OPERAND_CHANGED) commit_wgmma(), words[thread] = 1;
      return await_wgmma();
    }
    case READ_PAST_END:
      out[0] = p.in[640];
      return;
    case WRITE_BEFORE_START:
      out[-1] = 0;
      return;
    case SHARED_PAST_END:
      words[512] = 0;
      return;
    default:
      if (thread < 32) run_instruction(p.probe, p.in + 10 * thread, out);
  }
}
