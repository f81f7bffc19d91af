#include "sync/delivery/handshake.h"

#include "sync/base/interrupt.h"
#include "sync/protocol/messages.h"

namespace weightsync {
namespace {

// Collective. One rank makes the control call, and all ranks get the answer.
template <typename Request, typename Answer>
Answer call(Group& group, const EngineHandle& engine, Call<Request, Answer> call,
            const Request& request, Deadline deadline) {
  return message_in<Answer>(group.broadcast_result([&] {
    return engine.control ? body_of(ask(engine.control, call, request, deadline)) : Json();
  }));
}

// Collective. The ranks join the transport while the engine joins it inside the `attach` call.
void attach(Group& group, const EngineHandle& engine, SenderSession& connection,
            Deadline deadline) {
  auto joining = spawn([&] { connection.senders.join(deadline); });
  std::optional<Error> refusal;
  try {
    refusal =
        failure_of([&] { call(group, engine, calls::kAttach, connection.session, deadline); });
  } catch (const GroupError&) {
    connection.senders.abort();
    throw;
  }
  if (refusal) connection.senders.abort();
  group.run_on_all([&] {
    try {
      join(joining);
      joining.get();
    } catch (const DeviceFailure&) {
      throw;  // the engine only saw this rank disconnect, and does not know why
    } catch (const Error&) {
      if (!refusal) throw;
    }
  });
  if (refusal) throw Error(*refusal);
}

// Collective. Returns the result of Transport::plan, or null if the transport has none.
Json plan_links(Group& group, const Transport& transport, const Endpoint& rank, const Pairs& pairs,
                const OpenAnswer& opened) {
  if (transport.plan == nullptr) return nullptr;
  const bool takes_part = !transport.is_mixed() || pairs.has_far_worker(rank.rank);
  const std::vector<Json> ranks =
      group.all_gather_json([&] { return takes_part ? transport.describe(rank) : Json(); });
  return group.broadcast_result([&] {
    if (group.rank() != 0) return Json();
    std::vector<Json> workers;
    workers.reserve(opened.addresses.size());
    for (const DataAddress& worker : opened.addresses) workers.push_back(worker.description);
    return transport.plan(ranks, workers);
  });
}

void dial_workers(const Transport& transport, Endpoint rank, const Pairs& pairs,
                  const OpenAnswer& opened, WorkerSenders& senders, Deadline deadline) {
  for (rank.worker = 0; rank.worker < pairs.workers.size(); ++rank.worker) {
    const DataAddress& worker = opened.addresses.at(rank.worker);
    rank.worker_host = worker.host;
    rank.is_near = pairs.is_near(rank.rank, rank.worker);
    try {
      senders.add(transport.dial(rank, worker.address, deadline));
    } catch (const Error& error) {
      if (worker.host.empty()) throw;
      throw restated(error, cat("rank ", rank.rank, " cannot reach worker ", rank.worker, " at ",
                                worker.host, ": "));
    }
  }
  senders.share_threads(transport, rank.rank, static_cast<int>(pairs.ranks.size()));
}

std::string hash_of(const PlannedEngine& planned, const OpenRequest& request) {
  Hasher hasher;
  hasher.add(planned.hash).add(manifest_hash(request.offered));
  for (const auto* indices : {&planned.match.sources, &request.leaders, &request.kept}) {
    hasher.add(indices->size());
    for (const size_t index : *indices) hasher.add(index);
  }
  return hasher.hex();
}

}  // namespace

PlannedEngine engine_in(SlotsAnswer& slots, const std::string& name) {
  const size_t declared = slots.tensors.size();
  return {.name = name,
          .tensors = std::move(slots.tensors),
          .layout = std::move(slots.layout),
          .hash = slots.hash,
          .conversions = slots.rules.conversions,
          .declared = slots.has_loader ? std::optional(declared) : std::nullopt,
          .config = config_from(slots.config)};
}

OpenRequest open_request_for(const PlannedEngine& planned, const Credentials& credentials,
                             int senders) {
  std::vector<size_t> kept;
  for (size_t i = 0; i < planned.match.kept.size(); ++i) {
    if (planned.match.kept[i]) kept.push_back(i);
  }
  const Manifest offered(planned.tensors.begin() + static_cast<ptrdiff_t>(planned.declared.value_or(
                                                       planned.tensors.size())),
                         planned.tensors.end());
  return {credentials, planned.hash, senders, planned.match.leaders, kept, offered};
}

SenderSession handshake(Group& group, const EngineHandle& engine, const PlannedEngine& planned,
                        const Credentials& credentials, const std::vector<Transport>& transports,
                        const Pairs& pairs, Device device, Deadline deadline) {
  OpenRequest request = open_request_for(planned, credentials, group.size());
  if (!engine.has_url) request.own_host = engine.host;
  // On several hosts, a snapshot may also hold copies for another engine's workers.
  const bool may_have_copies =
      std::ranges::adjacent_find(pairs.ranks, std::not_equal_to()) != pairs.ranks.end();
  const std::string plan_hash = hash_of(planned, request);
  const int64_t full_bytes = payload_of(planned);
  std::string refusals;
  std::vector<std::string> notes;
  for (const Transport& transport : transports) {
    request.transport = transport.name;
    request.near_senders = transport.is_mixed() ? pairs.near_senders() : std::vector<int>();
    const OpenAnswer opened = call(group, engine, calls::kOpen, request, deadline);
    // A transport that hangs must leave time for the next one.
    const Deadline by =
        &transport == &transports.back() ? deadline : after(seconds_until(deadline) / 2);
    SenderSession connection{
        .transport = transport, .full_bytes = full_bytes, .notes = notes, .plan_hash = plan_hash};
    const auto refusal = failure_of([&] {
      if (!opened.refusal.empty()) throw Error(opened.refusal);
      connection.session = {opened.session, credentials.incarnation};
      connection.swaps_in_place = opened.swaps_in_place;
      Endpoint rank{.host = engine.host,
                    .key = opened.session,
                    .device = device,
                    .rank = group.rank(),
                    .is_sparse = may_have_copies || planned.layout.size() > 1 ||
                                 planned.layout[0].size() > planned.tensors.size(),
                    .is_given_as_object = !engine.has_url,
                    .is_named = transports.size() == 1};
      rank.shared =
          std::make_shared<EngineSenderState>(plan_links(group, transport, rank, pairs, opened));
      if (rank.shared->plan().contains("backend"))
        connection.backend = rank.shared->plan()["backend"];
      group.run_on_all(
          [&] { dial_workers(transport, rank, pairs, opened, connection.senders, by); });
      attach(group, engine, connection, by);
    });
    if (!refusal && transport.is_mixed()) {
      connection.notes.push_back(cat(pairs.near_count(), " of the ", pairs.count(),
                                     " pairs of a rank and a worker share a host, and use ",
                                     transport.near, ". The others use ", transport.far));
    }
    if (!refusal) return connection;
    if (refusal->kind() == Error::kFenced) throw Error(*refusal);
    refusals += cat(refusals.empty() ? "" : "; ", transport.name, ": ", refusal->what());
    // Between hosts, nobody expects a transport that works only within a host.
    if (transport.crosses_hosts || pairs.near_count() > 0)
      notes.push_back(cat(transport.name, " was passed over: ", refusal->what()));
  }
  const bool is_remote_object = !engine.has_url && !is_loopback(engine.host);
  throw Error(cat("no transport reaches it (", refusals, ")",
                  is_remote_object
                      ? ". The trainer's other hosts must reach it, so give the Receiver "
                        "listen=None with no data_port, or an address beyond loopback"
                      : ""));
}

}  // namespace weightsync
