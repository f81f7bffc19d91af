// The jobs of one kernel launch. They are passed as the kernel's argument, so a launch needs no
// device memory and no synchronisation.
#pragma once

#include <array>
#include <vector>

#include "kernels/gaps.h"
#include "kernels/step.h"

namespace weightsync::cuda {

constexpr int kThreads = 128;  // per thread block; each block processes one tile
constexpr int kOctet = 8;      // an octet is the elements that a thread takes at a time
constexpr int kFlatTile = 32 << 10;
constexpr int kElementTile = kThreads * kOctet;
constexpr int kSpreadTile = 8 * kElementTile;
constexpr int kTileRows = 128;
constexpr int kTileColumns = 256;

struct Job {
  enum Kind : uint8_t {
    kFlat,     // whole octets
    kMerge,    // whole rows of whole octets, with an update
    kSpread,   // words of a slice: packed if there is an `out`, otherwise digested
    kElements  // all else, one element at a time
  };
  Run run;
  LowRank update;  // `columns` is 0 if there is no update
  TensorStats* stat = nullptr;
  uint8_t from_size = 0;
  uint8_t to_size = 0;
  Kind kind = kFlat;
  Gaps gaps;          // for kSpread: the slice's layout
  int64_t index = 0;  // for kSpread: the index of its first word in the tensor
};

struct Batch {
  static constexpr int kMostJobs = 100;
  int size = 0;
  bool merges = false;
  std::array<uint32_t, kMostJobs> ends{};  // cumulative tile counts of the jobs
  std::array<Job, kMostJobs> jobs;

  uint32_t tiles() const { return ends[size - 1]; }
};

/// Cuts runs into jobs, and packs the jobs into as few batches as possible. Pointers must be
/// aligned to their elements. Kernels add to `stat`, which may be null.
class Batches {
 public:
  /// Adds the jobs that do what cpu::capture does.
  void capture(const Run& run, const LowRank* update, TensorStats* stat);
  /// Copies and digests bits unchanged, and measures no peak. With no `out`, it only digests.
  void copy(const Run& run, TensorStats* stat);
  void move(std::byte* to, const std::byte* from, int64_t size);
  /// Packs bytes [first, first + size) of a slice, which are spread out from `from` on.
  void pack(std::byte* to, const std::byte* from, int64_t first, int64_t size, Gaps gaps);
  /// Digests a run of a slice's packed elements, which begins at element `index` of the tensor.
  void digest(const Run& run, int64_t index, Gaps gaps, TensorStats* stat);

  const std::vector<Batch>& all() const { return batches_; }

 private:
  void add(Job::Kind kind, const Run& run, const LowRank* update, TensorStats* stat, Gaps gaps = {},
           int64_t index = 0);

  std::vector<Batch> batches_;
};

/// A copy between packed memory and elements [first, first + count) of a strided tensor.
struct StridedCopy {
  static constexpr int kMostDimensions = 8;
  std::byte* strided = nullptr;
  std::byte* packed = nullptr;
  bool packs = false;
  int element_size = 0;
  int dimensions = 0;
  std::array<int64_t, kMostDimensions> shape{};
  std::array<int64_t, kMostDimensions> strides{};
  int64_t first = 0;
  int64_t count = 0;

  uint32_t tiles() const { return (count + kElementTile - 1) / kElementTile; }
};

}  // namespace weightsync::cuda
