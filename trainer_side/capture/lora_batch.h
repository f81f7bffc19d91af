// The tensors of a capture whose adapters' factors are gathered together.
#pragma once

#include <list>

#include "kernels/run.h"
#include "trainer_side/collective/chunked_gather.h"
#include "trainer_side/plan/capture_plan.h"

namespace weightsync::trainer_side {

/// The result may lie outside the memory, as long as nothing is read there.
inline const std::byte* displaced(const std::byte* data, int64_t elements, DType dtype) {
  return std::bit_cast<const std::byte*>(std::bit_cast<intptr_t>(data) + elements * size_of(dtype));
}

class LoraBatch {
 public:
  struct Job {
    const ModelTensor* tensor = nullptr;
    size_t index = 0;  // in the model
    Shard piece;
    std::span<const CopyRegion> patches;
    int64_t norms_at = 0;
  };

  /// Takes the order's tensors from the break `begin` on, until their gathered factors, norms and
  /// peaks have `limit` bytes.
  LoraBatch(const Model& model, const ShardAssignment& assignment, const Group& group,
            const CapturePlan& order, VersionSchema::Boundary begin, int64_t limit);

  /// These six are the same on all ranks.
  VersionSchema::Boundary begin() const { return begin_; }
  VersionSchema::Boundary end() const { return end_; }
  int64_t bytes() const { return bytes_; }
  int64_t norm_bytes() const { return norm_bytes_; }
  /// How many blocks its FP8 tensors have.
  int64_t peaks() const { return peaks_; }
  bool needs_scratch() const { return needs_scratch_; }

  /// Of the norms, and then each rank's peaks.
  int64_t reduced_bytes() const { return norm_bytes_ + peaks_ * ranks() * 4; }
  int64_t first_peak(size_t target) const { return first_peaks_.at(target); }
  const CapturePlan& order() const { return order_; }
  const std::vector<Job>& jobs() const { return jobs_; }
  int rank() const { return group_.rank(); }
  int ranks() const { return group_.size(); }
  Shard piece(const Job& job, int rank) const { return assignment_.piece(job.index, rank); }

  /// Fills `place` with the view's elements from number `first` on.
  using Put = std::function<void(const TensorView& own, int64_t first, std::span<std::byte> place)>;
  /// Where all ranks' parts of the factors go. It calls `put` for each of this rank's.
  ChunkedGather::Parts parts(std::byte* factors, const Put& put) const;

  /// One job's factors, each packed, with all the elements that its piece needs.
  struct Factors {
    const std::byte* element(const LocalTensor& factor, int64_t index) const {
      return displaced(origins.at(&factor), index, factor.info.dtype);
    }
    std::map<const LocalTensor*, const std::byte*> origins;
    std::list<std::vector<std::byte>> copies;  // of strided ones
  };
  Factors factors_of(const Job& job, const std::byte* gathered) const;

 private:
  void add(const ModelTensor& tensor, size_t index);
  /// `needed` gives the elements of the factor that a piece reads.
  void place(const Job& job, const LocalTensor& factor,
             const std::function<Range(const Range&)>& needed);

  const ShardAssignment& assignment_;
  const Group& group_;
  const CapturePlan& order_;
  VersionSchema::Boundary begin_;
  VersionSchema::Boundary end_;
  std::vector<Job> jobs_;
  std::vector<const LocalTensor*> gathered_;
  std::map<const LocalTensor*, int64_t> places_;
  std::map<size_t, int64_t> first_peaks_;
  int64_t bytes_ = 0;
  int64_t norm_bytes_ = 0;
  int64_t peaks_ = 0;
  bool needs_scratch_ = false;
};

}  // namespace weightsync::trainer_side
