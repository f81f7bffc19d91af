// The targets of a capture whose LoRA factors are gathered together.
#pragma once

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

class Window {
 public:
  static constexpr int64_t kLocal = -1;

  /// One target, with where its adapter's factors are gathered, unless they are kLocal.
  struct Job {
    const ModelTensor* tensor = nullptr;
    Target target;
    Range piece;
    int64_t a_at = kLocal;
    int64_t b_at = kLocal;
  };

  /// Takes targets from the front, until their gathered factors have `limit` bytes.
  Window(const Model& model, const Deal& deal, const Group& group, std::span<const Target> targets,
         int64_t limit);

  int64_t bytes() const { return bytes_; }
  const std::vector<Job>& jobs() const { return jobs_; }

  /// Where all ranks' parts of the factors go. It calls `put` for each of this rank's.
  Exchange::Parts parts(
      std::byte* factors,
      const std::function<void(const TensorView& own, std::span<std::byte> place)>& put) const;

  /// Holds copies of strided factors.
  using Copies = std::array<std::vector<std::byte>, 2>;
  std::optional<LowRank> update_of(const Job& job, const std::byte* factors, Copies& copies) const;

 private:
  void add(const ModelTensor& tensor, const Target& target);
  Matrix matrix_of(const Holding& factor, int64_t at, const std::byte* factors,
                   std::vector<std::byte>& copy) const;

  const Deal& deal_;
  const Group& group_;
  std::vector<Job> jobs_;
  std::vector<std::pair<const Holding*, int64_t>> gathered_;
  int64_t bytes_ = 0;
};

}  // namespace weightsync::trainer_side
