#include "sync/protocol/credentials.h"

namespace weightsync {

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
          {"push", credentials.is_push},
          {"force", credentials.force},
          {"catch_up", credentials.catches_up},
          {"rollback", credentials.rollback},
          {"sender", credentials.sender},
          {"watches", credentials.watches}};
  if (credentials.order) json["order"] = *credentials.order;
}

void from_json(const Json& json, Credentials& credentials) {
  credentials = {.incarnation = json.at("incarnation"),
                 .started = json.value("started", kNeverStarted),
                 .run_id = json.value("run_id", ""),
                 .is_push = json.value("push", false),
                 .force = json.value("force", false),
                 .catches_up = json.value("catch_up", false),
                 .rollback = json.value("rollback", ""),
                 .sender = json.value("sender", ""),
                 .watches = json.value("watches", false)};
  if (credentials.catches_up || json.contains("order"))
    credentials.order = json.at("order").get<VersionOrder>();
}

}  // namespace weightsync
