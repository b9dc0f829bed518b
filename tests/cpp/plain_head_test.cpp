// The head as it runs on a card without Hopper's kernel.
#include <cmath>
#include <cstring>

#include "base/table.hpp"
#include "support.hpp"

namespace shardstep {
namespace {

using PlainHeadTest = OnEachDevice;
INSTANTIATE_TEST_SUITE_P(, PlainHeadTest, testing::Values(Device::cuda()), device_name);

TEST_P(PlainHeadTest, ManyShortBlocksFromCublasAreNarrowed) {
  const ProductsBy products("cublas");
  constexpr std::int64_t kTokens = 1900;
  constexpr std::int64_t kWidth = 1024;
  constexpr std::int64_t kVocab = 8448;
  std::vector<float> values(kVocab * kWidth);
  double sum = 0;
  for (std::int64_t id = 0; id < kVocab; ++id)
    sum += std::exp(values[id * kWidth] = static_cast<float>(id % 7));
  const Tensor weight = make(values, {kVocab, kWidth}).to(GetParam(), kBFloat16);
  const Tensor input =
      make(std::vector<float>(kTokens * kWidth, 1), {kTokens, kWidth}).to(GetParam(), kBFloat16);
  const Tensor target = ids_on(GetParam(), std::vector<std::int64_t>(kTokens, 5));
  const Tensor loss = Tensor::empty({}, kFloat32, GetParam());
  const Tensor by_weight = Tensor::empty({kVocab, kWidth}, kFloat32, GetParam());
  LinearCrossEntropy().forward({input.view(), weight.view(), target.view()}, {loss.view()},
                               {.weight = by_weight.view()});
  EXPECT_NEAR(read(loss)[0], std::log(sum) - 5, 1e-4);
  const std::vector<float> found = read(by_weight);
  for (std::int64_t id = 0; id < kVocab; ++id) {
    const double expected = std::exp(id % 7) / sum - (id == 5 ? 1 : 0);
    ASSERT_NEAR(found[id * kWidth] / expected, 1, 0.01) << "id " << id;
  }
}

TEST_P(PlainHeadTest, NarrowingInPlaceKeepsEachLogitAndTheirSums) {
  constexpr int kPart = LogitBlock::kPartColumns;
  constexpr int kTokens = 2;
  constexpr int kParts = 20;
  constexpr int kColumns = kParts * kPart - 117;
  constexpr int kFirstRun = 17 * kPart;  // More than the kernel takes in one turn.
  constexpr int kFields = sizeof(LogitSums) / sizeof(float);
  std::int32_t targets[kTokens] = {5, kColumns - 1};
  const auto logit = [](int token, int column) -> float {
    return (column + 3 * token) % 7 + column / kPart;
  };

  const Tensor ids = copy_on(GetParam(), targets, kInt32, {kTokens});
  const Tensor rows = Tensor::zeros({kTokens, 2 * kFirstRun}, kFloat16, GetParam());
  const Tensor parts = Tensor::zeros({kTokens, kParts, kFields}, kFloat32, GetParam());
  const Tensor sums = Tensor::empty({kTokens, kFields}, kFloat32, GetParam());
  LogitBlock block{};
  block.ids = static_cast<std::int32_t*>(ids.data());
  block.tokens = kTokens;
  block.columns = kColumns;
  block.map.scale = 1;
  block.rows = rows.data();
  block.row_bytes = kFirstRun * sizeof(float);
  block.parts = static_cast<LogitSums*>(parts.data());
  block.sums = static_cast<LogitSums*>(sums.data());
  for (const auto& [first, count] : {std::pair{0, kFirstRun}, {kFirstRun, kColumns - kFirstRun}}) {
    for (int token = 0; token < kTokens; ++token) {
      std::vector<float> wide(count);
      for (int i = 0; i < count; ++i) wide[i] = logit(token, first + i);
      Tensor({block.row<Float16>(token) + first, kFloat32, GetParam(), Shape{count}})
          .copy_from(make(wide, {count}));
    }
    backend_for(GetParam()).narrow_logits({block, first, count}, {});
  }

  const std::vector<float> below = read(rows);
  const std::vector<float> peaks = read(parts);
  for (int token = 0; token < kTokens; ++token) {
    double sum = 0;
    for (int column = 0; column < kColumns; ++column) {
      const float peak = peaks[(token * kParts + column / kPart) * kFields];
      ASSERT_EQ(peak, 6 + column / kPart) << "column " << column;
      ASSERT_EQ(peak + below[token * 2 * kFirstRun + column], logit(token, column));
      sum += std::exp(logit(token, column));
    }
    LogitSums found;
    std::memcpy(static_cast<void*>(&found), &read(sums)[token * kFields], sizeof found);
    EXPECT_NEAR(found.loss(0, kColumns), std::log(sum) - logit(token, targets[token]), 1e-5);
  }
}

}  // namespace
}  // namespace shardstep
