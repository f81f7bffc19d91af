#include "trainer_side/gathered/tensor_stream.h"

#include "sync/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

TensorView view_at(std::byte* data, const TensorInfo& info, Device device) {
  TensorView view = TensorView::contiguous(data, info.dtype, info.shape);
  view.device = device;
  return view;
}

}  // namespace

TensorStream::TensorStream(Group& socket_group, Group& trainer, const GlobalModel& global,
                           const SharedSchema& schema, const HeldVersion& checked,
                           const FullTensors::BucketLimits& limits, double timeout)
    : socket_group_(socket_group),
      checked_(checked),
      tensors_(socket_group, trainer, global, schema),
      device_(global.model.device),
      stream_(global.model.stream),
      timeout_(timeout),
      ends_(tensors_.buckets(limits)) {}

Manifest TensorStream::bucket() const {
  if (failure_) std::rethrow_exception(failure_);
  if (done_ == ends_.size()) throw Error("every tensor has been read");
  const std::span within = std::span(manifest()).subspan(first(), ends_[done_] - first());
  return {within.begin(), within.end()};
}

std::vector<TensorView> TensorStream::views_in_buffer() {
  const Manifest tensors = bucket();
  int64_t size = kAlignment;
  for (const TensorInfo& info : tensors) size += align_up(info.bytes());
  if (!buffer_ || buffer_->size() < size) {
    buffer_.reset();
    buffer_ = device_.is_gpu() ? gpu::allocate(device_.index, size) : Mapping::anonymous(size);
  }
  std::vector<TensorView> views;
  std::byte* at = buffer_->data();
  for (const TensorInfo& info : tensors)
    views.push_back(view_at(std::exchange(at, at + align_up(info.bytes())), info, device_));
  return views;
}

void TensorStream::fill(std::span<std::byte* const> outs) {
  const Manifest tensors = bucket();
  if (outs.size() != tensors.size()) throw Error("these tensors are not a whole bucket");
  std::vector<TensorView> views(outs.size());
  for (size_t i = 0; i < outs.size(); ++i) views[i] = view_at(outs[i], tensors[i], device_);
  gather(true, [&] { return views; });
}

std::vector<TensorView> TensorStream::next() {
  const std::vector<TensorView> views = views_in_buffer();
  gather(true, [&] { return views; });
  return views;
}

bool TensorStream::gather(bool reads,
                          const std::function<std::vector<TensorView>()>& destinations) {
  const size_t before = done_;
  const size_t start = first();
  std::vector<TensorView> views;
  attempt(failure_, [&] {
    std::array<int64_t, 1> readers{reads ? 1 : 0};
    socket_group_.sum(readers);
    if (readers[0] == 0) return;
    socket_group_.run_on_all([&] { views = destinations(); });
    std::vector<std::byte*> outs(views.size());
    std::ranges::transform(views, outs.begin(), &TensorView::data);
    tensors_.fill(start, outs, stream_, after(timeout_));
    ++done_;
  });
  if (failure_) std::rethrow_exception(failure_);
  if (reads) verify(views, start);
  return done_ != before;
}

void TensorStream::verify(const std::vector<TensorView>& views, size_t first) {
  const std::vector<DigestSum> sums = stats_.sums_of(views, device_, stream_, after(timeout_));
  for (size_t i = 0; i < views.size(); ++i) {
    const TensorInfo& info = manifest()[first + i];
    if (info.digest(sums[i]) == digests()[first + i]) continue;
    throw Error(cat(info.name(), " does not match its digest. It has changed during the call, or ",
                    "differs between ranks that each hold it whole"));
  }
}

void TensorStream::finish() {
  if (failure_) std::rethrow_exception(failure_);
  while (done_ < ends_.size() && gather(false, [&] { return views_in_buffer(); })) {
  }
}

}  // namespace weightsync::trainer_side
