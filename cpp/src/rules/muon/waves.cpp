#include "rules/muon/waves.hpp"

#include <algorithm>
#include <map>
#include <tuple>

namespace shardstep {
namespace {

// Rows of 16 bytes keep cuBLASLt on its fast kernels. Zero padding changes no result.
constexpr std::int64_t kPadding = 8;
// Well within what a batched product can launch.
constexpr std::size_t kMostMatrices = 32768;

Batch::Stack padded(const Matrix& matrix) {
  return {round_up(matrix.rows, kPadding), round_up(matrix.cols, kPadding), 1};
}

std::int64_t scratch_of(const Matrix& matrix, bool gram) {
  return Batch{{}, gram, {padded(matrix)}}.scratch_elements();
}

// Matrices can share a wave if they share an iteration and their shorter side.
struct Family {
  const Schedule* schedule = nullptr;
  bool gram = false;
  std::vector<const Matrix*> members;
};

std::vector<Family> families_of(const std::vector<MatrixSet>& sets) {
  std::map<std::tuple<std::ptrdiff_t, std::int64_t, bool>, std::size_t> index;
  std::vector<Family> families;
  for (const MatrixSet& set : sets) {
    const auto schedule =
        std::ranges::find(sets, set.schedule, &MatrixSet::schedule) - sets.begin();
    for (const Matrix& matrix : set.matrices) {
      const bool gram = gram_form_pays(matrix.rows, matrix.cols);
      const auto [found, fresh] =
          index.try_emplace({schedule, padded(matrix).side(), gram}, families.size());
      if (fresh) families.push_back({&set.schedule, gram, {}});
      families[found->second].members.push_back(&matrix);
    }
  }
  for (Family& family : families) {
    std::ranges::stable_sort(family.members, {}, [](const Matrix* matrix) {
      return std::pair{padded(*matrix).rows, padded(*matrix).cols};
    });
  }
  return families;
}

void add_matrix(MuonPlan& plan, const Matrix& matrix) {
  Wave& wave = plan.waves.back();
  const Batch::Stack shape = padded(matrix);
  plan.matrices.push_back(row_of(matrix, wave.batch.elements(), shape.cols));
  plan.rows.push_back(matrix.row);

  auto& stacks = wave.batch.stacks;
  if (!stacks.empty() && stacks.back().rows == shape.rows && stacks.back().cols == shape.cols) {
    ++stacks.back().count;
  } else {
    stacks.push_back(shape);
  }
  wave.end = plan.matrices.size();
  wave.padded |= shape.rows != matrix.rows || shape.cols != matrix.cols;
  plan.scratch_elements = std::max(plan.scratch_elements, wave.batch.scratch_elements());
}

void add_family(MuonPlan& plan, const Family& family, std::int64_t budget) {
  // Waves of even size, since a small last one would leave most of a GPU idle.
  std::int64_t total = 0;
  for (const Matrix* matrix : family.members) total += scratch_of(*matrix, family.gram);
  const std::int64_t share = total / (round_up(total, budget) / budget);

  std::int64_t used = budget;
  for (const Matrix* matrix : family.members) {
    const std::int64_t needed = scratch_of(*matrix, family.gram);
    const std::size_t next = plan.matrices.size();
    if (used >= share || used + needed > budget ||
        next - plan.waves.back().begin == kMostMatrices) {
      plan.waves.push_back({{*family.schedule, family.gram, {}}, next, next, false});
      used = 0;
    }
    add_matrix(plan, *matrix);
    used += needed;
  }
}

}  // namespace

MuonMatrix row_of(const Matrix& matrix, std::int64_t scratch_origin, std::int64_t scratch_pitch) {
  return {matrix.cols,
          matrix.origin,
          matrix.pitch,
          scratch_origin,
          scratch_pitch,
          static_cast<std::int32_t>(matrix.tensor),
          static_cast<float>(matrix.lr_scale)};
}

MuonPlan plan_muon(const std::vector<MatrixSet>& sets, std::int64_t budget) {
  MuonPlan plan;
  for (const Family& family : families_of(sets)) add_family(plan, family, budget);
  return plan;
}

}  // namespace shardstep
