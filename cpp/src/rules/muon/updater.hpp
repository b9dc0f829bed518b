// Muon's part of a step: wave by wave momentum, pack, iterate and apply. Where pieces travel to
// each matrix's owner and back, normalised and in float16, the momentum of all comes first.
//
// Hopper's product can scale each matrix. So when no matrix travels, the momentum's pass also packs
// the update before its norm is known, which saves 8 of a float32 step's 36 bytes an element.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "rules/muon/neurons.hpp"
#include "rules/rule.hpp"

namespace shardstep {

class MuonUpdater final : public Updater {
 public:
  MuonUpdater(std::span<const Job> jobs, const Where& where);

  // Takes the scratch. The first time, it opens the BLAS and plans the products.
  void prepare(Stream stream) override;
  void run(const Tables& tables, Conveyor& conveyor, Stream stream) override;
  void finish() override;

 private:
  // In the one allocation, in this order.
  enum Area : std::uint8_t { kWorkspace, kMatrices, kOutbox, kInbox, kEnd };

  // What the passes of one step share.
  struct Step {
    const Tables& tables;
    Conveyor& conveyor;
    Stream stream;
  };

  void* area(Area which) const { return advance(scratch_.get(), offsets_.at(which)); }
  void plan_products();
  MuonArgs args_for(const Tables& tables, Chunks chunks, const View& scratch = {}) const;
  void advance_all(const Step& step) const;
  // To the rows from `begin` to `end`, as they are packed.
  void apply(std::size_t begin, std::size_t end, const View& scratch, const Step& step) const;
  void* scratch_of(const Wave& wave) const;
  void move(std::size_t index, const View& scratch, Move way, Stream stream) const;
  void pack_wave(const Wave& wave, std::size_t index, const View& scratch, const Step& step) const;
  // `first` is the place of the first of them among all rounds' waves.
  void run_together(std::span<const Wave> waves, std::size_t first, const Step& step) const;
  void exchange(const Round& round, bool outwards, Stream stream) const;

  Device device_;
  Backend* backend_;
  std::optional<Communicator> comm_;
  MuonRounds plan_;
  DeviceArray<MuonPatch> patches_;
  Norms norms_;
  ChunkList ordered_;
  std::vector<Reach> reaches_;  // Of each row, and of each as they are packed.
  std::vector<Reach> ordered_reaches_;
  Moves arrivals_;
  NeuronNormaliser neurons_;
  DeviceArray<float> factors_;  // If the plan is local: one for each row, and then their squares.
  Memory memory_;
  std::array<std::int64_t, kEnd + 1> offsets_{};
  Buffer scratch_;
  std::vector<NewtonSchulz> iterations_;     // One for each wave of each round.
  std::optional<std::intptr_t> planned_at_;  // Where the scratch lay for those.
  bool in_graph_ = false;
  bool cleared_ = false;
};

}  // namespace shardstep
