// The HTTP client and server together: which connections stay open, and for how long.
#include "server_side/http/exchange.h"

#include <gtest/gtest.h>

#include "sync/base/interrupt.h"
#include "sync/collective/group.h"
#include "sync/net/http_client.h"

namespace weightsync::server_side {
namespace {

// Echoes a request's body. Every path but /stranger is admitted, and /unread ignores its body.
class EchoServer : public testing::Test {
 protected:
  EchoServer() { start(); }

  void start() {
    server_.reset();
    Fd listening = listen_tcp("127.0.0.1", port);
    port = port_of(listening);
    const auto serve = http_exchange([this](HttpRequest& request) {
      if (request.path() == "/abort") aborted.set_value();
      if (request.path() != "/stranger") request.admit();
      return Reply{200, request.path() == "/unread" ? "" : request.read_body(1 << 20)};
    });
    server_.emplace(std::move(listening), nullptr, [this, serve](Connection& connection) {
      ++connections;
      serve(connection);
    });
  }

  std::string post(const std::string& path, const Json& body, KeptConnection* kept) const {
    return http_request({"127.0.0.1", port}, {}, path, body, after(30), kept).text;
  }

  std::atomic<int> connections = 0;
  KeptConnection kept;
  std::promise<void> aborted;
  int port = 0;

 private:
  std::optional<Connections> server_;
};

TEST_F(EchoServer, CallsOfAnySizeShareOneConnection) {
  const Clock::time_point start = Clock::now();
  for (size_t size = 0; size < 200'000; size = 2 * size + 1) {
    const Json body = std::string(size, 'x');
    EXPECT_EQ(post("/", body, &kept), dump_json(body));
    EXPECT_EQ(post("/", nullptr, &kept), "");
  }
  EXPECT_LE(connections, 1 + seconds_since(start) / 2);  // a stalled machine lets one expire
}

TEST_F(EchoServer, AConnectionIsNotKeptForAStrangerOrAfterAnUnreadBody) {
  for (const char* path : {"/stranger", "/unread"}) {
    post(path, "a body", &kept);
    EXPECT_FALSE(kept.take()) << path;
  }
  EXPECT_EQ(post("/", 1, &kept), "1");
  EXPECT_TRUE(kept.take());
}

TEST_F(EchoServer, AConnectionThatTheServerMayBeClosingIsNotUsedAgain) {
  post("/", 1, &kept);
  Clock::advance(2.5);
  EXPECT_EQ(post("/", 2, &kept), "2");
  EXPECT_EQ(connections, 2);
}

TEST_F(EchoServer, ACallAfterARestartReachesTheNewServer) {
  post("/", 1, &kept);
  start();
  EXPECT_EQ(post("/", 2, &kept), "2");
}

TEST_F(EchoServer, AConnectionIsNotKeptAfterARequestOfUnclearLength) {
  const auto is_kept_after = [&](const std::string& headers) {
    Socket socket = Socket::connect("127.0.0.1", std::to_string(port), after(30));
    const std::string head = "GET / HTTP/1.1\r\nConnection: keep-alive\r\n" + headers + "\r\n";
    socket.send(std::as_bytes(std::span(head)), {}, after(30));
    std::string reply;
    while (!reply.ends_with("\r\n\r\n")) reply += socket.receive_value<char>(after(30));
    return reply.find("Connection: keep-alive") != std::string::npos;
  };
  EXPECT_TRUE(is_kept_after("Content-Length: 0\r\n"));
  for (const char* headers :
       {"Content-Length: x9\r\n", "Content-Length: 0\r\nContent-Length: 9\r\n",
        "Content-Length: 9\r\n"})
    EXPECT_FALSE(is_kept_after(headers)) << headers;
}

TEST_F(EchoServer, ACallerThatIsInterruptedStillSendsOnItsKeptConnection) {
  post("/", 1, &kept);
  Interrupt interrupt;
  interrupt.raise();
  const Interrupt::Scope scope(&interrupt);
  failure_of([&] { post("/abort", 1, &kept); });  // it need not wait for the answer
  EXPECT_EQ(aborted.get_future().wait_until(after(30).time()), std::future_status::ready);
}

TEST_F(EchoServer, ConcurrentCallsLeaveOneConnection) {
  post("/", 1, &kept);
  Socket first = kept.take().value();
  post("/", 2, &kept);
  kept.keep(std::move(first));
  EXPECT_TRUE(kept.take());
  EXPECT_FALSE(kept.take());
}

TEST_F(EchoServer, OnlyAQuarterOfItsConnectionsAreKept) {
  std::vector<Socket> held;
  while (held.size() < 200) {
    EXPECT_EQ(post("/", 1, &kept), "1");
    std::optional<Socket> socket = kept.take();
    if (!socket) break;
    held.push_back(std::move(*socket));
  }
  EXPECT_EQ(held.size(), 128);
}

}  // namespace
}  // namespace weightsync::server_side
