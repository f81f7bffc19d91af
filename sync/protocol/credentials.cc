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

void to_json(Json& json, const Credentials& credentials) {
  json = {{"incarnation", credentials.incarnation},
          {"started", credentials.started},
          {"run_id", credentials.run_id},
          {"kind", kSessionKinds.at(static_cast<size_t>(credentials.kind))},
          {"force", credentials.force},
          {"rollback", credentials.rollback},
          {"order", credentials.order},
          {"sender", credentials.sender},
          {"watches", credentials.watches}};
}

void from_json(const Json& json, Credentials& credentials) {
  credentials = {.incarnation = json.at("incarnation"),
                 .started = json.at("started"),
                 .run_id = json.at("run_id"),
                 .kind = enum_named<SessionKind>(kSessionKinds, json.at("kind").get<std::string>(),
                                                 "the kind of session"),
                 .force = json.at("force"),
                 .rollback = json.at("rollback"),
                 .order = json.at("order").get<std::optional<VersionOrder>>(),
                 .sender = json.at("sender"),
                 .watches = json.at("watches")};
  if (credentials.catches_up() && !credentials.order)
    throw Error("a catch-up must give its version's place in the order");
}

}  // namespace weightsync
