#pragma once

#include <cstdlib>
#include <string>

namespace weightsync {

/// Returns the environment variable, or `otherwise` if it is unset or empty.
inline std::string environment_variable(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): weightsync sets none
  return value == nullptr || *value == 0 ? otherwise : value;
}

}  // namespace weightsync
