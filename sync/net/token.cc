#include "sync/net/token.h"

#include <algorithm>
#include <cstdlib>

#include "sync/base/environment.h"
#include "sync/base/error.h"

namespace weightsync {
namespace {

constexpr size_t kLongest = 1024;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

}  // namespace

Token Token::from(std::string_view given) {
  const std::string set = environment_variable("WEIGHTSYNC_TOKEN");
  Token token;
  const bool is_given = !trimmed(given).empty();
  token.text_ = trimmed(is_given ? given : std::string_view(set));
  // cpp-httplib would decode a percent sign in a header.
  const auto is_plain = [](char c) { return c > ' ' && c <= '~' && c != '%'; };
  if (token.text_.size() > kLongest || !std::ranges::all_of(token.text_, is_plain)) {
    throw Error(cat(is_given ? "the token" : "WEIGHTSYNC_TOKEN", " must have at most ", kLongest,
                    " ASCII letters, digits and punctuation marks, with no space or %"));
  }
  return token;
}

bool Token::is_in(std::string_view header) const {
  constexpr std::string_view kScheme = "bearer ";
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  return std::ranges::equal(header.substr(0, kScheme.size()), kScheme, {}, lower) &&
         is_same_secret(trimmed(header.substr(kScheme.size())), text_);
}

bool is_same_secret(std::string_view given, std::string_view secret) {
  if (secret.empty()) return false;
  volatile size_t differences = given.size() ^ secret.size();
  for (size_t i = 0; i < given.size(); ++i)
    differences = differences | static_cast<unsigned char>(given[i] ^ secret[i % secret.size()]);
  return differences == 0;
}

}  // namespace weightsync
