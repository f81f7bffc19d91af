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
    } catch (const gpu::Failure&) {
      throw;  // the engine only saw this rank disconnect, and does not know why
    } catch (const Error&) {
      if (!refusal) throw;
    }
  });
  if (refusal) throw Error(*refusal);
}

// Numbers the rank among those that reach the worker in the same way.
void place_among_senders(const Pairs& pairs, size_t worker, Endpoint& rank) {
  const int own = rank.trainer_rank;
  const auto all = static_cast<int>(pairs.ranks.size());
  rank.is_near = pairs.is_near(own, worker);
  const auto alike_below = [&](int end) {
    return rank.is_near ? pairs.near_below(end, worker) : end - pairs.near_below(end, worker);
  };
  rank.rank = alike_below(own);
  rank.senders = alike_below(all);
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

SenderSession handshake(Group& group, const EngineHandle& engine, const PlannedEngine& planned,
                        const Credentials& credentials, const std::vector<Transport>& transports,
                        const Pairs& pairs, Device device, Deadline deadline) {
  std::vector<size_t> kept;
  for (size_t i = 0; i < planned.match.kept.size(); ++i) {
    if (planned.match.kept[i]) kept.push_back(i);
  }
  const Manifest offered(planned.tensors.begin() + static_cast<ptrdiff_t>(planned.declared.value_or(
                                                       planned.tensors.size())),
                         planned.tensors.end());
  OpenRequest request{credentials,           planned.hash, group.size(),
                      planned.match.leaders, kept,         offered};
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
        .transport = transport, .full_bytes = payload_of(planned), .notes = notes};
    const auto refusal = failure_of([&] {
      group.run_on_all([&] {
        if (!opened.refusal.empty()) throw Error(opened.refusal);
        connection.session = {opened.session, credentials.incarnation};
        connection.swaps_in_place = opened.swaps_in_place;
        Endpoint rank{.host = engine.host,
                      .key = opened.session,
                      .device = device,
                      .rank = group.rank(),
                      .senders = group.size(),
                      .is_sparse = planned.layout.size() > 1 ||
                                   planned.layout[0].size() > planned.tensors.size(),
                      .is_given_as_object = !engine.has_url,
                      .is_named = transports.size() == 1};
        for (size_t worker = 0; worker < planned.layout.size(); ++worker) {
          const auto& [host, address] = opened.addresses.at(worker);
          rank.worker_host = host;
          if (transport.is_mixed()) place_among_senders(pairs, worker, rank);
          try {
            connection.senders.add(transport.dial(rank, address, by));
          } catch (const Error& error) {
            if (host.empty()) throw;
            throw restated(error, cat("rank ", group.rank(), " cannot reach worker ", worker,
                                      " at ", host, ": "));
          }
        }
        if (!transport.sends_by_kernel)
          connection.senders.share_threads(group.rank(), group.size());
      });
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
    notes.push_back(cat(transport.name, " was passed over: ", refusal->what()));
  }
  throw Error(cat("no transport reaches it (", refusals, ")"));
}

}  // namespace weightsync
