#include "server_side/coordinator/engine_layout.h"

namespace weightsync::server_side {

EngineLayout::EngineLayout(Manifest manifest, Layout slices)
    : tensors(std::move(manifest)),
      layout(std::move(slices)),
      slice_sums_(layout),
      bytes_(tensors.size()),
      is_sliced_(tensors.size()) {
  for (const std::vector<Slice>& slots : layout) {
    for (const auto& [tensor, region] : slots) {
      bytes_[tensor] += element_count(region.extents) * size_of(tensors[tensor].dtype);
      if (region.extents != tensors[tensor].shape) is_sliced_[tensor] = true;
    }
  }
}

int64_t EngineLayout::full_version_bytes(const Digests& arriving) const {
  int64_t bytes = 0;
  for (size_t i = 0; i < tensors.size(); ++i) bytes += arriving[i].empty() ? 0 : bytes_[i];
  return bytes;
}

Digests EngineLayout::digests_for(size_t worker, const Digests& digests) const {
  Digests own;
  own.reserve(layout[worker].size());
  for (const Slice& slice : layout[worker])
    own.push_back(is_sliced_[slice.tensor] ? Digest() : digests[slice.tensor]);
  return own;
}

std::vector<DigestSum> EngineLayout::totals_of(std::vector<SlotSums> answers) const {
  std::vector<std::vector<DigestSum>> sums;
  sums.reserve(answers.size());
  for (SlotSums& answer : answers) sums.push_back(std::move(answer).value());
  return slice_sums_.combine(tensors.size(), sums);
}

Digests EngineLayout::digests_in(std::vector<ServedSums> answers) const {
  std::vector<SlotSums> sums;
  sums.reserve(answers.size());
  for (ServedSums& answer : answers) sums.emplace_back(std::move(answer.sums));
  Digests digests = digests_from(tensors, totals_of(std::move(sums)));
  for (size_t worker = 0; worker < answers.size(); ++worker) {
    for (const size_t slot : answers[worker].repacked) digests[layout[worker].at(slot).tensor] = {};
  }
  return digests;
}

std::vector<size_t> EngineLayout::mismatched(std::vector<SlotSums> answers, const Digests& digests,
                                             bool only_sliced) const {
  const bool has_sums = std::ranges::all_of(answers, &SlotSums::has_value);
  const std::vector<DigestSum> totals =
      has_sums ? totals_of(std::move(answers)) : std::vector<DigestSum>();
  std::vector<size_t> wrong;
  for (size_t i = 0; i < digests.size(); ++i) {
    if (digests[i].empty() || (has_sums && only_sliced && !is_sliced_[i])) continue;
    if (!has_sums || tensors[i].digest(totals[i]) != digests[i]) wrong.push_back(i);
  }
  return wrong;
}

std::string EngineLayout::digest_of(const Digests& digests) const {
  return version_digest(names_.get([&] { return sorted_names(tensors); }), digests);
}

}  // namespace weightsync::server_side
