#include "sync/base/json.h"

#include "sync/protocol/calls.h"
#include "tests/support/failure.h"

namespace weightsync {
namespace {

template <typename T>
T number_in(std::string_view text) {
  return parse_json(text, "it").get<T>();
}

template <typename T>
void expect_no_number_in(std::initializer_list<const char*> texts) {
  for (const char* text : texts) EXPECT_THROW(number_in<T>(text), Json::out_of_range) << text;
}

TEST(JsonIntegers, AreReadUpToTheLimitsOfTheirType) {
  EXPECT_EQ(number_in<uint64_t>("18446744073709551615"), UINT64_MAX);
  EXPECT_EQ(number_in<int64_t>("9223372036854775807"), INT64_MAX);
  EXPECT_EQ(number_in<int64_t>("-9223372036854775808"), INT64_MIN);
  EXPECT_EQ(number_in<int32_t>("-2147483648.0"), INT32_MIN);
  EXPECT_EQ(number_in<uint16_t>("65535.0"), 65535);
  EXPECT_EQ(number_in<int>("1e3"), 1000);
}

TEST(JsonIntegers, AreNotReadFromANumberThatTheyCannotHold) {
  expect_no_number_in<uint64_t>({"-1", "-1.0", "0.5", "18446744073709551616", "1e300"});
  expect_no_number_in<int64_t>({"9223372036854775808", "9223372036854775808.0", "-1e19"});
  expect_no_number_in<int32_t>({"2147483648", "4294967297", "-2147483649", "1.5"});
  expect_no_number_in<uint16_t>({"65536", "65536.0", "-1"});
}

TEST(JsonIntegers, AreCheckedInsideOtherValues) {
  expect_no_number_in<std::vector<size_t>>({"[1, -1]"});
  expect_no_number_in<std::optional<int>>({"1e10"});
  EXPECT_THROW(parse_json(R"({"n": 1e10})", "it").value("n", 0), Json::out_of_range);
}

TEST(JsonIntegers, AnErrorNamesTheNumberAndTheLimits) {
  Json order = VersionOrder();
  order["sequence"] = 1e32;
  const Control engine = [&](const auto&, const Json&, Deadline) { return order; };
  EXPECT_TRUE(fails_with("1e+32 is not a whole number from 0 to 18446744073709551615",
                         [&] { ask(engine, Call<Empty, VersionOrder>{"order"}, {}, after(10)); }));
}

}  // namespace
}  // namespace weightsync
