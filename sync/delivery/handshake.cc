#include "sync/delivery/handshake.h"

#include "sync/base/interrupt.h"
#include "sync/protocol/messages.h"

namespace weightsync {
namespace {

// Collective. One rank makes the control call, and all ranks get the answer.
Json call(Group& group, const EngineHandle& engine, const std::string& name, const Json& body,
          Deadline deadline) {
  return group.broadcast_result(
      [&] { return engine.control ? engine.control(name, body, deadline) : Json(); });
}

// Collective. The ranks join the transport while the engine joins it inside the `attach` call.
void attach(Group& group, const EngineHandle& engine, SenderSession& connection,
            Deadline deadline) {
  auto joining = spawn([&] { connection.senders.join(deadline); });
  const Json body{{"session", connection.session}, {"timeout", callee_timeout(deadline)}};
  std::optional<Error> refusal;
  try {
    refusal = failure_of([&] { call(group, engine, "attach", body, deadline); });
  } catch (const GroupError&) {
    connection.senders.abort();
    throw;
  }
  if (refusal) connection.senders.abort();
  group.run_on_all([&] {
    try {
      join(joining);
      joining.get();
    } catch (const gpu::Failure&) {
      throw;  // the engine only saw this rank disconnect, and does not know why
    } catch (const Error&) {
      if (!refusal) throw;
    }
  });
  if (refusal) throw Error(*refusal);
}

}  // namespace

PlannedEngine engine_in(const Json& slots, const std::string& name) {
  try {
    PlannedEngine engine{.name = name, .tensors = slots.at("slots"), .hash = slots.at("hash")};
    check_names(engine.tensors);
    engine.layout = layout_from(slots.at("workers"), engine.tensors);
    engine.conversions = conversions_from(slots.at("conversions"));
    engine.config = config_from(slots.at("config"));
    if (slots.at("has_loader").get<bool>()) engine.declared = engine.tensors.size();
    return engine;
  } catch (const Json::exception& error) {
    throw Error(Error::kEngine, cat("its list of slots is malformed: ", error.what()));
  }
}

SenderSession handshake(Group& group, const EngineHandle& engine, const PlannedEngine& planned,
                        const Credentials& credentials, const std::vector<Transport>& transports,
                        Device device, Deadline deadline) {
  std::vector<size_t> kept;
  for (size_t i = 0; i < planned.plan.kept.size(); ++i) {
    if (planned.plan.kept[i]) kept.push_back(i);
  }
  const Manifest offered(planned.tensors.begin() + static_cast<ptrdiff_t>(planned.declared.value_or(
                                                       planned.tensors.size())),
                         planned.tensors.end());
  OpenRequest request{credentials, planned.hash, group.size(), planned.plan.leaders, kept, offered};
  std::string refusals;
  std::vector<std::string> notes;
  for (const Transport& transport : transports) {
    request.transport = transport.name;
    Json body = request;
    body.update({{"protocol", kProtocolVersion}, {"timeout", callee_timeout(deadline)}});
    const Json answer = call(group, engine, "open", body, deadline);
    // A transport that hangs must leave time for the next one.
    const Deadline by =
        &transport == &transports.back() ? deadline : after(seconds_until(deadline) / 2);
    SenderSession connection{.transport = transport, .notes = notes};
    const auto refusal = failure_of([&] {
      group.run_on_all([&] {
        const OpenAnswer opened = answer;
        if (!opened.refusal.empty()) throw Error(opened.refusal);
        connection.session = opened.session;
        connection.swaps_in_place = opened.swaps_in_place;
        const Endpoint rank{.host = engine.host,
                            .key = connection.session,
                            .device = device,
                            .rank = group.rank(),
                            .senders = group.size(),
                            .is_sparse = planned.layout.size() > 1 ||
                                         planned.layout[0].size() > planned.tensors.size(),
                            .is_given_as_object = !engine.has_url,
                            .is_named = transports.size() == 1};
        for (size_t worker = 0; worker < planned.layout.size(); ++worker)
          connection.senders.add(transport.dial(rank, opened.addresses.at(worker), by));
      });
      attach(group, engine, connection, by);
    });
    if (!refusal) return connection;
    if (refusal->kind() == Error::kFenced) throw Error(*refusal);
    refusals += cat(refusals.empty() ? "" : "; ", transport.name, ": ", refusal->what());
    notes.push_back(cat(transport.name, " was passed over: ", refusal->what()));
  }
  throw Error(cat("no transport reaches it (", refusals, ")"));
}

}  // namespace weightsync
