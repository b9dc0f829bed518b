#include <cmath>

#include "support.hpp"

namespace shardstep {
namespace {

SHARDSTEP_ON_EACH_DEVICE(OptimizerTest);

TEST_P(OptimizerTest, OneStepClipsAndUpdatesEveryGroup) {
  const Tensor matrix = make({0, 0, 0, 0}, {2, 2});
  const Tensor bias = make({1}, {1});
  Optimizer optimizer({{{{"w", matrix}}, Muon{.lr = 1}}, {{{"b", bias}}, kPlain}},
                      {.max_grad_norm = 1, .loss_scale = 2});
  const Tensor of_matrix = make({4, 0, 0, 4}, {2, 2});
  const Tensor of_bias = make({2}, {1});
  const Report report = optimizer.step({{"w", of_matrix.view()}, {"b", of_bias.view()}});
  EXPECT_EQ(report.grad_norm(), 3);
  EXPECT_NEAR(read(matrix)[3], -1.108111, 0.03);
  EXPECT_NEAR(read(bias)[0], 0.9, 1e-6);
  EXPECT_NEAR(read(optimizer.state("b").at("exp_avg"))[0], 0.1 / 3, 1e-7);
}

TEST_P(OptimizerTest, ANanIsSkippedNamedAndToldOrThrown) {
  const Tensor weight = make({1, 1}, {2});
  const Tensor gradient = make({1, NAN}, {2});
  Optimizer optimizer({{{{"w", weight}}, kPlain}});
  std::vector<std::string> warnings;
  optimizer.on_warning([&](const std::string& message) { warnings.push_back(message); });
  const NamedGradients gradients{{"w", gradient.view()}};
  EXPECT_EQ(optimizer.step(gradients).nonfinite_names(), std::vector<std::string>{"w"});
  optimizer.guard().nonfinite = NonFinite::kError;
  EXPECT_THROW(optimizer.step(gradients), NonFiniteError);
  EXPECT_EQ(optimizer.skip_counts().total, 2);
  EXPECT_EQ(warnings.size(), 1U);
  EXPECT_EQ(read(weight), (std::vector<float>{1, 1}));
}

TEST_P(OptimizerTest, StateCarriesOverToOtherMemoryAndOtherGroups) {
  const Tensor first = make({1}, {1});
  const Tensor second = make({5}, {1});
  const Tensor gradient = make({1}, {1});
  const NamedGradients gradients{{"w", gradient.view()}};
  Optimizer optimizer({{{{"w", first}}, kPlain}});
  optimizer.step(gradients);
  optimizer.rebind({second});
  optimizer.step(gradients);
  optimizer.regroup({{{{"w", second, optimizer.state("w")}}, kPlain}});
  Optimizer moved = std::move(optimizer);
  moved.step(gradients);
  EXPECT_NEAR(read(first)[0], 0.9, 1e-6);
  EXPECT_NEAR(read(second)[0], 4.8, 1e-6);
  EXPECT_NEAR(read(moved.state("w").at("exp_avg"))[0], 0.271, 1e-7);
}

TEST_P(OptimizerTest, AStepCountThatWasStoredAsAnIntegerGoesOn) {
  std::int64_t stored = (std::int64_t{1} << 40) + 1;
  const State state{{"step", Tensor(TensorView{.data = &stored, .dtype = kInt64})}};
  const Tensor gradient = make({1}, {1});
  Optimizer optimizer({{{{"w", make({1}, {1}), state}}, kPlain}});
  EXPECT_FALSE(optimizer.step({{"w", gradient.view()}}).skipped());
  const Tensor count = optimizer.state("w").at("step").to(Device::cpu(), kFloat64);
  EXPECT_EQ(*static_cast<const double*>(count.data()), static_cast<double>(stored + 1));
}

TEST_P(OptimizerTest, ABadCallThrowsBeforeAnythingIsWritten) {
  const Tensor weight = make({1}, {1});
  const Tensor good = make({1}, {1});
  const Tensor bad = make({1, 2}, {2});
  Optimizer optimizer({{{{"a", weight}, {"b", make({1}, {1})}}, kPlain}});
  EXPECT_THROW(optimizer.step({{"a", good.view()}, {"b", bad.view()}}), ValueError);
  EXPECT_THROW(optimizer.step({{"a", good.view()}, {"a", good.view()}}), ValueError);
  EXPECT_THROW(optimizer.rebind({weight, bad}), ValueError);
  EXPECT_EQ(read(weight)[0], 1);
}

TEST_P(OptimizerTest, AStepThatIsCalledOffLeavesNoTrace) {
  const Tensor weight = make({1}, {1});
  const Tensor gradient = make({1}, {1});
  const NamedGradients gradients{{"w", gradient.view()}};
  Optimizer optimizer({{{{"w", weight}}, kPlain}});
  for (int attempt = 0; attempt < 20; ++attempt) {
    EXPECT_THROW(optimizer.step(gradients, {.confirm = [] { throw Error("no"); }}), Error);
  }
  optimizer.step(gradients, {.confirm = [] {}});
  EXPECT_NEAR(read(weight)[0], 0.9, 1e-6);
  EXPECT_EQ(optimizer.skip_counts().total, 0);
}

TEST_P(OptimizerTest, MeasuringAndOrthogonalisingNeedNoOptimizer) {
  const Tensor x = make({3, -4}, {1, 2});
  const GradientStats stats = gradient_stats({{"x", x.view()}});
  EXPECT_EQ(stats.norm, 5);
  EXPECT_EQ(stats.max_abs, 4);
  EXPECT_NEAR(read(orthogonalize(x.view()))[1], -0.8 * 0.696436, 0.02);
}

// Large enough for the CPU's threads, and for Muon's Gram form.
TEST_P(OptimizerTest, EachDtypeGoesThroughBothRules) {
  const Shape shape{131, 1027};
  const Tensor ones = make(std::vector<float>(shape[0] * shape[1], 1), shape);
  for (const DType dtype : {kFloat32, kBFloat16, kFloat16}) {
    const Tensor matrix = Tensor::zeros(shape, dtype, GetParam());
    const Tensor table = Tensor::zeros(shape, dtype, GetParam());
    const Tensor gradient = ones.to(GetParam(), dtype);
    Optimizer optimizer({{{{"w", matrix}}, Muon{.lr = 1}}, {{{"t", table}}, kPlain}},
                        {.dynamic_scale = true});
    optimizer.accumulate({{"w", gradient.view()}, {"t", gradient.view()}});
    optimizer.step(NamedGradients{});
    EXPECT_NEAR(read(matrix).back() * std::sqrt(matrix.size()), -0.696436, 0.03);
    EXPECT_NEAR(read(table).back(), -0.1, 1e-3);
    EXPECT_EQ(optimizer.dynamic_scale().good_steps, 1);
  }
}

TEST_P(OptimizerTest, NorMuonEvensOutTheLinesAndTheNormsAreTracked) {
  constexpr std::int64_t kLines = 70;
  constexpr std::int64_t kLength = 203;
  std::vector<float> values(2 * kLines * kLength);
  for (std::size_t i = 0; i < values.size() / 2; ++i)
    values[i] = std::sin(static_cast<float>(i * i));
  for (const bool transposed : {false, true}) {
    // The second matrix has a gradient of zeros.
    const Shape shape = transposed ? Shape{2, kLength, kLines} : Shape{2, kLines, kLength};
    const Tensor weight = Tensor::zeros(shape, kFloat32, GetParam());
    const Tensor gradient = make(values, shape);
    const Tensor ones = make({1, 1, 1, 1}, {4});
    const Muon muon{.lr = 1,
                    .transposed = transposed,
                    .matrices = Muon::Matrices::kBatch,
                    .cautious_decay = true,
                    .normuon_beta = 0.9};
    Optimizer optimizer(
        {{.parameters = {{"w", weight}}, .rule = muon},
         {.parameters = {{"b", make({0, 0, 0, 0}, {4})}, {"idle", make({3, 4}, {2})}},
          .rule = kPlain}},
        {.spike_sigmas = 6, .track_norms = true});
    const Report report = optimizer.step({{"w", gradient.view()}, {"b", ones.view()}});

    const Report::Norms updates = report.update_norms().value_or(Report::Norms{});
    EXPECT_NEAR(updates.at(1).second, 0.2, 1e-6);
    EXPECT_EQ(report.weight_norms().value_or(Report::Norms{}).at(2).second, 5);
    const std::vector<float> found = read(weight);
    std::vector<double> squares(kLines);
    for (std::int64_t i = 0; i < kLines * kLength; ++i)
      squares[transposed ? i % kLines : i / kLength] += found[i] * found[i];
    for (const double each : squares)
      EXPECT_NEAR(std::sqrt(each * kLines) / updates.at(0).second, 1, 1e-3);
  }
}

TEST_P(OptimizerTest, ARateMayLieOnTheDevice) {
  const Tensor weight = make({1}, {1});
  const Tensor gradient = make({1}, {1});
  const Tensor rate = make({0.5}, {1});
  Optimizer optimizer({{.parameters = {{"w", weight}}, .rule = AdamW{.weight_decay = 0.5}}});
  std::vector<std::optional<TensorView>> rates{rate.view()};
  EXPECT_FALSE(optimizer.step({{"w", gradient.view()}}, {.rates = rates}).skipped());
  EXPECT_NEAR(read(weight)[0], 0.25, 1e-6);

  std::string warning;
  optimizer.on_warning([&](const std::string& message) { warning = message; });
  rate.copy_from(make({-1}, {1}));
  EXPECT_EQ(optimizer.step({{"w", gradient.view()}}, {.rates = rates}).reason(),
            Reason::kNonFinite);
  EXPECT_EQ(optimizer.skip_counts().total, 1);
  EXPECT_NE(warning.find("learning rate"), std::string::npos);
  EXPECT_NEAR(read(weight)[0], 0.25, 1e-6);

  rates.emplace_back();
  EXPECT_THROW(optimizer.step({{"w", gradient.view()}}, {.rates = rates}), ValueError);
}

TEST_P(OptimizerTest, ADecayAndAMomentumMayLieOnTheDevice) {
  const Tensor weight = make({1}, {1, 1});
  const Tensor gradient = make({2}, {1, 1});
  const Tensor quarter = make({0.25}, {1});
  Optimizer optimizer({{.parameters = {{"w", weight}}, .rule = Muon{.lr = 1, .schedule = {}}}});
  const std::vector<std::optional<TensorView>> values{quarter.view()};
  optimizer.step({{"w", gradient.view()}}, {.weight_decays = values, .momenta = values});
  EXPECT_EQ(read(weight)[0], 0.75 - 1);
  EXPECT_EQ(read(optimizer.state("w").at("momentum_buffer"))[0], 1.5);

  optimizer.rule(0) = AdamW{};
  EXPECT_THROW(optimizer.step({{"w", gradient.view()}}, {.momenta = values}), ValueError);
}

}  // namespace
}  // namespace shardstep
