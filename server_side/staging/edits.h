// A version as what sets it apart from the one before: deltas, and the values of other chunks.
#pragma once

#include <deque>
#include <mutex>

#include "sync/base/error.h"
#include "sync/tensor/manifest.h"
#include "sync/transport/transport.h"

namespace weightsync::server_side {

struct Edit {
  size_t slot = 0;
  int64_t offset = 0;
  int64_t size = 0;
  bool is_delta = false;
  std::vector<std::byte> bytes;
};

/// Takes them as they arrive.
class EditList {
 public:
  explicit EditList(const Manifest& slots);

  /// These three are thread-safe. The first two take a chunk that fits its slot.
  void add_delta(const Chunk& chunk, int64_t coded_size, const Sink::Read& read);
  /// Gives room for its bytes.
  std::byte* add_values(const Chunk& chunk);
  /// For a list that has only deltas.
  std::optional<Edit> take_one();
  /// Gives each slot that follows another its leader's edits.
  void follow(const std::vector<size_t>& leaders);

  std::deque<Edit> take() { return std::exchange(edits_, {}); }

 private:
  void spend(int64_t size);
  std::byte* add(Edit edit);

  std::mutex mutex_;
  std::deque<Edit> edits_;
  int64_t room_ = 0;  // which only a sender that repeats itself can use up
};

/// All of a version's, on the device of its slots.
class Edits {
 public:
  virtual ~Edits() = default;
  /// Reads `base` anew, and returns what the edited places would add to each slot's sum. Throws at
  /// damage.
  virtual std::vector<DigestSum> preview(const std::vector<TensorView>& base) = 0;
  /// Follows `preview`, on views that lie apart. The edits then lead back to what these held.
  virtual void apply(const std::vector<TensorView>& views) = 0;
};

Error damaged_delta(const TensorInfo& slot);

}  // namespace weightsync::server_side
