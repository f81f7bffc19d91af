#include "server_side/coordinator/rendezvous.h"

#include <thread>

#include "kernels/digest.h"
#include "sync/base/interrupt.h"
#include "sync/base/sha256.h"
#include "sync/net/socket_json.h"
#include "sync/protocol/version.h"

namespace weightsync::server_side {
namespace {

constexpr const char* kGreeting = "weightsync worker";
constexpr double kSecondsToDial = 3;  // for each address that may lead nowhere

// A worker's first message. Its size is fixed, because it is read before the worker is admitted.
struct Hello {
  std::array<char, kKeyBytes> secret{};
  int32_t rank = 0;
  int32_t count = 0;
};

std::string socket_name(const std::string& name) {
  return "weightsync-workers-" + Hasher().add(name).hex();
}

Json result_or_error(const std::function<Json()>& step, const std::string& context) {
  try {
    return step();
  } catch (const std::exception& error) {
    return error_json(restated(error, context));
  }
}

void rethrow_as_worker(int rank, const std::exception_ptr& refusal) {
  try {
    if (refusal) std::rethrow_exception(refusal);
  } catch (const std::exception& error) {
    throw restated(error, cat("worker ", rank, ": "));
  }
}

bool is_beyond_loopback(const ListenPolicy* policy) {
  return policy != nullptr && !is_loopback(policy->numeric_host());
}

Error needs_open_address(const ListenPolicy* policy) {
  return Error(cat(
      "the workers are on several hosts, so listen must be an address that other hosts can reach, "
      "such as '0.0.0.0:8001'",
      policy != nullptr ? ", and not one that resolves to " + policy->numeric_host() : ""));
}

}  // namespace

Rendezvous::Rendezvous(Workers workers, Group* group, const ListenPolicy* policy,
                       std::exception_ptr refusal)
    : workers_(std::move(workers)), policy_(policy), refusal_(std::move(refusal)) {
  if (workers_.count == 1) return;
  if (group != nullptr) {
    connect_through(*group);
  } else {
    workers_.address.empty() ? connect_by_name() : connect_by_address();
  }
  workers_.rank == 0 ? admit_workers() : ask_for_admission();
}

void Rendezvous::listen(const std::function<std::shared_ptr<Listener>()>& open) {
  try {
    acceptor_.emplace(open(), kGreeting);
  } catch (const Error& error) {
    throw restated(error,
                   cat("is there another worker 0 of '", workers_.name, "'",
                       workers_.address.empty() ? "" : ", or is that not this host", "? It "));
  }
}

Socket Rendezvous::dial_tcp(const std::string& host, int port, Deadline deadline) const {
  std::optional<Socket> socket;
  try {
    socket = Socket::connect(host, cat(port), std::min(deadline, after(kSecondsToDial)));
  } catch (const Error& error) {
    check_interrupt();
    throw ConnectionRefused(restated(error, host + ": "));
  }
  try {
    if (policy_->certificate())
      socket->encrypt(*policy_->certificate(), std::min(deadline, after(2 * kGraceSeconds)));
    socket->send_key(kGreeting, deadline);
  } catch (const Error& error) {
    throw Error(cat("cannot encrypt the connection to worker 0 at ", host, " (", error.what(), ")",
                    hint()));
  }
  return std::move(*socket);
}

void Rendezvous::keep_dialling(const std::function<Socket(Deadline)>& dial) {
  for (const Deadline deadline = after(workers_.timeout);; check_interrupt()) {
    try {
      sockets_.emplace(0, dial(deadline));
      return;
    } catch (const ConnectionRefused& error) {
      if (Clock::now() < deadline) {
        std::this_thread::sleep_for(std::chrono::milliseconds(secret_.empty() ? 10 : 100));
        continue;
      }
      rethrow_as_worker(workers_.rank, refusal_);
      throw Error(cat("worker 0 of '", workers_.name, "' did not come within ", workers_.timeout,
                      " s", secret_.empty() ? "" : cat(" (", error.what(), ")"), hint()));
    }
  }
}

void Rendezvous::connect_by_name() {
  const std::string name = socket_name(workers_.name);
  if (workers_.rank == 0) return listen([&] { return Listener::local(name); });
  keep_dialling([&](Deadline deadline) {
    try {
      Socket socket = Socket::dial_local(name, kGreeting, deadline);
      if (!socket.leads_to_same_user()) throw Error("it runs as another user");
      return socket;
    } catch (const Error& error) {
      throw ConnectionRefused(error);
    }
  });
}

// The secret is derived from the token, so whoever may call the engine may also join it.
void Rendezvous::connect_by_address() {
  rethrow_as_worker(workers_.rank, refusal_);
  const Address address = Address::parse(workers_.address);
  if (address.port == 0 || is_wildcard(address.host))
    throw Error(
        "the workers' address needs a fixed port, and the name or address of worker 0's host");
  if (!is_beyond_loopback(policy_)) {
    if (address.host != "localhost" && !is_loopback(address.host))
      throw needs_open_address(policy_);
    return connect_by_name();
  }
  const std::string known = cat(kGreeting, "\n", policy_->token().header(), "\n",
                                workers_.name == workers_.address ? "" : workers_.name);
  secret_ = key_as_sent(sha256(std::as_bytes(std::span(known))));
  if (workers_.rank > 0)
    return keep_dialling([&](Deadline by) { return dial_tcp(address.host, address.port, by); });
  listen([&] {
    return Listener::tcp_for_known_key(policy_->host_to_bind(address.host, policy_->numeric_host()),
                                       address.port, policy_->certificate());
  });
}

// Worker 0 offers a local socket first. Only if some worker cannot reach that, it opens a port.
void Rendezvous::connect_through(Group& group) {
  const Deadline deadline = after(workers_.timeout);
  const bool is_first = workers_.rank == 0;
  const std::string name = group.broadcast_result([&]() -> Json {
    rethrow_as_worker(workers_.rank, refusal_);
    if (!is_first) return nullptr;
    listen([] { return Listener::local(); });
    return acceptor_->address();
  });
  const auto dial_locally = [&] {
    if (!is_first) sockets_.emplace(0, Socket::dial_local(name, kGreeting, deadline));
  };
  if (!failure_of([&] { group.run_on_all(dial_locally); })) return;

  sockets_.clear();
  const Json offer = group.broadcast_result([&]() -> Json {
    if (!is_beyond_loopback(policy_)) throw needs_open_address(policy_);
    if (!is_first) return nullptr;
    const std::string& host = policy_->numeric_host();
    listen([&] { return Listener::tcp(host, 0, policy_->certificate()); });
    return {{"hosts", is_wildcard(host) ? own_addresses() : std::vector{host}},
            {"port", std::stoi(acceptor_->address())},
            {"is_encrypted", policy_->certificate() != nullptr},
            {"secret", random_key()}};
  });
  secret_ = offer["secret"];
  group.run_on_all([&] {
    if (is_first) return;
    if (offer["is_encrypted"] != (policy_->certificate() != nullptr))
      throw Error(cat("only one of worker 0 and worker ", workers_.rank, " has a certificate"));
    std::string failures;
    for (const std::string host : offer["hosts"]) {
      try {
        sockets_.emplace(0, dial_tcp(host, offer["port"], deadline));
        return;
      } catch (const ConnectionRefused& error) {
        failures += cat(failures.empty() ? "" : "; ", error.what());
      }
    }
    throw Error(cat("worker ", workers_.rank, " cannot reach worker 0 (", failures, ")"));
  });
}

void Rendezvous::ask_for_admission() {
  Socket& socket = sockets_.at(0);
  const Deadline deadline = after(workers_.timeout + kGraceSeconds);
  Hello hello{.rank = workers_.rank, .count = workers_.count};
  secret_.copy(hello.secret.data(), hello.secret.size());
  Json answer;
  try {
    if (!socket.is_local() && !is_loopback(socket.own_address()) &&
        socket.own_address() != socket.peer_address()) {
      own_address_ = socket.own_address();
    }
    socket.send_value(hello, deadline);
    answer = receive_json(socket, "worker 0's message", deadline);
  } catch (const Error& error) {
    throw Error(cat("worker 0 did not answer (", error.what(), ")", hint()));
  }
  if (is_error(answer)) throw error_in(answer);
}

std::string Rendezvous::why_stranger(const Socket& socket, std::string_view secret) const {
  if (socket.is_local()) return socket.leads_to_same_user() ? "" : "runs as another user";
  return is_same_secret(secret, secret_) ? "" : "has another token or name";
}

// A stranger is sent away, and changes nothing for the workers.
void Rendezvous::admit_workers() {
  Deadline deadline = after(workers_.timeout);
  std::optional<Error> fault;  // thrown late, so that workers which are a moment behind get it too
  std::string stranger;
  std::vector<Socket> refused;
  while (std::ssize(sockets_) + std::ssize(refused) < workers_.count - 1) {
    std::optional<Socket> socket;
    if (failure_of([&] { socket = acceptor_->accept(deadline); })) break;
    failure_of([&] {
      const auto hello = socket->receive_value<Hello>(after(kGraceSeconds));
      const std::string place = socket->is_local() ? "" : " at " + socket->peer_address();
      const std::string why = why_stranger(*socket, {hello.secret.data(), hello.secret.size()});
      if (!why.empty()) {
        stranger = cat(". A worker", place, " was refused, because it ", why);
        return send_json(*socket, error_json(Error(cat("worker 0 ", why))), Clock::now());
      }
      if (!fault && hello.count != workers_.count) {
        fault.emplace(cat("worker ", hello.rank, place, " counts ", hello.count,
                          " workers, and worker 0 ", workers_.count));
      } else if (!fault &&
                 (hello.rank < 1 || hello.rank >= hello.count || sockets_.contains(hello.rank))) {
        fault.emplace(
            cat("two workers have the rank ", hello.rank, place.empty() ? "" : ", one", place));
      }
      if (!fault) return static_cast<void>(sockets_.emplace(hello.rank, std::move(*socket)));
      refused.push_back(std::move(*socket));
      deadline = std::min(deadline, after(kGraceSeconds));
    });
  }
  acceptor_.reset();
  check_interrupt();
  for (int rank = 1; !fault && rank < workers_.count; ++rank) {
    if (sockets_.contains(rank)) continue;
    fault.emplace(cat("worker ", rank, " of '", workers_.name, "' did not come within ",
                      workers_.timeout, " s", stranger.empty() ? hint() : stranger));
  }
  const Json answer = fault ? error_json(*fault) : Json::object();
  for (Socket& socket : refused) failure_of([&] { send_json(socket, answer, Clock::now()); });
  tell_all(answer);
  if (!fault) return;
  rethrow_as_worker(0, refusal_);
  throw Error(*fault);
}

// A failed send is ignored: a worker that has died shows up in the engine's status.
void Rendezvous::tell_all(const Json& message) {
  for (auto& entry : sockets_)
    failure_of([&] { send_json(entry.second, message, after(kGraceSeconds)); });
}

std::string Rendezvous::hint() const {
  if (!secret_.empty())
    return ". All must have one token and one certificate, and an address that leads to worker 0's "
           "host";
  return ". All must run as one user, and have one name or listen address. Workers on several "
         "hosts need an address or a process group";
}

Json Rendezvous::exchange(const std::function<Json()>& introduce,
                          const std::function<Json(const std::vector<Json>&)>& decide) {
  const auto introduce_or_refuse = [&] {
    if (refusal_) std::rethrow_exception(refusal_);
    return introduce();
  };
  if (workers_.count == 1) return decide(std::vector<Json>(1, introduce_or_refuse()));
  const Json mine = result_or_error(introduce_or_refuse, cat("worker ", workers_.rank, ": "));
  const Deadline deadline = after(workers_.timeout);
  const auto as_first = [&] {
    std::vector<Json> all(1, mine);
    for (auto& [rank, socket] : sockets_) {
      all.push_back(
          result_or_error([&] { return receive_json(socket, "its list of slots", deadline); },
                          cat("worker ", rank, " did not list its slots: ")));
    }
    const auto failed = std::ranges::find_if(all, is_error);
    return failed != all.end() ? *failed : decide(all);
  };
  const auto as_other = [&] {
    const Deadline by = deadline.plus(workers_.timeout + kGraceSeconds);
    send_json(sockets_.at(0), mine, by);
    return receive_json(sockets_.at(0), "worker 0's message", by);
  };
  const Json outcome = workers_.rank == 0 ? result_or_error(as_first, "")
                                          : result_or_error(as_other, "worker 0 did not answer: ");
  if (workers_.rank == 0) tell_all(outcome);
  if (is_error(outcome)) throw error_in(is_error(mine) ? mine : outcome);
  return outcome;
}

}  // namespace weightsync::server_side
