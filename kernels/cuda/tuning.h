// Choices that change only the speed of the CUDA kernels. `./run gpu tune` builds, tests and times
// other values than these, which are the last that were tested on a GPU.
#pragma once

// Whether to round to bf16 with the instruction cvt.rn.bf16x2.f32, until a thread meets a NaN.
#ifndef WEIGHTSYNC_ROUNDS_BY_CVT
#define WEIGHTSYNC_ROUNDS_BY_CVT 0
#endif

// The highest LoRA rank whose factors stay in shared memory for a whole tile. A multiple of 16.
#ifndef WEIGHTSYNC_RESIDENT_RANK
#define WEIGHTSYNC_RESIDENT_RANK 16
#endif

// The rows that a thread merges at a time. A multiple of 4.
#ifndef WEIGHTSYNC_MERGED_ROWS
#define WEIGHTSYNC_MERGED_ROWS 4
#endif

// The merging blocks on each multiprocessor. On sm_90, 3 leave enough registers for 4 rows.
#ifndef WEIGHTSYNC_MERGING_BLOCKS
#define WEIGHTSYNC_MERGING_BLOCKS 3
#endif
