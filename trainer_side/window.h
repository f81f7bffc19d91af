// The targets of a capture whose adapters' factors are gathered together.
#pragma once

#include <list>

#include "kernels/run.h"
#include "trainer_side/deal.h"
#include "trainer_side/exchange.h"

namespace weightsync::trainer_side {

/// Where this rank's piece of a tensor goes.
struct Target {
  size_t tensor = 0;
  std::byte* out = nullptr;  // of the piece's first element
  DType dtype = DType::kF32;
};

/// The result may lie outside the memory, as long as nothing is read there.
inline const std::byte* displaced(const std::byte* data, int64_t elements, DType dtype) {
  return std::bit_cast<const std::byte*>(std::bit_cast<intptr_t>(data) + elements * size_of(dtype));
}

class Window {
 public:
  struct Job {
    const ModelTensor* tensor = nullptr;
    Target target;
    Range piece;
    int64_t norms_at = 0;
  };

  /// Takes targets from the front, until their gathered factors and norms have `limit` bytes.
  Window(const Model& model, const Deal& deal, const Group& group, std::span<const Target> targets,
         int64_t limit);

  /// These two are the same on all ranks.
  int64_t bytes() const { return bytes_; }
  int64_t norm_bytes() const { return norm_bytes_; }
  const std::vector<Job>& jobs() const { return jobs_; }
  int rank() const { return group_.rank(); }
  int ranks() const { return group_.size(); }
  Range piece(const Job& job, int rank) const { return deal_.piece(job.target.tensor, rank); }

  /// Where all ranks' parts of the factors go. It calls `put` for each of this rank's.
  Exchange::Parts parts(
      std::byte* factors,
      const std::function<void(const TensorView& own, std::span<std::byte> place)>& put) const;

  /// One job's factors, each packed, with all the elements that its piece needs.
  struct Factors {
    const std::byte* element(const Holding& factor, int64_t index) const {
      return displaced(origins.at(&factor), index, factor.info.dtype);
    }
    std::map<const Holding*, const std::byte*> origins;
    std::list<std::vector<std::byte>> copies;  // of strided ones
  };
  Factors factors_of(const Job& job, const std::byte* gathered) const;

 private:
  void add(const ModelTensor& tensor, const Target& target);
  /// `needed` gives the elements of the factor that a piece reads.
  void place(const Job& job, const Holding& factor,
             const std::function<Range(const Range&)>& needed);

  const Deal& deal_;
  const Group& group_;
  std::vector<Job> jobs_;
  std::vector<const Holding*> gathered_;
  std::map<const Holding*, int64_t> places_;
  int64_t bytes_ = 0;
  int64_t norm_bytes_ = 0;
};

}  // namespace weightsync::trainer_side
