#include "sync/model/model_config.h"

#include <gtest/gtest.h>

#include <random>

#include "sync/base/json.h"

namespace weightsync {
namespace {

using Texts = std::vector<std::string>;

ConfigComparison compared(std::string_view first, std::string_view second) {
  return compare_configs({config_from(parse_python_json(first, "a")), "a"},
                         {config_from(parse_python_json(second, "b")), "b"});
}

TEST(ModelConfig, RopeIsTheSameInTheSpellingsOfTransformers4And5) {
  const char* old = R"({"rope_theta": 1000000, "max_position_embeddings": 32768,
      "rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 32}})";
  const ConfigComparison same = compared(old, R"({"max_position_embeddings": 131072,
      "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6,
                          "original_max_position_embeddings": 32768}})");
  EXPECT_EQ(same.differences, Texts());
  EXPECT_EQ(same.not_compared, "");
  EXPECT_EQ(compared(old, R"({"rope_theta": 1e6, "rope_scaling": null})").differences.at(0),
            R"(rope_parameters.rope_type is "yarn" in a but "default" in b)");
}

TEST(ModelConfig, EachTypeOfLayerHasItsOwnRope) {
  const char* nested = R"({"rope_parameters": {
      "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 1e6},
      "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}})";
  const std::string flat = R"({"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear",
      "factor": 8}, "rope_local_base_freq": )";
  EXPECT_EQ(compared(nested, flat + "1e4}").differences, Texts());
  EXPECT_EQ(compared(nested, flat + "5}").differences,
            Texts{"rope_parameters.sliding_attention.rope_theta is 10000.0 in a but 5 in b"});
}

TEST(ModelConfig, ATypeOfLayerMayHaveNoRope) {
  EXPECT_EQ(compared(R"({"rope_parameters": {"full_attention": null}})",
                     R"({"rope_parameters": {"full_attention": {"rope_theta": 7}}})")
                .differences,
            Texts{R"(rope_parameters.rope_type is "none" in a but "default" in b)"});
}

TEST(ModelConfig, ThePaddingTokenCountsWherePositionsFollowIt) {
  const auto differences = [](const char* type) {
    const std::string start = cat(R"({"model_type": ")", type, R"(", "pad_token_id": )");
    return compared(start + "0}", start + "1}").differences;
  };
  EXPECT_EQ(differences("llama"), Texts());
  EXPECT_EQ(differences("xlm-roberta"), Texts{"pad_token_id is 0 in a but 1 in b"});
}

TEST(ModelConfig, WhatAFileLeavesOutHasItsDefault) {
  const char* live = R"({"eps": 0.1, "heads": 2, "_defaults": {"eps": 0.5, "heads": 4},
      "_aliases": {"n_head": "heads"}})";
  EXPECT_EQ(compared(live, R"({"n_head": 2})").differences, Texts{"eps is 0.1 in a but 0.5 in b"});
  // The setting that is not known may be an old name of the one that is left out.
  const ConfigComparison unsure = compared(live, R"({"n_head": 2, "epsilon": 0.1})");
  EXPECT_EQ(unsure.differences, Texts());
  EXPECT_EQ(unsure.not_compared,
            "These were not compared, as only one side states them: eps, epsilon.");
}

TEST(ModelConfig, AWindowCountsOnlyIfALayerUsesIt) {
  const char* off = R"({"sliding_window": 32768, "use_sliding_window": false})";
  EXPECT_EQ(compared(off, R"({"sliding_window": null})").differences, Texts());
  EXPECT_EQ(compared(off, R"({"sliding_window": 8})").differences,
            Texts{"sliding_window is not set in a but 8 in b"});
}

TEST(ModelConfig, TheLanguageModelsSettingsMayBeNestedOnOneSide) {
  EXPECT_EQ(compared(R"({"model_type": "m", "text_config": {"model_type": "m_text", "eps": 1}})",
                     R"({"model_type": "m", "eps": 2})")
                .differences,
            Texts{"eps is 1 in a but 2 in b"});
}

TEST(ModelConfig, PythonsInfinityIsRead) {
  EXPECT_EQ(compared(R"({"limit": [0.0, Infinity], "name": "NaN \" Infinity"})",
                     R"({"limit": [0, {"__float__": "Infinity"}], "name": "NaN \" Infinity"})")
                .differences,
            Texts());
}

Json any_config_value(std::mt19937& random, int depth) {
  static const Texts kNames{"rope_parameters",
                            "rope_scaling",
                            "rope_theta",
                            "rope_type",
                            "type",
                            "full_attention",
                            "text_config",
                            "_defaults",
                            "_aliases",
                            "_derived",
                            "_state",
                            "_ignored",
                            "layer_types",
                            "model_type",
                            "sliding_window",
                            "hidden_size",
                            "num_attention_heads",
                            "head_dim",
                            "__float__"};
  const Json leaves{nullptr, true, 0, 2, 1e300, "yarn", "dynamic", "head_dim", Json::array({1})};
  if (depth == 0 || (depth < 3 && random() % 2 == 0)) return leaves[random() % leaves.size()];
  Json object = Json::object();
  for (auto count = random() % 6; count > 0; --count)
    object[kNames[random() % kNames.size()]] = any_config_value(random, depth - 1);
  return object;
}

TEST(ModelConfig, AnyJsonEqualsItselfAndCanBeComparedWithAnyOther) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int i = 0; i < 3000; ++i) {
    const SharedConfig first = config_from(any_config_value(random, 3));
    const SharedConfig second = config_from(any_config_value(random, 3));
    ASSERT_EQ(compare_configs({first, "a"}, {first, "b"}).differences, Texts())
        << config_json(first);
    ASSERT_NO_THROW(compare_configs({first, "a"}, {second, "b"}))
        << config_json(first) << config_json(second);
  }
}

}  // namespace
}  // namespace weightsync
