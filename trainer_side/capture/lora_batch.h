// A batch of a capture's tensors whose LoRA factors are gathered together.
#pragma once

#include <list>

#include "kernels/run.h"
#include "trainer_side/capture/chunked_gather.h"
#include "trainer_side/plan/capture_plan.h"

namespace weightsync::trainer_side {

/// Offsets a pointer by `elements`. The result may lie outside the allocation, as long as nothing
/// is read there.
inline const std::byte* displaced(const std::byte* data, int64_t elements, DType dtype) {
  return std::bit_cast<const std::byte*>(std::bit_cast<intptr_t>(data) + elements * size_of(dtype));
}

/// A capture works through the model in batches, which bounds the memory for gathered factors.
class LoraBatch {
 public:
  /// This rank's work on one of the model's tensors.
  struct Job {
    const ModelTensor* tensor = nullptr;
    size_t index = 0;  // in the model
    Shard shard;
    std::span<const CopyRegion> regions;
    int64_t norms_at = 0;  // byte offset of the tensor's DoRA norms
    /// Whether each region is only cast, from contiguous memory straight into the output.
    bool is_plain = false;
  };

  /// Takes the plan's tensors from the boundary `begin` on, until their gathered factors, DoRA
  /// norms and FP8 peaks reach `limit` bytes.
  LoraBatch(const Model& model, const ShardAssignment& assignment, const Group& group,
            const CapturePlan& plan, VersionSchema::Boundary begin, int64_t limit);

  /// The next six values are the same on all ranks. `bytes` is the size of the gathered factors.
  VersionSchema::Boundary begin() const { return begin_; }
  VersionSchema::Boundary end() const { return end_; }
  int64_t bytes() const { return bytes_; }
  int64_t norm_bytes() const { return norm_bytes_; }
  /// The number of blocks in the batch's FP8 tensors. Each block has one peak.
  int64_t peaks() const { return peaks_; }
  bool needs_scratch() const { return needs_scratch_; }

  /// The size of the memory that is reduced over ranks: the norms, followed by the peaks.
  int64_t reduced_bytes() const { return norm_bytes_ + peaks_ * 4; }
  int64_t first_peak(size_t target) const { return first_peaks_.at(target); }
  const CapturePlan& plan() const { return plan_; }
  const std::vector<Job>& jobs() const { return jobs_; }
  int rank() const { return group_.rank(); }
  int ranks() const { return group_.size(); }
  Shard shard(const Job& job, int rank) const {
    return assignment_.assigned_shard(job.index, rank);
  }

  /// Fills `place` with the view's elements from number `first` on.
  using Put = std::function<void(const TensorView& own, int64_t first, std::span<std::byte> place)>;
  /// Returns where every rank's shards of the gathered factors go in `factors`. Calls `put` for
  /// each part that this rank provides.
  ChunkedGather::Parts parts(std::byte* factors, const Put& put) const;

  /// One job's factors. Each is contiguous, and has all the elements that the job's shard needs.
  struct Factors {
    const std::byte* element(const LocalTensor& factor, int64_t index) const {
      return displaced(origins.at(&factor), index, factor.info.dtype);
    }
    std::map<const LocalTensor*, const std::byte*> origins;
    std::list<std::vector<std::byte>> copies;  // packed copies of strided factors
  };
  Factors factors_of(const Job& job, const std::byte* gathered) const;

 private:
  /// Elements of a factor that one rank provides.
  struct GatheredPart {
    const LocalTensor* factor = nullptr;
    int rank = 0;
    int64_t local = 0;  // the first element's index in that rank's view
    int64_t at = 0;     // the byte offset among the gathered factors
    int64_t bytes = 0;
  };

  void gather(const LocalTensor& factor);
  void add(const ModelTensor& tensor, size_t index);
  /// Marks `factor` for gathering if any rank needs elements of it that it does not hold. `needed`
  /// maps a shard of the weight to the factor's elements that it reads.
  void place(const Job& job, const LocalTensor& factor,
             const std::function<Range(const Range&)>& needed);

  const ShardAssignment& assignment_;
  const Group& group_;
  const CapturePlan& plan_;
  VersionSchema::Boundary begin_;
  VersionSchema::Boundary end_;
  std::vector<Job> jobs_;
  std::vector<GatheredPart> gathered_;
  std::map<const LocalTensor*, int64_t> places_;
  std::map<size_t, int64_t> first_peaks_;
  int64_t bytes_ = 0;
  int64_t norm_bytes_ = 0;
  int64_t peaks_ = 0;
  bool needs_scratch_ = false;
};

/// Splits the plan into batches of about `limit` bytes. The arguments must outlive them, and they
/// stay valid while only the addresses in `model` change.
std::vector<LoraBatch> batches_of(const Model& model, const ShardAssignment& assignment,
                                  const Group& group, const CapturePlan& plan, int64_t limit);

}  // namespace weightsync::trainer_side
