#include <gtest/gtest.h>
#include <poll.h>

#include <set>

#include "sync/base/json.h"
#include "sync/net/listener.h"
#include "sync/net/peer_user.h"
#include "tests/support/chance.h"
#include "tests/support/failure.h"

namespace weightsync {
namespace {

struct Ends {
  std::optional<Socket> client;
  std::optional<Socket> server;
};

Ends ends_at(const Fd& listening, const std::string& host) {
  Ends ends{Socket::connect(host, std::to_string(port_of(listening)), after(10))};
  pollfd entry{listening.get(), POLLIN, 0};
  poll(&entry, 1, 10'000);
  ends.server = Socket::accept(listening, nullptr);
  return ends;
}

TEST(PeerUser, SockDiagIsUsedWhereTheKernelHasIt) {
  const Fd listening = listen_tcp("127.0.0.1", 0);
  // NOLINTNEXTLINE(concurrency-mt-unsafe,bugprone-command-processor)
  if (std::system("ss -tle 2>/dev/null | grep -q ' sk:[1-9a-f]'") != 0)
    GTEST_SKIP() << "ss does not show that it has";
  EXPECT_TRUE(has_sock_diag(ends_at(listening, "127.0.0.1").server->descriptor()));
}

TEST(PeerUser, BothSourcesKnowItInEachFamilyWhileThePeerHasItsSocket) {
  for (const auto& [listens, dials] : {std::pair("127.0.0.1", "127.0.0.1"),
                                       {"127.0.0.3", "127.0.0.3"},
                                       {"127.0.0.1", "::ffff:127.0.0.1"},
                                       {"::1", "::1"}}) {
    SCOPED_TRACE(dials);
    if (std::string_view(dials).starts_with("::") && !listen_tcp("::1", 0)) continue;
    Ends ends = ends_at(listen_tcp(listens, 0), dials);
    const int socket = ends.server->descriptor();
    const uid_t user = geteuid() == 0 ? 61001 : geteuid();
    ASSERT_EQ(fchown(ends.client->descriptor(), user, -1), 0);
    EXPECT_EQ(peer_user(socket), user);
    EXPECT_EQ(tcp_peer_by_proc(socket), user);
    EXPECT_EQ(has_sock_diag(socket), has_sock_diag(ends.client->descriptor()));
    ends.client->end_sending();
    EXPECT_EQ(peer_user(socket), user);
    ends.client.reset();
    EXPECT_EQ(peer_user(socket), std::nullopt);
    EXPECT_EQ(tcp_peer_by_proc(socket), std::nullopt);
  }
}

TEST(Listener, KeepsMoreSendersThanItWouldKeepStrangers) {
  constexpr int kSenders = 300;
  const auto listener = Listener::tcp("127.0.0.1");
  KeyedAcceptor first(listener);
  KeyedAcceptor second(listener);
  std::vector<Socket> senders;
  for (int i = 0; i < kSenders; ++i) {
    senders.push_back(Socket::dial_tcp("127.0.0.1", first.address(), first.key(), after(10)));
    senders.back().send_value(i, after(10));
  }
  const Socket last = Socket::dial_tcp("127.0.0.1", second.address(), second.key(), after(10));
  second.accept(after(10));
  std::set<int> heard;
  for (int i = 0; i < kSenders; ++i)
    heard.insert(first.accept(after(10)).receive_value<int>(after(10)));
  EXPECT_EQ(heard.size(), kSenders);
  EXPECT_TRUE(fails_with("timed out", [&] { second.accept(Clock::now()); }));
}

TEST(Listener, TakesAKeyThatComesInPieces) {
  KeyedAcceptor acceptor(Listener::tcp("127.0.0.1"));
  Socket socket = Socket::connect("127.0.0.1", acceptor.address(), after(10));
  for (const char letter : acceptor.key()) {
    EXPECT_TRUE(fails_with("timed out", [&] { acceptor.accept(after(0.001)); }));
    socket.send_value(letter, after(10));
  }
  EXPECT_TRUE(acceptor.accept(after(10)).connected());
}

Json json_by_chance(Chance& chance, int depth, JsonSize& size) {
  constexpr std::string_view kLetters = "a\\\"{[,:\n";
  const auto text = [&] {
    std::string made(chance.between(0, 6), ' ');
    for (char& c : made) c = kLetters[chance.between(0, std::ssize(kLetters) - 1)];
    return made;
  };
  const int64_t kind = chance.between(0, depth == 0 ? 1 : 3);
  size.values += 1;
  size.objects += kind == 3 ? 1 : 0;
  if (kind < 2) return kind == 0 ? Json(text()) : Json(chance.between(-9, 9));
  Json made;
  for (int64_t left = chance.between(1, 4); left > 0; --left) {
    const Json part = json_by_chance(chance, depth - 1, size);
    kind == 2 ? made.push_back(part) : static_cast<void>(made[cat(left, text())] = part);
  }
  return made;
}

TEST(MeasureJson, CountsWhatParsingBuildsWhateverTheStringsHold) {
  for (int seed = 0; seed < 300; ++seed) {
    Chance chance(seed);
    JsonSize built{.values = 0};
    const std::string text = dump_json(json_by_chance(chance, 4, built), seed % 2 - 1);
    const JsonSize measured = measure_json(text);
    EXPECT_EQ(measured.values, built.values) << text;
    EXPECT_EQ(measured.objects, built.objects) << text;
    EXPECT_GE(measured.bytes_parsed, (built.values - 1) * sizeof(Json)) << text;
  }
}

TEST(Listener, KeepsAPeerThatSendsAKnownKeyBeforeItIsAwaited) {
  const auto listener = Listener::tcp_for_known_key("127.0.0.1", 0, nullptr);
  const Socket early = Socket::dial_tcp("127.0.0.1", listener->address(), "known", after(10));
  std::this_thread::sleep_for(std::chrono::milliseconds(50));  // a running listener would read it
  EXPECT_NO_THROW(KeyedAcceptor(listener, "known").accept(after(10)));
}

}  // namespace
}  // namespace weightsync
