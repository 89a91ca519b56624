// A few tokens a sequence (scan/step.cuh), with the whole time mix around them.
#include "mix/step.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) mix_step(const MixCall call) { step<Io>(call); }
