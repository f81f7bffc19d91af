#include "sync/net/http_stream.h"

namespace weightsync {
namespace {

constexpr size_t kMostHeadLines = 128;
constexpr size_t kReceivedAtOnce = 16 << 10;

// With these two headers, a short request could make the library copy or compress a reply many
// times over. HTTP lets a server ignore both.
bool is_costly_header(const std::string& line) {
  return std::ranges::any_of(std::array<std::string_view, 2>{"range:", "accept-encoding:"},
                             [&](std::string_view name) {
                               return strncasecmp(line.c_str(), name.data(), name.size()) == 0;
                             });
}

// No route has parameters, and the library would keep each in a map.
void drop_query(std::string& request_line) {
  const size_t start = request_line.find('?');
  if (start != std::string::npos)
    request_line.erase(start, request_line.find_first_of(" \r\n", start) - start);
}

}  // namespace

bool HttpStream::fail(Fault fault) {
  if (fault_ == Fault::kNone) fault_ = fault;
  return false;
}

bool HttpStream::fill() {
  if (next_ < buffer_.size()) return true;
  next_ = 0;
  buffer_.resize(kReceivedAtOnce);
  try {
    buffer_.resize(receive_(std::as_writable_bytes(std::span(buffer_))));
  } catch (const Error& error) {
    buffer_.clear();
    failure_ = error;
    return fail(Fault::kLost);
  }
  return !buffer_.empty();
}

bool HttpStream::await_head() {
  if (head_left_ || fault_ != Fault::kNone) return fault_ == Fault::kNone;
  std::string head;
  std::string line;
  for (size_t size = 0, lines = 0; !head.ends_with("\n\r\n"); ++size) {
    if (size == kLargestHead || line.size() == kLongestHeadLine || lines == kMostHeadLines)
      return fail(Fault::kTooLarge);
    if (!fill()) return fail(Fault::kLost);
    line += buffer_[next_++];
    if (size == 0 && std::isalpha(static_cast<unsigned char>(line[0])) == 0)
      return fail(Fault::kNotHttp);
    if (line.back() != '\n') continue;
    if (lines++ == 0) drop_query(line);
    if (!is_costly_header(line)) head += line;
    line.clear();
  }
  buffer_.replace(0, std::exchange(next_, 0), head);
  head_left_ = head.size();
  return true;
}

ssize_t HttpStream::read(char* into, size_t size) {
  if (!await_head()) return -1;
  size_t& limit = *head_left_ > 0 ? *head_left_ : allowed_;
  if (limit == 0) fail(Fault::kTooLarge);
  if (limit == 0 || !fill()) return fault_ == Fault::kNone ? 0 : -1;
  size = buffer_.copy(into, std::min(size, limit), next_);
  next_ += size;
  if (*head_left_ == 0) bytes_after_head_ += size;
  limit -= size;
  return static_cast<ssize_t>(size);
}

ssize_t HttpStream::write(const char* bytes, size_t size) {
  try {
    if (is_writable_) send_(std::as_bytes(std::span(bytes, size)));
  } catch (const Error&) {
    is_writable_ = false;
  }
  return is_writable_ ? static_cast<ssize_t>(size) : -1;
}

}  // namespace weightsync
