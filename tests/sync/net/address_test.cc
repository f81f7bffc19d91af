#include "sync/net/address.h"

#include "tests/support/failure.h"

namespace weightsync {
namespace {

TEST(Address, ReadsTheFormsThatPeopleType) {
  for (const char* text : {"localhost:8001", "http://localhost:8001/", "HTTP://LocalHost:8001/v1/"})
    EXPECT_EQ(Address::parse(text).url(), "http://localhost:8001");
  EXPECT_EQ(Address::parse("[::1]:65535").host, "::1");
  EXPECT_EQ(Address::parse("http://[::1]").url(), "http://[::1]:80");
}

TEST(Address, RefusesAllElse) {
  for (const char* text : {"", "localhost", ":1", "a:65536", "a:-1", "a:1/x", "ftp://a:1", "u@a:1",
                           "a\r\nb:1", "::1:80"})
    EXPECT_TRUE(fails_with("is not an address", [&] { Address::parse(text); })) << text;
}

}  // namespace
}  // namespace weightsync
