#include "server_side/coordinator/rendezvous.h"

#include <thread>

#include "kernels/digest.h"
#include "sync/base/interrupt.h"
#include "sync/net/listener.h"
#include "sync/net/socket_json.h"
#include "sync/protocol/version.h"

namespace weightsync::server_side {
namespace {

constexpr const char* kGreeting = "weightsync worker";
constexpr const char* kHint =
    ". All must be on one host, run as one user, and have one name or listen address";

std::string socket_name(const Workers& workers) {
  return "weightsync-workers-" + Hasher().add(workers.name).hex();
}

Json result_or_error(const std::function<Json()>& step, const std::string& context) {
  try {
    return step();
  } catch (const std::exception& error) {
    return error_json(restated(error, context));
  }
}

Socket dial_coordinator(const Workers& workers) {
  const Deadline deadline = after(workers.timeout);
  while (true) {
    try {
      Socket socket = Socket::dial_local(socket_name(workers), kGreeting, deadline);
      if (socket.leads_to_same_user()) return socket;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): worker 0 is not listening yet
    }
    if (Clock::now() >= deadline) {
      throw Error(cat("worker 0 of '", workers.name, "' did not come within ", workers.timeout,
                      " s", kHint));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    check_interrupt();
  }
}

Json meet_as_worker(const Workers& workers, const Json& mine) {
  Socket socket = dial_coordinator(workers);
  const Deadline deadline = after(workers.timeout + kGraceSeconds);
  try {
    send_json(socket, {{"rank", workers.rank}, {"count", workers.count}, {"says", mine}}, deadline);
    return receive_json(socket, "a worker's message", deadline);
  } catch (const Error& error) {
    throw restated(error, "worker 0 did not answer: ");
  }
}

// On worker 0: returns every worker's message, by rank. Even on failure, `peers` holds the sockets
// of the workers that are waiting for an answer.
std::vector<Json> gather(const Workers& workers, const Json& mine, std::vector<Socket>& peers) {
  std::optional<KeyedAcceptor> acceptor;
  try {
    acceptor.emplace(Listener::local(socket_name(workers)), kGreeting);
  } catch (const Error& error) {
    throw restated(error, cat("is there another worker 0 of '", workers.name, "'? It "));
  }
  Deadline deadline = after(workers.timeout);
  std::optional<Error> fault;  // thrown late, so that workers which are a moment behind get it too
  std::vector<Json> all(workers.count);
  all[0] = mine;
  while (std::ssize(peers) < workers.count - 1) {
    try {
      peers.push_back(acceptor->accept(deadline));
    } catch (const Error&) {
      if (fault) break;
      throw Error(cat("worker ", std::ranges::find_if(all, &Json::is_null) - all.begin(), " of '",
                      workers.name, "' did not come within ", workers.timeout, " s", kHint));
    }
    if (!peers.back().leads_to_same_user()) {
      peers.pop_back();
      continue;
    }
    Json message = receive_json(peers.back(), "a worker's list of slots", deadline);
    const int rank = message.at("rank");
    if (fault) continue;
    if (message.at("count") != workers.count) {
      fault.emplace(cat("worker ", rank, " counts ", message["count"], " workers, and worker 0 ",
                        workers.count));
    } else if (!std::exchange(all.at(rank), std::move(message.at("says"))).is_null()) {
      fault.emplace(cat("two workers have the rank ", rank));
    }
    if (fault) deadline = std::min(deadline, after(kGraceSeconds));
  }
  if (fault) throw Error(*fault);
  return all;
}

Json meet_as_coordinator(const Workers& workers, const Json& mine,
                         const std::function<Json(const std::vector<Json>&)>& decide) {
  std::vector<Socket> peers;
  Json outcome = result_or_error(
      [&] {
        const std::vector<Json> all = gather(workers, mine, peers);
        const auto failed = std::ranges::find_if(all, is_error);
        return failed != all.end() ? *failed : decide(all);
      },
      "");
  // A failed send is ignored: a worker that has died shows up in the engine's status.
  for (Socket& socket : peers) {
    result_or_error([&] { return send_json(socket, outcome, after(kGraceSeconds)), Json(); }, "");
  }
  return outcome;
}

}  // namespace

Json rendezvous(const Workers& workers, const std::function<Json()>& introduce,
                const std::function<Json(const std::vector<Json>&)>& decide) {
  if (workers.count == 1) return decide(std::vector<Json>(1, introduce()));
  const Json mine = result_or_error(introduce, cat("worker ", workers.rank, ": "));
  Json outcome = result_or_error(
      [&] {
        return workers.rank == 0 ? meet_as_coordinator(workers, mine, decide)
                                 : meet_as_worker(workers, mine);
      },
      "");
  if (is_error(outcome)) throw error_in(is_error(mine) ? mine : outcome);
  return outcome;
}

}  // namespace weightsync::server_side
