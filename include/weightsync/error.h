// The exception type of weightsync's C++ API.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#define WEIGHTSYNC_API __attribute__((visibility("default")))

namespace weightsync {

/// Every failure that weightsync reports. docs/api.md says what each kind means.
class WEIGHTSYNC_API Error : public std::runtime_error {
 public:
  enum Kind : uint8_t { kOther, kMismatch, kNonFinite, kEngine, kFenced, kCheckpoint, kStore };

  explicit Error(const std::string& message) : Error(kOther, message) {}
  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace weightsync
