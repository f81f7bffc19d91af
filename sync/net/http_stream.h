// Adapts a connection to cpp-httplib, for both the client and the server. The library only parses
// and formats. It never gets a descriptor, so it cannot block, and the descriptor limit of `select`
// does not apply.
#pragma once

#include <httplib.h>

#include <functional>
#include <optional>
#include <span>

#include "sync/base/error.h"

namespace weightsync {

/// The size limit for a message's head (its first line and headers). It also limits the chunk size
/// lines and trailers between two pieces of a body.
constexpr size_t kLargestHead = 32 << 10;
constexpr size_t kLongestHeadLine = 8 << 10;

/// Carries one request and its reply. The library buffers all that it reads, so its reads are
/// limited to what `allow` has granted. After one read fails, all later reads fail. The same holds
/// for writes.
class HttpStream final : public httplib::Stream {
 public:
  /// Waits for at least one byte, and returns 0 at the end of the stream.
  using Receive = std::function<size_t(std::span<std::byte>)>;
  using Send = std::function<void(std::span<const std::byte>)>;
  enum class Fault : uint8_t { kNone, kTooLarge, kNotHttp, kLost };

  HttpStream(Receive receive, Send send) : receive_(std::move(receive)), send_(std::move(send)) {}

  /// Receives the whole head, and returns false if that fails or exceeds a limit. The first `read`
  /// calls this if the caller has not.
  bool await_head();
  /// Sets how many more bytes the library may read.
  void allow(size_t bytes) { allowed_ = bytes; }
  /// Returns how many bytes the library has read after the head.
  size_t bytes_after_head() const { return bytes_after_head_; }
  /// Whether nothing has failed, and the library has read all that was received.
  bool is_between_messages() const {
    return fault_ == Fault::kNone && is_writable_ && next_ == buffer_.size();
  }
  Fault fault() const { return fault_; }
  /// Returns the error that the Receive function threw, if any.
  const std::optional<Error>& failure() const { return failure_; }

  ssize_t read(char* into, size_t size) override;
  ssize_t write(const char* bytes, size_t size) override;
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  socket_t socket() const override { return INVALID_SOCKET; }
  // Each release of cpp-httplib declares only some of these methods, so they have no `override`.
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
  /// Refills the buffer if it is used up. Returns false at the end of the stream, or after a
  /// failure.
  bool fill();
  bool fail(Fault fault);

  Receive receive_;
  Send send_;
  std::string buffer_;
  size_t next_ = 0;  // index of the first unread byte in `buffer_`
  std::optional<size_t> head_left_;
  size_t allowed_ = kLargestHead;
  size_t bytes_after_head_ = 0;
  Fault fault_ = Fault::kNone;
  std::optional<Error> failure_;
  bool is_writable_ = true;
};

}  // namespace weightsync
