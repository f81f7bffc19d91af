#include "sync/model/names.h"

#include <gtest/gtest.h>

namespace weightsync {
namespace {

using Names = std::vector<std::string>;

TEST(Names, LoseTheirWrappers) {
  EXPECT_EQ(
      clean_names({"_orig_mod.module.base_model.model.h._fsdp_wrapped_module.0.w",
                   "_orig_mod.module.base_model.model._checkpoint_wrapped_module.q.base_layer.w"}),
      (Names{"h.0.w", "q.w"}));
}

TEST(Names, KeepWhatOnlyLooksLikeAWrapper) {
  const Names own{"module.w", "a.module.w", "my_orig_mod.w", "base_layer_norm.w", "a.base_layer.w"};
  EXPECT_EQ(clean_names(own), own);
  EXPECT_EQ(clean_names({"module"}), Names{"module"});
}

TEST(Names, TakeTheTrainedCopyOfAModuleToSave) {
  EXPECT_EQ(clean_names({"head.original_module.w", "head.modules_to_save.default.w"}),
            (Names{"", "head.w"}));
}

}  // namespace
}  // namespace weightsync
