#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "sync/base/error.h"

namespace weightsync {

/// Whether `step` throws an Error with `text` in its message.
inline testing::AssertionResult fails_with(std::string_view text,
                                           const std::function<void()>& step) {
  try {
    step();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(text) != std::string_view::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "it threw: " << error.what();
  }
  return testing::AssertionFailure() << "it did not throw";
}

}  // namespace weightsync
