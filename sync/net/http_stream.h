// A connection as cpp-httplib sees it, for the client and the server. The library only parses and
// formats. It never gets a descriptor, so it cannot wait, and `select`'s limit does not apply.
#pragma once

#include <httplib.h>

#include <functional>
#include <optional>
#include <span>

#include "sync/base/error.h"

namespace weightsync {

/// The most for a head, and for the chunk size lines and trailers between two pieces of a body.
constexpr size_t kLargestHead = 32 << 10;
constexpr size_t kLongestHeadLine = 8 << 10;

/// Serves one request and its reply. The library keeps all that it reads, so it may read only as
/// much as was allowed. After the first failure to read, every read fails, and likewise for writes.
class HttpStream final : public httplib::Stream {
 public:
  /// Waits for at least one byte, and returns 0 at the end of the stream.
  using Receive = std::function<size_t(std::span<std::byte>)>;
  using Send = std::function<void(std::span<const std::byte>)>;
  enum class Fault : uint8_t { kNone, kTooLarge, kNotHttp, kLost };

  HttpStream(Receive receive, Send send) : receive_(std::move(receive)), send_(std::move(send)) {}

  /// Takes in the whole head, within its limits. The first `read` does this if the caller has not.
  bool await_head();
  /// The library may read so many more bytes.
  void allow(size_t bytes) { allowed_ = bytes; }
  /// All that the library has read after the head.
  size_t bytes_after_head() const { return bytes_after_head_; }
  Fault fault() const { return fault_; }
  /// What `receive` threw, if it did.
  const std::optional<Error>& failure() const { return failure_; }

  ssize_t read(char* into, size_t size) override;
  ssize_t write(const char* bytes, size_t size) override;
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  socket_t socket() const override { return INVALID_SOCKET; }
  // Each release of cpp-httplib has only some of these.
  // NOLINTBEGIN(modernize-use-override)
#pragma GCC diagnostic push
#ifdef __clang__
#pragma GCC diagnostic ignored "-Winconsistent-missing-override"
#endif
  bool is_readable() const { return fault_ == Fault::kNone; }
  bool is_writable() const { return is_writable_; }
  bool wait_readable() const { return is_readable(); }
  bool wait_writable() const { return is_writable(); }
  time_t duration() const { return 0; }
#pragma GCC diagnostic pop
  // NOLINTEND(modernize-use-override)

 private:
  /// False at the end of the stream, or after a failure.
  bool fill();
  bool fail(Fault fault);

  Receive receive_;
  Send send_;
  std::string buffer_;
  size_t next_ = 0;  // in the buffer
  std::optional<size_t> head_left_;
  size_t allowed_ = kLargestHead;
  size_t bytes_after_head_ = 0;
  Fault fault_ = Fault::kNone;
  std::optional<Error> failure_;
  bool is_writable_ = true;
};

}  // namespace weightsync
