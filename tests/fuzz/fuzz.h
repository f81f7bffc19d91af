// The interface of the fuzz targets. A target may throw Error, and nothing else. `./run sanitize
// fuzz` runs them under libFuzzer.
#pragma once

#include <string_view>

#include "sync/base/error.h"

namespace weightsync {

void fuzz(std::string_view input);

inline void may_refuse(const auto& step) {
  try {
    step();
  } catch (const Error&) {
    return;
  }
}

}  // namespace weightsync
