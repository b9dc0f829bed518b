// Every matrix that the ranks are to orthogonalise, with the places where its elements lie.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "params/catalog.hpp"
#include "rules/muon/matrices.hpp"

namespace shardstep {

struct Job {
  Matrix matrix;
  std::span<const Patch> patches;
  const Tiling* tiling;
  const Schedule* schedule;
  std::size_t tensor;  // Its row in this rank's tables, if it has one.
  bool is_expert;      // One of a stack.
  std::optional<double> normuon_beta{};

  // No region holds all of it.
  bool cut() const { return patches.front().region != patches.back().region; }
};

class Jobs {
 public:
  // It refers to the entries. Those under other rules are passed over.
  explicit Jobs(std::span<const Catalog::Entry> entries);

  std::span<const Job> all() const { return jobs_; }
  std::span<Job> all() { return jobs_; }

 private:
  std::deque<std::vector<std::vector<Patch>>> patches_;  // Tensors that are cut alike share them.
  std::vector<Job> jobs_;
};

}  // namespace shardstep
