#pragma once

#include <string>
#include <vector>

namespace weightsync {

/// Removes wrappers' segments from the keys of a state dict, for when the wrappers themselves
/// cannot be walked. Only whole segments go, and `module` only where it leads every key.
/// The result is empty for a tensor that `modules_to_save` has replaced. LoRA factors are refused,
/// as keys do not tell their scale, with `remedy` as the advice.
std::vector<std::string> clean_names(const std::vector<std::string>& keys,
                                     std::string_view remedy = "Pass the PEFT model itself.");

}  // namespace weightsync
