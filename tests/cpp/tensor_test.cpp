#include <numeric>

#include "shardstep/checkpoint.hpp"
#include "support.hpp"

namespace shardstep {
namespace {

SHARDSTEP_ON_EACH_DEVICE(TensorTest);

TEST_P(TensorTest, AViewIsCopiedInLogicalOrder) {
  const Tensor stored = make({1, 2, 3, 4, 5, 6}, {2, 3});
  const Tensor transposed({stored.data(), kFloat32, GetParam(), Shape{3, 2}, Shape{1, 3}});
  EXPECT_EQ(read(transposed.to(GetParam(), kBFloat16)), (std::vector<float>{1, 4, 2, 5, 3, 6}));
}

TEST_P(TensorTest, ADigestDependsOnTheValuesAndNotOnTheDevice) {
  std::vector<float> values(20000);
  std::iota(values.begin(), values.end(), 0.0F);
  const std::int64_t size = std::ssize(values);
  const Tensor original = make(values, {size});
  std::swap(values.front(), values.back());
  const std::array tensors{std::pair{original, size},
                           std::pair{original.to(Device::cpu(), kFloat32), size},
                           std::pair{make(values, {size}), size}};
  const std::vector<std::uint64_t> found = detail::digests(tensors);
  EXPECT_EQ(found[0], found[1]);
  EXPECT_NE(found[0], found[2]);
}

TEST_P(TensorTest, BorrowedMemoryIsReleasedWithItsLastUser) {
  auto owner = std::make_shared<Tensor>(make({1}, {1}));
  const std::weak_ptr<Tensor> alive = owner;
  std::optional<Optimizer> optimizer(Optimizer({{{{"w", Tensor(owner->view(), owner)}}, AdamW{}}}));
  owner.reset();
  EXPECT_FALSE(alive.expired());
  optimizer.reset();
  EXPECT_TRUE(alive.expired());
}

}  // namespace
}  // namespace shardstep
