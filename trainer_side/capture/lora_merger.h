// Which kernels make a patch's values from its weight and its adapters, on any device.
#pragma once

#include "trainer_side/capture/dora_norms.h"
#include "trainer_side/capture/kernels.h"

namespace weightsync::trainer_side {

/// For one job, on one thread. Its patches lie within the job's piece.
class LoraMerger {
 public:
  LoraMerger(const LoraBatch& window, const LoraBatch::Job& job, const std::byte* factors,
             const DoraNorms& norms, Kernels& kernels)
      : job_(job),
        tensor_(*job.tensor),
        adapters_(tensor_.adapters),
        norms_(norms),
        kernels_(kernels),
        factors_(window.factors_of(job, factors)) {}

  /// DoRA's first pass: adds the patch, which must fit the scratch memory, to the norms.
  void measure(const CopyRegion& patch);
  /// Once those are complete.
  void set_gains();

  /// Whether `capture` can make the patch, which is then of any size if `reads_in_place`.
  bool can_capture(const CopyRegion& patch) const;
  bool reads_in_place() const { return !tensor_.quantised && tensor_.view.is_contiguous(); }
  /// Makes and digests the patch's piece, in one pass.
  void capture(const CopyRegion& patch, std::byte* out, DType dtype);
  /// Makes the patch's rows, packed, in the scratch memory for output.
  std::byte* produce(const CopyRegion& patch, DType dtype);

 private:
  /// Calls `step` with the parts of the run between multiples of `unit`.
  static void for_each_part(const Run& run, int64_t unit,
                            const std::function<void(const Run&)>& step);
  /// Calls `step` with runs that make up the patch, numbered as the weight's elements are if it has
  /// only the columns `columns_`.
  void for_each_run(const CopyRegion& patch, Run whole,
                    const std::function<void(const Run&)>& step);
  Run read(const CopyRegion& patch);
  int64_t block() const;
  LowRank update_of(size_t adapter, int64_t element) const;
  Run into_scratch(const Run& run, int which) const;
  void run_norms(NormWork::Kind kind, size_t adapter, const Run& run) const;
  void finish(Run run, const LowRank* update);
  void make_block(const Run& run);
  void make_with_tokens(const Run& run);
  void make(const Run& run);

  const LoraBatch::Job& job_;
  const ModelTensor& tensor_;
  const std::vector<Adapter>& adapters_;
  const DoraNorms& norms_;
  Kernels& kernels_;
  const LoraBatch::Factors factors_;
  Range columns_;
  int64_t shift_ = 0;  // from an element's number in the weight to that in the version's tensor
};

}  // namespace weightsync::trainer_side
