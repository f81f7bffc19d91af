#include "trainer_side/full_tensors.h"

#include "sync/plan.h"

namespace weightsync::trainer_side {

FullTensors::FullTensors(Group& group, const Describe& describe, std::optional<DType> dtype)
    : group_(group),
      roll_(call_roll(group, {.call = Intent::kFullTensors}, describe, {})),
      deal_(roll_.model, roll_.positions, Deal::kCapturedByAll),
      manifest_(choose_encodings(roll_.model.manifest(), {}, dtype)),
      capturer_(group),
      gpu_capturer_(group, group) {}

void FullTensors::fill(size_t first, std::span<std::byte* const> outs, gpu::Handle stream,
                       Deadline deadline) {
  std::vector<Target> targets;
  Exchange::Parts parts(group_.size());
  for (size_t i = first; i < first + outs.size(); ++i) {
    const DType dtype = manifest_.at(i).dtype;
    for (int rank = 0; rank < group_.size(); ++rank) {
      const Range piece = deal_.piece(i, rank);
      std::byte* out = outs[i - first] + piece.first * size_of(dtype);
      if (rank == group_.rank()) targets.push_back({i, out, dtype});
      if (!deal_.captured_by_all(i)) parts[rank].emplace_back(out, piece.count * size_of(dtype));
    }
  }
  if (roll_.model.device.is_gpu()) {
    gpu::Stream queue(roll_.model.device.index, stream);
    const auto captured =
        gpu_capturer_.capture(roll_.model, deal_, targets, queue, tallies_).failure;
    const auto exchanged = gpu_capturer_.exchange().complete(parts, queue);
    return group_.agree([&] {
      if (captured || exchanged) std::rethrow_exception(captured ? captured : exchanged);
      queue.drain(deadline);
    });
  }
  const Capturer::Result result = capturer_.capture(roll_.model, deal_, targets);
  group_.agree([&] {
    if (result.failure) std::rethrow_exception(result.failure);
  });
  capturer_.exchange().complete(parts);
}

}  // namespace weightsync::trainer_side
