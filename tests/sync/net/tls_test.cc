// Tests encrypted sockets. tests/python/engine/test_encryption.py covers certificates, and what
// travels on the wire.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <csignal>

#include "sync/base/interrupt.h"
#include "sync/net/listener.h"
#include "tests/support/certificate.h"
#include "tests/support/chance.h"

namespace weightsync {
namespace {

class Encrypted : public testing::Test {
 protected:
  void SetUp() override {
    if (certificate_.path.empty()) GTEST_SKIP() << "it needs openssl";
    acceptor.emplace(Listener::tcp(
        "127.0.0.1", 0, std::make_shared<Certificate>(certificate_.path, certificate_.path)));
  }

  std::optional<KeyedAcceptor> acceptor;

 private:
  TestCertificate certificate_;
};

TEST_F(Encrypted, BytesArriveHoweverTheyAreCutWhileBothEndsSendAndReceive) {
  Socket client = Socket::dial_tcp("127.0.0.1", acceptor->address(), acceptor->key(), after(60));
  Socket server = acceptor->accept(after(60));
  const std::vector<std::byte> sent = Chance(0).bytes(12 << 20);
  const auto in_pieces = [&](int seed, const std::function<void(size_t, size_t)>& move) {
    Chance chance(seed);
    for (size_t done = 0, size = 0; done < sent.size(); done += size) {
      size = std::min<size_t>(sent.size() - done, chance.between(1, 1 << chance.between(0, 21)));
      move(done, size);
    }
  };
  const auto exchange = [&](Socket& socket, int seed) {
    auto sending = spawn([&] {
      in_pieces(seed, [&](size_t at, size_t size) {
        const auto piece = std::span(sent).subspan(at, size);
        const size_t head = std::min<size_t>(size, at % 100);
        socket.send(piece.first(head), piece.subspan(head), after(60));
      });
    });
    std::vector<std::byte> received(sent.size());
    in_pieces(seed + 1, [&](size_t at, size_t size) {
      const auto piece = std::span(received).subspan(at, size);
      socket.receive(piece.subspan(socket.receive_ready(piece)), after(60));
    });
    sending.get();
    return received == sent;
  };
  auto far = std::async(std::launch::async, [&] { return exchange(server, 10); });
  EXPECT_TRUE(exchange(client, 20));
  EXPECT_TRUE(far.get());
}

TEST_F(Encrypted, APeerThatSendsOnlyKeyUpdatesIsCutOff) {
  std::signal(SIGPIPE, SIG_IGN);
  const Socket socket =
      Socket::connect("127.0.0.1", std::to_string(std::stoi(acceptor->address())), after(60));
  fcntl(socket.descriptor(), F_SETFL, 0);  // so that OpenSSL waits
  const std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  const std::shared_ptr<SSL> ssl(SSL_new(context.get()), SSL_free);
  SSL_set_fd(ssl.get(), socket.descriptor());
  ASSERT_EQ(SSL_connect(ssl.get()), 1);
  constexpr int kUpdates = 10'000;  // of 27 bytes each
  for (int i = 0; i < kUpdates && SSL_key_update(ssl.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1; ++i)
    SSL_do_handshake(ssl.get());
  pollfd closing{socket.descriptor(), POLLRDHUP, 0};
  EXPECT_EQ(poll(&closing, 1, 20'000), 1);  // the time for a key would end later
}

}  // namespace
}  // namespace weightsync
