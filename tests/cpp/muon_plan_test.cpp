#include <gtest/gtest.h>

#include <random>
#include <set>

#include "rules/muon/waves.hpp"

namespace shardstep {
namespace {

std::vector<MatrixSet> sets_of(const std::vector<Shape>& shapes) {
  MatrixSet set;
  set.schedule = Schedule(5);
  for (const Shape& shape : shapes) {
    Matrix matrix = matrices_of({}, shape, {0, shape[0] * shape[1]}, Muon{}).front();
    matrix.tensor = set.matrices.size();
    set.matrices.push_back(matrix);
  }
  return {set};
}

TEST(MuonPlanTest, EveryMatrixHasAPlaceOfItsOwnWithinTheBudget) {
  std::mt19937 random(0);
  const Shape sides{1, 7, 64, 130, 256, 1000};
  std::vector<Shape> shapes(500);
  for (Shape& shape : shapes)
    shape = {sides[random() % sides.size()], sides[random() % sides.size()]};
  constexpr std::int64_t kBudget = 5'000'000;
  const MuonPlan plan = plan_muon(sets_of(shapes), kBudget);
  EXPECT_LE(plan.scratch_elements, kBudget);

  std::multiset<std::int32_t> placed;
  for (const Wave& wave : plan.waves) {
    std::int64_t end = 0;
    for (std::size_t i = wave.begin; i < wave.end; ++i) {
      const MuonMatrix& matrix = plan.matrices[i];
      ASSERT_GE(matrix.in_scratch(0), end);
      end = matrix.in_scratch(shapes[matrix.tensor][0] * matrix.cols - 1) + 1;
      placed.insert(matrix.tensor);
    }
    EXPECT_LE(end, wave.batch.elements());
  }
  for (std::int32_t i = 0; i < std::ssize(shapes); ++i) EXPECT_EQ(placed.count(i), 1U);
}

TEST(MuonPlanTest, AMatrixOverTheBudgetGoesAlone) {
  const MuonPlan plan = plan_muon(sets_of({{64, 64}, {64, 64}}), 100);
  EXPECT_EQ(plan.waves.size(), 2U);
  EXPECT_EQ(plan.scratch_elements, 4 * 64 * 64);
}

TEST(MuonPlanTest, WideAndTallMatricesWithOneShortSideShareAWave) {
  const MuonPlan plan = plan_muon(sets_of({{768, 3072}, {2304, 768}, {768, 3072}}), 1 << 30);
  ASSERT_EQ(plan.waves.size(), 1U);
  EXPECT_TRUE(plan.waves[0].batch.gram);
  EXPECT_EQ(plan.waves[0].batch.stacks.size(), 2U);
}

}  // namespace
}  // namespace shardstep
