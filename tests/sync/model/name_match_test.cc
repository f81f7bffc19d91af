#include "sync/model/name_match.h"

#include "sync/base/json.h"
#include "sync/model/load_rules.h"
#include "tests/support/chance.h"
#include "tests/support/failure.h"

namespace weightsync {
namespace {

Manifest numbered(int64_t count) {
  Manifest manifest;
  for (int64_t i = 0; i < count; ++i) manifest.push_back({{cat("layers.", i, ".w")}, {i, 2}});
  return manifest;
}

TEST(NameMatch, MatchesByNameInAnyOrderAndNamesAnyOneFault) {
  for (int seed = 0; seed < 100; ++seed) {
    Chance chance(seed);
    const Manifest trainer = numbered(chance.between(2, 30));
    const auto any = [&] { return chance.between(0, std::ssize(trainer) - 1); };
    Manifest engine = trainer;
    for (TensorInfo& slot : engine) std::swap(slot, engine[any()]);
    const NameMatch plan = match_names(trainer, engine);
    for (size_t i = 0; i < engine.size(); ++i) ASSERT_EQ(trainer[plan.sources[i]], engine[i]);

    const auto faulty = engine.begin() + any();
    const std::string name = faulty->name();
    faulty->shape.push_back(1);
    ASSERT_TRUE(fails_with(name, [&] { match_names(trainer, engine); }));
    engine.erase(faulty);
    ASSERT_TRUE(fails_with(name, [&] { match_names(trainer, engine); }));
    ASSERT_TRUE(fails_with(name, [&] { match_names(engine, trainer); }));
  }
}

TEST(NameMatch, CountsTheFaultsThatItDoesNotShow) {
  EXPECT_TRUE(fails_with("996 more tensors", [] { match_names(numbered(1000), numbered(1)); }));
}

TEST(NameMatch, SendsTiedTensorsOnceWhicheverSideTiesThem) {
  const Manifest tied{{{"embed", "head"}, {3}}};
  const Manifest untied{{{"embed"}, {3}}, {{"head"}, {3}}};
  EXPECT_EQ(match_names(tied, untied).leaders, (std::vector<size_t>{0, 0}));
  EXPECT_EQ(match_names(untied, tied).must_equal, (std::vector<std::pair<size_t, size_t>>{{0, 1}}));
  EXPECT_TRUE(match_names({untied[0]}, tied).must_equal.empty());
}

TEST(LoadRules, AddOrDropThePrefixAndIgnoreOnlyWhatIsDeclared) {
  const Manifest engine{{{"base.a"}}, {{"b"}}, {{"base.kept.mask"}}};
  Manifest stored{{{"a"}}, {{"base.b"}}, {{"old.mask"}}, {{"kept.mask"}}, {{"stray"}}};
  EXPECT_EQ(apply_load_rules(stored, nullptr, engine, {"base", {"(?<=python)", R"(\.mask$)"}}).kept,
            (std::vector<size_t>{0, 1, 3, 4}));
  EXPECT_EQ(stored[0].name(), "base.a");
  EXPECT_EQ(stored[1].name(), "b");
}

}  // namespace
}  // namespace weightsync
