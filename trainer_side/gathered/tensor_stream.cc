#include "trainer_side/gathered/tensor_stream.h"

#include "trainer_side/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

TensorView view_at(std::byte* data, const TensorInfo& info, Device device) {
  TensorView view = TensorView::contiguous(data, info.dtype, info.shape);
  view.device = device;
  return view;
}

}  // namespace

Feed::Feed(Group& crew, Group& trainer, const Roll& roll, const Captured& checked,
           const FullTensors::Cutting& cutting, Deadline deadline)
    : crew_(crew),
      checked_(checked),
      tensors_(crew, trainer, roll, checked.order->form),
      device_(roll.model.device),
      stream_(roll.model.stream),
      deadline_(deadline),
      ends_(tensors_.buckets(cutting)) {}

Manifest Feed::bucket() const {
  if (failure_) std::rethrow_exception(failure_);
  if (done_ == ends_.size()) throw Error("every tensor has been read");
  const std::span within = std::span(manifest()).subspan(first(), ends_[done_] - first());
  return {within.begin(), within.end()};
}

std::vector<TensorView> Feed::own_room() {
  const Manifest tensors = bucket();
  int64_t size = kAlignment;
  for (const TensorInfo& info : tensors) size += align_up(info.bytes());
  if (!room_ || room_->size() < size) {
    room_.reset();
    room_ = device_.is_gpu() ? gpu::allocate(device_.index, size) : Mapping::anonymous(size);
  }
  std::vector<TensorView> views;
  std::byte* at = room_->data();
  for (const TensorInfo& info : tensors)
    views.push_back(view_at(std::exchange(at, at + align_up(info.bytes())), info, device_));
  return views;
}

void Feed::fill(std::span<std::byte* const> outs) {
  const Manifest tensors = bucket();
  if (outs.size() != tensors.size()) throw Error("these tensors are not a whole bucket");
  std::vector<TensorView> views(outs.size());
  for (size_t i = 0; i < outs.size(); ++i) views[i] = view_at(outs[i], tensors[i], device_);
  gather(true, [&] { return views; });
}

std::vector<TensorView> Feed::next() {
  const std::vector<TensorView> views = own_room();
  gather(true, [&] { return views; });
  return views;
}

bool Feed::gather(bool reads, const std::function<std::vector<TensorView>()>& room) {
  const size_t before = done_;
  const size_t start = first();
  std::vector<TensorView> views;
  attempt(failure_, [&] {
    std::array<int64_t, 1> readers{reads ? 1 : 0};
    crew_.sum(readers);
    if (readers[0] == 0) return;
    crew_.agree([&] { views = room(); });
    std::vector<std::byte*> outs(views.size());
    std::ranges::transform(views, outs.begin(), &TensorView::data);
    tensors_.fill(start, outs, stream_, deadline_);
    ++done_;
  });
  if (failure_) std::rethrow_exception(failure_);
  if (reads) verify(views, start);
  return done_ != before;
}

void Feed::verify(const std::vector<TensorView>& views, size_t first) {
  std::vector<DigestSum> sums;
  if (device_.is_gpu()) {
    gpu::Stream stream(device_.index, stream_);
    Tally* tallies = tallies_.clear(stream, views.size());
    cuda::Batches batches;
    for (const TensorView& view : views)
      batches.copy({view.data, view.dtype, nullptr, view.dtype, 0, view.count()}, tallies++);
    stream.launch(batches);
    const std::span<const Tally> found = tallies_.fetch(stream);
    stream.drain(deadline_);
    for (const Tally& tally : found) sums.push_back(tally.sum);
  } else {
    sums = sum_tensors(views);
  }
  for (size_t i = 0; i < views.size(); ++i) {
    const TensorInfo& info = manifest()[first + i];
    if (info.digest(sums[i]) == digests()[first + i]) continue;
    throw Error(cat(info.name(), " does not match its digest. It has changed during the call, or ",
                    "differs between ranks that each hold it whole"));
  }
}

void Feed::finish() {
  if (failure_) std::rethrow_exception(failure_);
  while (done_ < ends_.size() && gather(false, [&] { return own_room(); })) {
  }
}

}  // namespace weightsync::trainer_side
