#include "cli/stored_form.h"

namespace weightsync::cli {
namespace {

using Part = std::pair<const TensorView*, const Move*>;

Digest digest_of_parts(const TensorInfo& info, const std::vector<Part>& parts) {
  const int64_t size = size_of(info.dtype);
  std::vector<std::byte> stored(info.bytes());
  std::vector<std::byte> packed;
  for (const auto& [whole, move] : parts) {
    if (whole->dtype != info.dtype || move->shape != info.shape) return {};
    TensorView from = *whole;
    for (size_t d = 0; d < from.shape.size(); ++d)
      from.data += move->box.offsets[d] * from.strides[d] * size;
    from.shape = move->box.extents;
    const TensorView to{stored.data() + move->origin * size, info.dtype, from.shape, move->strides};
    packed.resize(from.count() * size);
    from.read(0, from.count(), packed.data());
    to.write(0, from.count(), packed.data());
  }
  return digests_of({info}, {TensorView::contiguous(stored.data(), info.dtype, info.shape)})[0];
}

}  // namespace

void to_stored_form(Weights& folder, const Conversions& conversions) {
  const Manifest tensors = std::exchange(folder.tensors, {});
  const Digests digests = std::exchange(folder.digests, {});
  const std::vector<TensorView> views = std::exchange(folder.views, {});
  std::map<std::string, std::vector<Part>> parts;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto rearranged = conversions.rearranged.find(tensors[i].name());
    if (rearranged != conversions.rearranged.end() &&
        rearranged->second.shape == tensors[i].shape) {
      for (const Move& move : rearranged->second.moves)
        parts[move.name].emplace_back(&views[i], &move);
      continue;
    }
    for (std::string& name : folder.tensors.emplace_back(tensors[i]).names) {
      if (conversions.renamed.contains(name)) name = conversions.renamed.at(name);
    }
    folder.digests.push_back(digests[i]);
    folder.views.push_back(views[i]);
  }
  for (const auto& [name, own] : parts) {
    const TensorInfo& info = folder.tensors.emplace_back(
        TensorInfo{{name}, own[0].second->shape, own[0].first->dtype, Role::kUnknown});
    folder.digests.push_back(digest_of_parts(info, own));
    folder.views.push_back(TensorView::contiguous(nullptr, info.dtype, info.shape));
  }
}

}  // namespace weightsync::cli
