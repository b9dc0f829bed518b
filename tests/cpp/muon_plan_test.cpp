#include <gtest/gtest.h>

#include <random>
#include <set>

#include "rules/muon/waves.hpp"

namespace shardstep {
namespace {

MuonPlan plan_for(const std::vector<Shape>& shapes, std::int64_t budget) {
  std::vector<Catalog::Entry> entries;
  std::vector<std::size_t> all;
  for (const Shape& shape : shapes) {
    all.push_back(entries.size());
    entries.push_back({"", shape, Muon{}, Tiling::of_one_rank(shape), all.back()});
  }
  return plan_muon(Jobs(entries).all(), all, budget);
}

TEST(MuonPlanTest, EveryMatrixHasAPlaceOfItsOwnWithinTheBudget) {
  std::mt19937 random(0);
  const Shape sides{1, 7, 64, 130, 256, 1000};
  std::vector<Shape> shapes(500);
  for (Shape& shape : shapes)
    shape = {sides[random() % sides.size()], sides[random() % sides.size()]};
  constexpr std::int64_t kBudget = 5'000'000;
  const MuonPlan plan = plan_for(shapes, kBudget);
  EXPECT_LE(plan.scratch_elements, kBudget);

  std::multiset<std::size_t> placed;
  for (const Wave& wave : plan.waves) {
    std::int64_t end = 0;
    for (std::size_t i = wave.begin; i < wave.end; ++i) {
      const auto [job, origin, pitch] = plan.matrices[i];
      ASSERT_GE(origin, end);
      ASSERT_GE(pitch, shapes[job][1]);
      end = origin + (shapes[job][0] - 1) * pitch + shapes[job][1];
      placed.insert(job);
    }
    EXPECT_LE(end, wave.batch.elements());
  }
  for (std::size_t i = 0; i < shapes.size(); ++i) EXPECT_EQ(placed.count(i), 1U);
}

TEST(MuonPlanTest, ASmallWaveRunsWithItsNeighbourInScratchOfItsOwn) {
  const std::vector<Shape> shapes{{200, 200}, {24, 24}, {16, 16}, {184, 184}, {176, 176}};
  const MuonPlan plan = plan_for(shapes, 400'000);
  std::vector<std::int64_t> origins;
  origins.reserve(plan.waves.size());
  for (const Wave& wave : plan.waves) origins.push_back(wave.origin);
  EXPECT_EQ(origins, (std::vector<std::int64_t>{0, 160'000, 0, 1024, 0}));
  EXPECT_EQ(plan.scratch_elements, 160'000 + 4 * 24 * 24);
  EXPECT_EQ(plan_for(shapes, 160'000).waves[1].origin, 0);
}

TEST(MuonPlanTest, AMatrixOverTheBudgetGoesAlone) {
  const MuonPlan plan = plan_for({{64, 64}, {64, 64}}, 100);
  EXPECT_EQ(plan.waves.size(), 2U);
  EXPECT_EQ(plan.scratch_elements, 4 * 64 * 64);
}

TEST(MuonPlanTest, WideAndTallMatricesWithOneShortSideShareAWave) {
  const MuonPlan plan = plan_for({{768, 3072}, {2304, 768}, {768, 3072}}, 1 << 30);
  ASSERT_EQ(plan.waves.size(), 1U);
  EXPECT_TRUE(plan.waves[0].batch.gram);
  EXPECT_EQ(plan.waves[0].batch.stacks.size(), 2U);
}

}  // namespace
}  // namespace shardstep
