// The whole public API.
#pragma once

#include "shardstep/adamw.hpp"
#include "shardstep/build_info.hpp"
#include "shardstep/communicator.hpp"
#include "shardstep/device.hpp"
#include "shardstep/dtype.hpp"
#include "shardstep/error.hpp"
#include "shardstep/guard.hpp"
#include "shardstep/linear_cross_entropy.hpp"
#include "shardstep/muon.hpp"
#include "shardstep/offload.hpp"
#include "shardstep/optimizer.hpp"
#include "shardstep/shard.hpp"
#include "shardstep/tensor.hpp"
#include "shardstep/vocab.hpp"
