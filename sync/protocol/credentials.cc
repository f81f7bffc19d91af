#include "sync/protocol/credentials.h"

#include <algorithm>
#include <array>

#include "sync/base/enum_names.h"

namespace weightsync {
namespace {

// In the order of the enum.
constexpr std::array<std::string_view, 3> kSessionKinds{"trainer", "push", "catch_up"};

}  // namespace

Credentials Credentials::translated(double offset) const {
  Credentials moved = *this;
  moved.started += offset;
  if (order) moved.order = order->translated(offset);
  return moved;
}

void to_json(Json& json, SessionKind kind) {
  json = kSessionKinds.at(static_cast<size_t>(kind));
}

void from_json(const Json& json, SessionKind& kind) {
  kind = enum_named<SessionKind>(kSessionKinds, json.get<std::string>(), "the kind of session");
}

}  // namespace weightsync
