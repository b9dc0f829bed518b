// Muon's part of a step: momentum for every matrix, then wave by wave pack, iterate and apply. On
// several ranks, pieces travel to each matrix's owner and back, normalised and in float16.
#pragma once

#include <optional>
#include <vector>

#include "rules/muon/rounds.hpp"
#include "rules/rule.hpp"

namespace shardstep {

class MuonUpdater final : public Updater {
 public:
  MuonUpdater(std::span<const Job> jobs, const Where& where);

  // Opens the BLAS, takes the scratch and plans the products, once.
  void prepare() override;
  void run(const Tables& tables, Stream stream) override;

 private:
  void run_wave(const Wave& wave, std::size_t index, MuonArgs args, Stream stream) const;
  void exchange(const Round& round, bool outwards, Stream stream) const;

  Device device_;
  Backend* backend_;
  std::optional<Communicator> comm_;
  MuonRounds plan_;
  DeviceArray<MuonPatch> patches_;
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
