#include "trainer_side/model/relocations.h"

#include <algorithm>

namespace weightsync::trainer_side {
namespace {

// Sorts the relocations, and joins those that overlap. Fails if these have different distances.
std::optional<std::vector<Relocation>> joined_where_overlapping(std::vector<Relocation> all) {
  std::erase_if(all, [](const Relocation& each) { return each.begin == each.end; });
  std::ranges::sort(all, {}, &Relocation::begin);
  std::vector<Relocation> joined;
  for (const Relocation& each : all) {
    if (joined.empty() || joined.back().end <= each.begin) {
      joined.push_back(each);
    } else if (joined.back().distance == each.distance) {
      joined.back().end = std::max(joined.back().end, each.end);
    } else {
      return std::nullopt;
    }
  }
  return joined;
}

const Relocation* relocation_at(intptr_t address, std::span<const Relocation> relocations) {
  const auto found = std::ranges::upper_bound(relocations, address, {}, &Relocation::end);
  return found != relocations.end() && found->begin <= address ? &*found : nullptr;
}

}  // namespace

std::optional<std::vector<Relocation>> relocations_between(std::span<const AddressRange> before,
                                                           std::span<const AddressRange> now) {
  if (std::ranges::equal(before, now)) return std::vector<Relocation>();
  if (before.size() != now.size()) return std::nullopt;
  std::vector<Relocation> forwards;
  std::vector<Relocation> backwards;
  for (size_t i = 0; i < before.size(); ++i) {
    if (before[i].end - before[i].begin != now[i].end - now[i].begin) return std::nullopt;
    forwards.push_back({before[i], now[i].begin - before[i].begin});
    backwards.push_back({now[i], before[i].begin - now[i].begin});
  }
  if (!joined_where_overlapping(std::move(backwards))) return std::nullopt;
  return joined_where_overlapping(std::move(forwards));
}

intptr_t relocated(intptr_t address, std::span<const Relocation> relocations) {
  const Relocation* found = relocation_at(address, relocations);
  return found != nullptr ? address + found->distance : address;
}

bool are_within(std::span<const AddressRange> parts, std::span<const AddressRange> ranges) {
  std::vector<Relocation> unmoved;
  for (const AddressRange& range : ranges) unmoved.push_back({range});
  const std::vector<Relocation> memory = joined_where_overlapping(std::move(unmoved)).value();
  return std::ranges::all_of(parts, [&](const AddressRange& part) {
    const Relocation* found = relocation_at(part.begin, memory);
    return part.begin == part.end || (found != nullptr && part.end <= found->end);
  });
}

}  // namespace weightsync::trainer_side
