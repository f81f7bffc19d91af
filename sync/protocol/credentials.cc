#include "sync/protocol/credentials.h"

#include <algorithm>
#include <array>

namespace weightsync {
namespace {

// In the order of the enum.
constexpr std::array<std::string_view, 3> kSessionKinds{"trainer", "push", "catch_up"};

SessionKind session_kind_named(const std::string& name) {
  const auto* found = std::ranges::find(kSessionKinds, name);
  if (found == kSessionKinds.end()) throw Error(cat("there is no kind of session '", name, "'"));
  return static_cast<SessionKind>(found - kSessionKinds.begin());
}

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
                 .kind = session_kind_named(json.at("kind")),
                 .force = json.at("force"),
                 .rollback = json.at("rollback"),
                 .order = json.at("order").get<std::optional<VersionOrder>>(),
                 .sender = json.at("sender"),
                 .watches = json.at("watches")};
  if (credentials.catches_up() && !credentials.order)
    throw Error("a catch-up must give its version's place in the order");
}

}  // namespace weightsync
