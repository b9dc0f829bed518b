#include <algorithm>
#include <cmath>
#include <random>

#include "shardstep/forecast.hpp"
#include "support.hpp"
#include "thread_ranks.hpp"

namespace shardstep {
namespace {

SHARDSTEP_ON_EACH_DEVICE(RanksTest);

TEST_P(RanksTest, ShardsShareOneNormAndOneSkip) {
  on_ranks(2, GetParam(), [](const Communicator& comm) {
    const auto [local, part] = FlatLayout({2}, 2).partition(make({1, 1}, {2}), comm.rank());
    Optimizer optimizer({{{{"w", local, {}, part}}, kPlain}}, {.max_grad_norm = 1}, {}, {comm});
    optimizer.on_warning([](const std::string& /*message*/) {});
    const Tensor good = make({comm.rank() == 0 ? 3.0F : 4.0F}, {1});
    const Tensor bad = make({comm.rank() == 0 ? 3.0F : INFINITY}, {1});
    EXPECT_EQ(optimizer.step({{"w", good.view()}}).grad_norm(), 5);
    EXPECT_EQ(optimizer.step({{"w", bad.view()}}).nonfinite_names(), std::vector<std::string>{"w"});
    EXPECT_NEAR(read(optimizer.state("w").at("exp_avg"))[0], comm.rank() == 0 ? 0.06 : 0.08, 1e-7);
  });
}

TEST_P(RanksTest, AWindowIsResumedUnderZero) {
  Optimizer alone({{{{"w", make({1, 1, 1}, {3})}}, kPlain}});
  alone.accumulate({{"w", make({3, 3, 3}, {3}).view()}}, 2);
  const Progress progress = alone.progress();
  const std::vector<float> sums = read(alone.pending("w"));
  on_ranks(3, GetParam(), [&](const Communicator& comm) {
    Optimizer optimizer({{{{"w", make({1, 1, 1}, {3})}}, AdamW{}}}, {}, {}, {comm, true});
    EXPECT_THROW(optimizer.resume({AdamW{.lr = -1}}, {}, progress), ValueError);
    EXPECT_FALSE(optimizer.window_open());
    optimizer.resume({kPlain}, {}, progress);
    optimizer.pending("w").copy_from(make({sums.at(optimizer.interval("w").first)}, {1}));
    const auto own = static_cast<float>(4 << comm.rank());
    optimizer.accumulate({{"w", make({own, own, own}, {3}).view()}});
    optimizer.step(NamedGradients{});
    EXPECT_NEAR(read(optimizer.state("w").at("exp_avg"))[0], 0.62, 1e-6);
  });
}

TEST_P(RanksTest, MuonOnShardsThatCutRowsGivesTheOneRankResult) {
  for (const auto& test : {std::pair{Shape{5, 7}, 2}, {Shape{1, 3}, 4}}) {
    const Shape& shape = test.first;
    std::vector<float> values(shape[0] * shape[1]);
    std::ranges::generate(values, [random = std::mt19937(0)]() mutable {
      return std::normal_distribution<float>()(random);
    });
    const Tensor gradient = make(values, shape);
    const std::vector<float> expected = read(orthogonalize(gradient.view()));
    on_ranks(test.second, GetParam(), [&](const Communicator& comm) {
      const FlatLayout layout(shape, comm.world_size());
      const auto [local, part] =
          layout.partition(Tensor::zeros(shape, kFloat32, GetParam()), comm.rank());
      std::vector<float> own(layout.slots(), NAN);
      std::copy(values.begin() + part.start, values.begin() + part.stop, own.begin());
      const Tensor padded = make(own, {layout.slots()});
      Optimizer({{{{"w", local, {}, part}}, Muon{.lr = 1}}}, {}, {}, {comm})
          .step({{"w", padded.view()}});
      const std::vector<float> result = read(layout.gather(local, comm));
      for (std::size_t i = 0; i < result.size(); ++i) EXPECT_NEAR(-result[i], expected[i], 0.01);
    });
  }
}

TEST_P(RanksTest, BoxesWithUnevenReplicasGiveTheOneRankResult) {
  const std::vector<float> values{1, -2, 3, 5, 4, 0.5, -1, 2, -3, 1, 1, 7};
  const std::vector<float> expected = read(orthogonalize(make(values, {3, 4}).view()));
  on_ranks(3, GetParam(), [&](const Communicator& comm) {
    // Rank 1 has the first column, and both the others have the rest.
    const std::int64_t first = comm.rank() == 1 ? 0 : 1;
    const std::int64_t cols = comm.rank() == 1 ? 1 : 3;
    const auto own = [&](const std::vector<float>& whole) {
      std::vector<float> part(3 * cols);
      for (std::int64_t i = 0; i < 3 * cols; ++i) part[i] = whole[i / cols * 4 + first + i % cols];
      return part;
    };
    const auto [local, part] =
        Shard::box(Tensor::zeros({3, cols}, kFloat32, GetParam()), {3, 4}, {0, first});
    Optimizer optimizer({{{{"w", local, {}, part}}, Muon{.lr = 1}}}, {}, {}, {comm});
    const Tensor gradient = make(own(values), {3, cols});
    EXPECT_NEAR(optimizer.step({{"w", gradient.view()}}).grad_norm().value_or(0), std::sqrt(120.25),
                1e-5);
    const std::vector<float> result = read(local);
    for (std::size_t i = 0; i < result.size(); ++i) EXPECT_NEAR(-result[i], own(expected)[i], 0.01);
  });
  EXPECT_THROW(Shard::box(make({1}, {1}), {3}, {3}), ValueError);
}

TEST_P(RanksTest, PeersSkipTogetherAndClipByTheLargestNorm) {
  on_ranks(2, GetParam(), [](const Communicator& peers) {
    const bool first = peers.rank() == 0;
    Optimizer optimizer({{{{"w", make({1}, {1})}}, kPlain}}, {.max_grad_norm = 1});
    optimizer.on_warning([](const std::string& /*message*/) {});
    const auto step = [&](float value, bool skip) {
      const Tensor gradient = make({value}, {1});
      const Report report =
          optimizer.step({{"w", gradient.view()}}, {.skip = skip, .peers = peers});
      report.wait();
      return report;
    };
    EXPECT_EQ(step(first ? 1.0F : NAN, false).reason(), Reason::kNonFinite);
    EXPECT_EQ(step(1, first).reason(), Reason::kRequested);
    EXPECT_NEAR(step(first ? 2.0F : 4.0F, false).clip(), 0.25, 1e-6);

    const Tensor gradient = make({1}, {1});
    optimizer.accumulate({{"w", gradient.view()}}, first ? 3 : 4);
    EXPECT_EQ(optimizer.step(NamedGradients{}, {.peers = peers}).reason(), Reason::kMismatch);
  });
}

TEST_P(RanksTest, ZeroTakesTheMeanOverRanksOrOverAWindowsTokens) {
  on_ranks(2, GetParam(), [](const Communicator& comm) {
    const bool first = comm.rank() == 0;
    const Tensor a = make({first ? 1.0F : 7.0F}, {1});
    const Tensor unused = make({1}, {1});
    Optimizer optimizer(
        {{{{"a", a}, {"b", make({1}, {1})}, {"c", unused}}, AdamW{.lr = 0.1, .weight_decay = 1}}},
        {}, {}, {comm, true});
    const Tensor gradient = make({first ? 2.0F : 4.0F}, {1});
    const NamedGradients own{{first ? "a" : "b", gradient.view()}};
    using Norms = std::vector<std::pair<std::string, double>>;
    EXPECT_EQ(optimizer.step(own).grad_norms(), (Norms{{"a", 1}, {"b", 2}, {"c", 0}}));
    EXPECT_NEAR(read(a)[0], 0.8, 1e-6);
    optimizer.accumulate(own, first ? 1 : 3);
    EXPECT_EQ(optimizer.window().value_or(Window{}).count, 4);
    EXPECT_EQ(optimizer.step(NamedGradients{}).grad_norms(),
              (Norms{{"a", 0.5}, {"b", 1}, {"c", 0}}));
    EXPECT_EQ(read(unused)[0], 1);
  });
}

TEST_P(RanksTest, ABroadcastKeepsToItsBudgetAndAllRanksRefuseTogether) {
  on_ranks(3, GetParam(), [](const Communicator& comm) {
    const Tensor tensor = make(std::vector<float>(250, static_cast<float>(comm.rank())), {250});
    const Communicator::Named named{{"x", tensor.view()}};
    EXPECT_THROW(comm.bounded(comm.rank() == 2 ? 128 : 64).broadcast(named), ValueError);
    EXPECT_THROW(
        Optimizer({{{{"w", make({1, 2}, {comm.rank() == 1 ? 1 : 2})}}, kPlain}}, {}, {}, {comm}),
        ValueError);
    comm.bounded(64).broadcast(named, 2);
    EXPECT_EQ(read(tensor), std::vector<float>(250, 2));
    EXPECT_EQ(comm.stats().max_message_bytes, 64);
  });
}

TEST(PlanTest, ZeroBalancesRandomModelsAndOwnersBalanceTheirWork) {
  std::mt19937 random(0);
  std::vector<detail::Planned> tensors;
  for (int i = 0; i < 300; ++i) {
    const Shape shape{static_cast<std::int64_t>(64 + random() % 900),
                      static_cast<std::int64_t>(64 + random() % 900)};
    tensors.push_back(
        {shape, i % 2 == 0 ? kFloat32 : kBFloat16, i % 5 == 0 ? Rule{AdamW{}} : Rule{Muon{}}});
  }
  for (const int ranks : {2, 7, 16}) {
    const auto over_mean = [&](const auto& values) {
      return static_cast<double>(std::ranges::max(values)) * ranks /
             std::accumulate(values.begin(), values.end(), 0.0);
    };
    EXPECT_LE(over_mean(detail::forecast(tensors, ranks, true).state_bytes), 1.05);
    for (const bool zero : {false, true})
      EXPECT_LE(over_mean(detail::forecast(tensors, ranks, zero).work), 1.1);
  }
}

}  // namespace
}  // namespace shardstep
