// Which kernels make a piece from its weight and its adapters, on any device.
#pragma once

#include "trainer_side/norms.h"

namespace weightsync::trainer_side {

/// A device's kernels. Only captures may run at the same time as each other.
class Kernels {
 public:
  virtual ~Kernels() = default;
  /// Writes to the snapshot, and adds to the piece's tally.
  virtual void capture(const Run& run, const LowRank* update) = 0;
  /// Writes to scratch memory.
  virtual void prepare(const Run& run, const LowRank* update) = 0;
  virtual void run(const NormWork& work) = 0;
  /// Two of these, of `scratch_count` + kScratchSlack values.
  virtual float* scratch(int which) = 0;
  virtual int64_t scratch_count() const = 0;

  static constexpr int64_t kScratchSlack = 16;
};

/// For one job, on one thread. Its runs lie within the job's piece.
class Merger {
 public:
  Merger(const Window& window, const Window::Job& job, const std::byte* factors, const Norms& norms,
         Kernels& kernels)
      : job_(job),
        adapters_(job.tensor->adapters),
        norms_(norms),
        kernels_(kernels),
        factors_(window.factors_of(job, factors)) {}

  /// DoRA's first pass: adds the run to the norms.
  void measure(const Run& run);
  /// Once those are complete.
  void set_gains();
  void capture(const Run& run);

 private:
  /// Calls `step` with the parts of the run between multiples of `unit`.
  static void for_each_part(const Run& run, int64_t unit,
                            const std::function<void(const Run&)>& step);
  int64_t block() const;
  LowRank update_of(size_t adapter, int64_t element) const;
  Run into_scratch(const Run& run, int which) const;
  void run_norms(NormWork::Kind kind, size_t adapter, const Run& run) const;
  void capture_block(const Run& run);
  void capture_with_tokens(const Run& run);

  const Window::Job& job_;
  const std::vector<Adapter>& adapters_;
  const Norms& norms_;
  Kernels& kernels_;
  const Window::Factors factors_;
};

}  // namespace weightsync::trainer_side
