// NorMuon's part of a step. A matrix's owner rescales it in scratch. One all-reduce then tells the
// other ranks its lines' means, so that all who list the tensor keep the same variances.
#pragma once

#include <vector>

#include "base/table.hpp"
#include "rules/muon/rounds.hpp"

namespace shardstep {

// How many means that all-reduce has.
std::size_t shared_lines(std::span<const Job> jobs);

class NeuronNormaliser {
 public:
  // It passes over the jobs that have no normuon_beta.
  NeuronNormaliser(Device device, std::span<const Job> jobs, const MuonRounds& rounds,
                   Stream stream);

  void begin(Stream stream) const;
  // `scratch` holds the wave's orthogonalised matrices.
  void normalise(std::size_t wave, const Tables& tables, void* scratch, Stream stream) const;
  // Collective, and the only call that writes state.
  void end(const std::optional<Communicator>& comm, const Tables& tables, Stream stream) const;

 private:
  struct Plan;
  // Where a wave's matrices and its bands begin.
  struct Start {
    std::int64_t matrix;
    std::int64_t band;
  };

  NeuronNormaliser(Device device, Plan plan, Stream stream);

  Device device_;
  Backend* backend_;
  std::int64_t shared_;  // These means come first.
  std::vector<Start> waves_;
  DeviceArray<NeuronMatrix> matrices_;  // This rank's, wave by wave, and then the others'.
  DeviceArray<Chunk> bands_;
  DeviceArray<float> means_;
  DeviceArray<float> gains_;
};

}  // namespace shardstep
