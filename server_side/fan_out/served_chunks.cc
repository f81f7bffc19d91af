#include "server_side/fan_out/served_chunks.h"

#include <mutex>

#include "server_side/memory/host_reader.h"

namespace weightsync::server_side {
namespace {

constexpr int64_t kServedChunkBytes = 512 << 10;

class ServedChunks {
 public:
  ServedChunks(std::vector<TensorView> views, std::vector<size_t> leaders,
               std::shared_ptr<const void> keep)
      : keep_(std::move(keep)), views_(std::move(views)), leaders_(std::move(leaders)) {}

  bool take(Shipment& to, const std::function<void()>& /*before_waiting*/) {
    const std::lock_guard lock(mutex_);
    while (slot_ < views_.size() && (leaders_[slot_] != slot_ || done_ == views_[slot_].count())) {
      ++slot_;
      done_ = 0;
    }
    if (slot_ == views_.size()) return false;
    const TensorView& view = views_[slot_];
    const int64_t each = size_of(view.dtype);
    const int64_t count = std::min(kServedChunkBytes / each, view.count() - done_);
    const std::span<const std::byte> values = reader_.read(view, done_, count);
    to.coded_chunks.push_back(
        {{slot_, done_ * each, count * each}, share_coded({values.begin(), values.end()})});
    done_ += count;
    return true;
  }

 private:
  const std::shared_ptr<const void> keep_;
  const std::vector<TensorView> views_;
  const std::vector<size_t> leaders_;
  std::mutex mutex_;
  HostReader reader_;
  size_t slot_ = 0;
  int64_t done_ = 0;  // elements of that slot
};

}  // namespace

Shipment::More served_chunks_of(std::vector<TensorView> views, const std::vector<size_t>& leaders,
                                std::shared_ptr<const void> keep) {
  if (!std::ranges::all_of(views, HostReader::can_read))
    throw Error("it has a tensor that is strided on a GPU");
  return std::bind_front(&ServedChunks::take, std::make_shared<ServedChunks>(
                                                  std::move(views), leaders, std::move(keep)));
}

}  // namespace weightsync::server_side
