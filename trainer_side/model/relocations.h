// Works out how a model's tensors have moved in memory. Pure functions.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace weightsync::trainer_side {

/// The bytes from a tensor's first element to its last. It is empty if the tensor has no memory.
struct AddressRange {
  intptr_t begin = 0;
  intptr_t end = 0;

  bool operator==(const AddressRange&) const = default;
};

/// Says that whatever lay in the range now lies `distance` bytes further on.
struct Relocation : AddressRange {
  intptr_t distance = 0;
};

/// Returns sorted, disjoint relocations that turn each range of `before` into the same entry of
/// `now`. Returns nothing if the tensors share memory in another way than before, as when they
/// have been tied or untied.
std::optional<std::vector<Relocation>> relocations_between(std::span<const AddressRange> before,
                                                           std::span<const AddressRange> now);

/// Returns the address after the relocations.
intptr_t relocated(intptr_t address, std::span<const Relocation> relocations);

/// Whether each of `parts` lies within the memory of `ranges`, so that it moves with them.
bool are_within(std::span<const AddressRange> parts, std::span<const AddressRange> ranges);

}  // namespace weightsync::trainer_side
