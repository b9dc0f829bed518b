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
// Of a wave's scratch, in elements.
constexpr std::int64_t kAlignment = 128;
// A wave is small if the budget holds this many.
constexpr std::int64_t kSmallShare = 8;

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
  std::vector<std::pair<std::size_t, Matrix>> members;  // With their jobs' places.
};

std::vector<Family> families_of(std::span<const Job> jobs, std::span<const std::size_t> chosen) {
  std::map<std::tuple<const Schedule*, std::int64_t, bool>, std::size_t> index;
  std::vector<Family> families;
  for (const std::size_t place : chosen) {
    const Job& job = jobs[place];
    const bool gram = gram_form_pays(job.matrix.rows, job.matrix.cols);
    const auto [found, fresh] =
        index.try_emplace({job.schedule, padded(job.matrix).side(), gram}, families.size());
    if (fresh) families.push_back({job.schedule, gram, {}});
    families[found->second].members.emplace_back(place, job.matrix);
  }
  for (Family& family : families) {
    std::ranges::stable_sort(family.members, {}, [](const auto& member) {
      return std::pair{padded(member.second).rows, padded(member.second).cols};
    });
  }
  return families;
}

void add_matrix(MuonPlan& plan, std::size_t job, const Matrix& matrix) {
  Wave& wave = plan.waves.back();
  const Batch::Stack shape = padded(matrix);
  plan.matrices.push_back({job, wave.batch.elements(), shape.cols});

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
  for (const auto& [job, matrix] : family.members) total += scratch_of(matrix, family.gram);
  const std::int64_t share = total / (round_up(total, budget) / budget);

  std::int64_t used = budget;
  for (const auto& [job, matrix] : family.members) {
    const std::int64_t needed = scratch_of(matrix, family.gram);
    const std::size_t next = plan.matrices.size();
    if (used >= share || used + needed > budget ||
        next - plan.waves.back().begin == kMostMatrices) {
      plan.waves.push_back({{*family.schedule, family.gram, {}}, next, next, false});
      used = 0;
    }
    add_matrix(plan, job, matrix);
    used += needed;
  }
}

// A small wave alone would leave much of a GPU idle at the end of each product.
void pair_waves(MuonPlan& plan, std::int64_t budget) {
  for (std::size_t i = 1; i < plan.waves.size(); ++i) {
    const std::int64_t first = round_up(plan.waves[i - 1].batch.scratch_elements(), kAlignment);
    const std::int64_t second = plan.waves[i].batch.scratch_elements();
    if (plan.waves[i - 1].origin > 0 || std::min(first, second) > budget / kSmallShare ||
        first + second > budget)
      continue;
    plan.waves[i].origin = first;
    plan.scratch_elements = std::max(plan.scratch_elements, first + second);
  }
}

}  // namespace

MuonPlan plan_muon(std::span<const Job> jobs, std::span<const std::size_t> chosen,
                   std::int64_t budget) {
  MuonPlan plan;
  for (const Family& family : families_of(jobs, chosen)) add_family(plan, family, budget);
  pair_waves(plan, budget);
  return plan;
}

}  // namespace shardstep
