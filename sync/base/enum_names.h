// Parses the names by which users and other processes give an enum's values.
#pragma once

#include <algorithm>
#include <span>

#include "sync/base/error.h"

namespace weightsync {

/// `names` lists the names in the order of the enum. `what` names the option in the error.
template <typename Enum>
Enum enum_named(std::span<const std::string_view> names, std::string_view name,
                std::string_view what) {
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  std::string choices;
  for (const std::string_view& each : names)
    choices += cat(choices.empty() ? "" : &each == &names.back() ? " or " : ", ", each);
  throw Error(cat(what, " must be ", choices, ", not '", name, "'"));
}

}  // namespace weightsync
