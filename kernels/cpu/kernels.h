// The CPU kernels. They run on the calling thread, and any number of threads may call them at once.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/step.h"

namespace weightsync::cpu {

/// The routines for one instruction set. All sets give the same bits, except for NaN.
struct InstructionSet {
  std::string_view name;
  TensorStats (*convert)(const Run& run, const LowRank* update);
  DigestSum (*sum_words)(const std::byte* words, int64_t first, int64_t count);
  /// fp32 to bf16 with no digest and no checks: the floor that the benchmark compares with.
  void (*bare_cast)(const Run& run);
  /// Adds column i of a packed matrix to sums[i * step]. If `step` is 0, it must have one row.
  void (*add_squares)(const float* values, int64_t rows, int64_t width, int64_t step,
                      SquareSum* sums);
  /// `peak_of` and `quantise` do Fp8Work's kMeasure and kQuantise, within one block.
  uint32_t (*peak_of)(const float* values, int64_t count);
  void (*quantise)(const float* values, int64_t count, float multiplier, std::byte* out);
  /// Sets a bit for each 16-bit word that differs, and counts them.
  int64_t (*mark_changes)(const std::byte* now, const std::byte* before, int64_t words,
                          uint64_t* marks);
};

const InstructionSet& portable_set();

/// The sets that this processor runs, fastest first. The portable one is always last.
const std::vector<InstructionSet>& instruction_sets();

/// Merges `update` (which may be null), casts, checks and digests, in one pass over memory.
/// A dtype that is not castable is copied, and takes no update.
TensorStats capture(const Run& run, const LowRank* update,
                    const InstructionSet& set = instruction_sets().front());

/// These run one step. Several threads may update the same sums and peaks at once.
void run(const NormWork& work, const InstructionSet& set = instruction_sets().front());
void run(const Fp8Work& work, const InstructionSet& set = instruction_sets().front());
void run(const Unpacking& work, const InstructionSet& set = instruction_sets().front());

/// The sum of elements [first, first + count) of a tensor; `data` points at element `first`.
DigestSum digest(const std::byte* data, DType dtype, int64_t first, int64_t count,
                 const InstructionSet& set = instruction_sets().front());
/// The digest of the bytes as a tensor of uint8.
Digest digest_of_bytes(std::string_view bytes);

}  // namespace weightsync::cpu
