#include <cmath>

#include "shardstep/vocab_rows.hpp"
#include "support.hpp"
#include "thread_ranks.hpp"

namespace shardstep {
namespace {

SHARDSTEP_ON_EACH_DEVICE(VocabTest);

TEST_P(VocabTest, RanksLookUpAndTrainOneTable) {
  on_ranks(4, GetParam(), [](const Communicator& comm) {
    auto embedding = VocabEmbedding::from_full(make({1, 2, 3, 4, 5}, {5, 1}), {comm, -2});
    const auto& [rows, part] = embedding.weight();
    EXPECT_EQ(embedding.vocab_end(), std::min(2 * comm.rank() + 2, 5));
    Optimizer optimizer({{{{"table", rows, {}, part}}, AdamW{.lr = 0.5, .weight_decay = 0}}}, {},
                        {}, {comm});
    const Tensor ids = ids_on(GetParam(), {4, 0, 3, 0});
    const Tensor out = Tensor::empty({4, 1}, kFloat32, GetParam());
    const Tensor gradient = Tensor::zeros(rows.shape(), kFloat32, GetParam());
    embedding.forward(ids.view(), out.view());
    EXPECT_EQ(read(out), (std::vector<float>{5, 1, 4, 1}));
    embedding.backward(ids.view(), make({4, 1, 7, 2}, {4, 1}).view(), gradient.view());
    EXPECT_EQ(optimizer.step({{"table", gradient.view()}}).grad_norm(), 5);
    embedding.forward(ids.view(), out.view());
    const std::vector<float> expected{4.5, 0.5, 4, 0.5};
    for (std::size_t i = 0; i < expected.size(); ++i) EXPECT_NEAR(read(out)[i], expected[i], 1e-6);
  });
}

TEST_P(VocabTest, AFrequentIdIsSummedInPieces) {
  constexpr std::int64_t kTokens = 3000;
  VocabEmbedding embedding(Tensor::zeros({3, 8}, kFloat32, GetParam()), 3, 0);
  std::vector<std::int64_t> ids(kTokens, 2);
  ids[17] = 0;
  const Tensor incoming = make(std::vector<float>(kTokens * 8, 1), {kTokens, 8});
  const Tensor gradient = Tensor::zeros({3, 8}, kFloat32, GetParam());
  embedding.backward(ids_on(GetParam(), ids).view(), incoming.view(), gradient.view());
  const std::vector<float> sums = read(gradient);
  EXPECT_EQ((std::vector{sums[7], sums[8], sums[23]}), (std::vector<float>{1, 0, kTokens - 1}));
}

TEST_P(VocabTest, EqualLogitsGiveTheLogarithmOfTheVocabulary) {
  for (const std::int64_t size : {5, 20001}) {
    detail::VocabRows rows({{size, 1}, kFloat32, GetParam(), size, 0}, {});
    const Tensor logits = Tensor::zeros({3, size}, kFloat32, GetParam());
    const Tensor target = ids_on(GetParam(), {4, -100, 0});
    const Tensor saved = Tensor::empty({rows.saved_floats(3)}, kFloat32, GetParam());
    const detail::LossInputs inputs{logits.view(),
                                    target.view(),
                                    -100,
                                    detail::LossReduction::kMean,
                                    0,
                                    {saved.data(), saved.size(), kFloat32, GetParam()}};
    const Tensor loss = Tensor::empty({}, kFloat32, GetParam());
    const Tensor gradient = Tensor::empty({3, size}, kFloat32, GetParam());
    rows.cross_entropy(inputs, loss.view(), {});
    rows.cross_entropy_backward(inputs, make({2}, {}).view(), gradient.view(), {});
    EXPECT_NEAR(read(loss)[0], std::log(size), 1e-5);
    EXPECT_NEAR(read(gradient)[4], 1.0 / static_cast<double>(size) - 1, 1e-6);
    EXPECT_EQ(read(gradient)[size], 0);
  }
}

TEST_P(VocabTest, TheHeadGivesTheSameGradientsInThreeProductsOrFour) {
  const Tensor target = ids_on(GetParam(), {3, -100});
  const Tensor loss = Tensor::empty({}, kFloat32, GetParam());
  LinearCrossEntropy head({.z_loss = 0.1});
  for (const DType dtype : {kFloat32, kBFloat16}) {
    const Tensor input = make({1, 5}, {2, 1}).to(GetParam(), dtype);
    const Tensor weight = make({0, 1, 2, 3}, {4, 1});
    const HeadInputs inputs{input.view(), weight.view(), target.view()};
    const Tensor by_input = Tensor::empty({2, 1}, dtype, GetParam());
    const Tensor by_weight = Tensor::empty({4, 1}, kFloat32, GetParam());
    const auto expect_gradients = [&](float factor) {
      const float slack = dtype == kFloat32 ? 1e-5F : 0.02F;
      EXPECT_NEAR(read(by_weight)[3] / factor, 0.086952, slack);
      EXPECT_NEAR(read(by_input)[0] / factor, 1.207693, slack);
      EXPECT_EQ(read(by_input)[1], 0);
    };
    head.forward(inputs, {loss.view()}, {by_input.view(), by_weight.view()});
    EXPECT_NEAR(read(loss)[0], 1.623680, 1e-5);
    expect_gradients(1);
    head.backward(inputs, {make({-2}, {}).view()}, {by_input.view(), by_weight.view()});
    expect_gradients(-2);
  }
}

TEST_P(VocabTest, TheHeadOfFewTokensGivesAGradientOfAnyDtype) {
  constexpr std::int64_t kVocab = 256;
  constexpr std::int64_t kWidth = 8;
  const Tensor target = ids_on(GetParam(), {-100, 5, -100});
  const Tensor loss = Tensor::empty({}, kFloat32, GetParam());
  const Tensor input =
      make(std::vector<float>(3 * kWidth, 2), {3, kWidth}).to(GetParam(), kBFloat16);
  const Tensor weight = Tensor::zeros({kVocab, kWidth}, kBFloat16, GetParam());
  LinearCrossEntropy head;
  for (const DType dtype : {kFloat32, kBFloat16, kFloat16}) {
    const Tensor by_weight = Tensor::empty({kVocab, kWidth}, dtype, GetParam());
    head.forward({input.view(), weight.view(), target.view()}, {loss.view()},
                 {.weight = by_weight.view()});
    EXPECT_NEAR(read(loss)[0], std::log(kVocab), 1e-5);
    EXPECT_NEAR(read(by_weight).back(), 2.0 / kVocab, 1e-7);
    EXPECT_NEAR(read(by_weight)[5 * kWidth], 2.0 / kVocab - 2, 1e-5);
  }
}

TEST_P(VocabTest, TheHeadRefusesWhatItCannotDo) {
  const Tensor ones = make({1, 1}, {2, 1});
  const Tensor losses = make({0, 0}, {2});
  const Tensor gradient = make({0, 0}, {2, 1});
  const Tensor target = ids_on(GetParam(), {0, 2});
  const HeadInputs inputs{ones.view(), ones.view(), target.view()};
  EXPECT_THROW(LinearCrossEntropy({.temperature = 0}), ValueError);
  LinearCrossEntropy head({.reduction = LossReduction::kNone});
  EXPECT_THROW(head.backward(inputs, {losses.view()}, {gradient.view()}), ValueError);
  EXPECT_THROW(head.forward(inputs, {losses.view()}, {gradient.view()}), ValueError);
  EXPECT_THROW((head.forward(inputs, {losses.view()}), head.check()), IndexError);
}

TEST_P(VocabTest, ABadIdIsAnIndexError) {
  VocabEmbedding embedding(make({1, 2}, {2, 1}), 2, 0);
  const Tensor ids = ids_on(GetParam(), {2});
  const Tensor out = Tensor::empty({1, 1}, kFloat32, GetParam());
  EXPECT_THROW((embedding.forward(ids.view(), out.view()), embedding.check()), IndexError);
  EXPECT_NO_THROW(embedding.check());
}

}  // namespace
}  // namespace shardstep
