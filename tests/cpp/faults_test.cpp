// Each collective of a short run fails in turn.
#include <array>
#include <numeric>

#include "support.hpp"
#include "thread_ranks.hpp"

namespace shardstep {
namespace {

class FaultsTest : public OnEachDevice {
 protected:
  struct Ending {
    std::vector<float> values;  // Of the weight and its momentum. None if they became undefined.
    bool failed = false;
  };

  // Makes a call again if it fails, for as long as the optimizer takes it.
  static Ending run(const Communicator& comm, bool zero) {
    std::vector<float> values(35);
    std::iota(values.begin(), values.end(), 1.0F);
    Parameter weight{"w", make(values, {5, 7})};
    if (!zero) {
      auto [local, part] = FlatLayout({5, 7}, 2).partition(weight.weight, comm.rank());
      weight = {"w", local, {}, part};
    }
    values.resize(weight.weight.size());
    const Tensor gradient = make(values, weight.weight.shape());

    Ending ending;
    const auto twice = [&](const auto& call) {
      try {
        call();
      } catch (const CommunicationError&) {
        ending.failed = true;
        call();
      }
    };
    std::optional<Optimizer> optimizer;
    twice([&] { optimizer = Optimizer({{{weight}, Muon{}}}, {}, {}, {comm, zero}); });
    try {
      for (int i = 0; i < 2; ++i) twice([&] { optimizer->accumulate({{"w", gradient.view()}}); });
      twice([&] { optimizer->step(NamedGradients{}); });
    } catch (const CommunicationError& error) {
      EXPECT_NE(std::string(error.what()).find("undefined"), std::string::npos);
      EXPECT_THROW(optimizer->progress(), Error);
      optimizer->resume({Muon{}}, {}, {});
      EXPECT_FALSE(optimizer->step({{"w", gradient.view()}}).skipped());
      return ending;
    }
    ending.values = read(weight.weight);
    for (const float each : read(optimizer->state("w").at("momentum_buffer")))
      ending.values.push_back(each);
    return ending;
  }
};

INSTANTIATE_TEST_SUITE_P(, FaultsTest, testing::Values(Device::cpu(), Device::cuda()), device_name);

TEST_P(FaultsTest, AFailedCallCanBeMadeAgainOrLeavesTheStateUndefined) {
  for (const bool zero : {false, true}) {
    std::array<Ending, 2> expected;
    on_ranks(2, GetParam(),
             [&](const Communicator& comm) { expected.at(comm.rank()) = run(comm, zero); });
    int repeated = 0;
    int undefined = 0;
    for (int failing = 1;; ++failing) {
      std::array<Ending, 2> found;
      on_ranks(
          2, GetParam(), [&](const Communicator& comm) { found.at(comm.rank()) = run(comm, zero); },
          failing);
      if (!found[0].failed) break;
      if (found[0].values.empty()) {
        ++undefined;
        continue;
      }
      ++repeated;
      for (const int rank : {0, 1})
        EXPECT_EQ(found.at(rank).values, expected.at(rank).values) << "collective " << failing;
    }
    EXPECT_GT(repeated, 0);
    EXPECT_GT(undefined, 0);
  }
}

}  // namespace
}  // namespace shardstep
