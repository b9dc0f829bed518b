// Muon's part of a step: momentum for every matrix, then wave by wave pack, iterate and apply. On
// several ranks, pieces travel to each matrix's owner and back, normalised and in float16.
#pragma once

#include <optional>
#include <vector>

#include "rules/muon/rounds.hpp"
#include "shardstep/communicator.hpp"

namespace shardstep {

class MuonUpdater {
 public:
  // Without a communicator the partition is empty.
  MuonUpdater(Device device, const std::vector<MatrixSet>& sets, Stream stream,
              const std::optional<Communicator>& comm = {}, const Partition& partition = {});

  // Opens the BLAS, takes the scratch and plans the products, once. It is apart from run so that
  // whatever can fail does so before the step has written anything.
  void prepare();
  void run(const Tables& tables, Stream stream);

 private:
  void run_wave(const Wave& wave, std::size_t index, MuonArgs args, Stream stream) const;
  void exchange(const Round& round, bool outwards, Stream stream) const;

  Device device_;
  Backend* backend_;
  std::optional<Communicator> comm_;
  MuonRounds plan_;
  DeviceArray<MuonMatrix> matrices_;
  Norms norms_;
  ChunkList ordered_;
  Moves arrivals_;
  DeviceArray<Float16> outbox_;
  DeviceArray<Float16> inbox_;
  Buffer workspace_;
  Buffer scratch_;
  std::vector<NewtonSchulz> iterations_;  // One for each wave of each round.
  bool prepared_ = false;
  bool cleared_ = false;
};

}  // namespace shardstep
