#include "sync/checkpoint/safetensors.h"

#include "tests/support/chance.h"
#include "tests/support/failure.h"

namespace weightsync {
namespace {

std::vector<StoredTensor> parse(const std::string& file) {
  return parse_safetensors(std::as_bytes(std::span(file)));
}

std::string file_of(const std::string& header, size_t data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(data, '\0');
}

std::string entry(std::string_view dtype, std::string_view shape, std::string_view offsets) {
  return cat(R"({"dtype":")", dtype, R"(","shape":[)", shape, R"(],"data_offsets":[)", offsets,
             "]}");
}

TEST(Safetensors, AlignsEveryTensorAndReadsItBack) {
  for (int seed = 0; seed < 100; ++seed) {
    Chance chance(seed);
    std::vector<StoredTensor> tensors(chance.between(1, 8));
    int64_t data = 0;
    for (size_t i = 0; i < tensors.size(); ++i) {
      tensors[i].info = {{cat("\"é\n", i)},
                         Shape(chance.between(0, 3), chance.between(0, 5)),
                         static_cast<DType>(chance.between(0, 15)),
                         Role::kUnknown};
      data += tensors[i].info.bytes();
    }
    const std::string header = lay_out_safetensors(tensors);
    const std::vector<StoredTensor> read = parse(header + std::string(data, '\0'));
    ASSERT_EQ(read.size(), tensors.size());
    for (const StoredTensor& found : read) {
      const auto written = std::ranges::find(tensors, found.info, &StoredTensor::info);
      ASSERT_NE(written, tensors.end());
      EXPECT_EQ(found.offset, written->offset);
      EXPECT_EQ(found.offset % size_of(found.info.dtype), 0);
    }
  }
}

TEST(Safetensors, RefusesAFileCutAtAnyByte) {
  const std::string file = file_of(cat(R"({"w":)", entry("F32", "2", "0,8"), "}"), 8);
  EXPECT_EQ(parse(file).size(), 1);
  for (size_t size = 0; size < file.size(); ++size)
    EXPECT_TRUE(fails_with("cut short", [&] { parse(file.substr(0, size)); })) << size;
}

TEST(Safetensors, NamesTheTensorThatBreaksTheFormat) {
  for (const std::string& bad :
       {entry("F32", "1", "0,4"), entry("F32", "1", "5,9"), entry("F32", "2", "4,8"),
        entry("F33", "1", "4,8"), entry("F32", "-1", "4,8"), entry("F32", "1.5", "4,8"),
        entry("U8", "4294967296,4294967296", "4,4"), entry("F32", "1", "4"), std::string("null")}) {
    const std::string header = cat(R"({"a":)", entry("F32", "1", "0,4"), R"(,"bad":)", bad, "}");
    EXPECT_TRUE(fails_with("bad", [&] { parse(file_of(header, 8)); })) << bad;
  }
}

}  // namespace
}  // namespace weightsync
