#include "sync/protocol/credentials.h"

namespace weightsync {

NLOHMANN_JSON_SERIALIZE_ENUM(SessionKind, {{SessionKind::kTrainer, "trainer"},
                                           {SessionKind::kPush, "push"},
                                           {SessionKind::kCatchUp, "catch_up"}})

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
          {"kind", credentials.kind},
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
                 .kind = json.at("kind"),
                 .force = json.at("force"),
                 .rollback = json.at("rollback"),
                 .order = json.at("order").get<std::optional<VersionOrder>>(),
                 .sender = json.at("sender"),
                 .watches = json.at("watches")};
  if (credentials.catches_up() && !credentials.order)
    throw Error("a catch-up must give its version's place in the order");
}

}  // namespace weightsync
